"""Text rendering, with fallback to any installed font that has the glyphs."""

import os
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from peakbox.files import find_files

Font = ImageFont.FreeTypeFont

_FONT_DIRECTORIES = (
    "~/.local/share/fonts",
    "~/.fonts",
    "/usr/local/share/fonts",
    "/usr/share/fonts",
    "~/Library/Fonts",
    "/Library/Fonts",
    "/System/Library/Fonts",
    "C:/Windows/Fonts",
)
_UNASSIGNED_CHARACTER = "\U0010ffff"
_DEFAULT_FONT = ""  # instead of a path: Pillow's built-in font, which is little more than ASCII
_PROBE_SIZE = 24


def render_text(text: str, height: int) -> Image.Image:
    """Render one line of white text on black, `height` pixels high."""
    size = round(height * 0.75)
    runs = [(run, _load_font(file, size)) for run, file in _split_font_runs(text)]
    widths = [font.getlength(run) for run, font in runs]
    canvas = Image.new("L", (round(sum(widths)) + 1, height))
    draw = ImageDraw.Draw(canvas)
    left = 0.0
    for (run, font), width in zip(runs, widths, strict=True):
        draw.text((left, size), run, 255, font, anchor="ls")
        left += width
    return canvas


def _split_font_runs(text: str) -> list[tuple[str, str]]:
    """Split `text` into (run, font file). One run is preferred, since glyphs may join."""
    if (file := _find_font(text)) is not None:
        return [(text, file)]
    groups = groupby(text, lambda character: _find_font(character) or _DEFAULT_FONT)
    return [("".join(characters), file) for file, characters in groups]


@lru_cache(4096)
def _find_font(text: str) -> str | None:
    if text.isascii():
        return _DEFAULT_FONT
    characters = set(text) - {" "}
    return next((file for file in _list_installed_fonts() if _has_glyphs(file, characters)), None)


def _has_glyphs(file: str, characters: set[str]) -> bool:
    """Return whether no character renders as the font's missing-character glyph."""
    try:
        font = ImageFont.truetype(file, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
        missing_glyph = bytes(font.getmask(_UNASSIGNED_CHARACTER))
        return all(bytes(font.getmask(character)) != missing_glyph for character in characters)
    except OSError:  # corrupt, or a bitmap font
        return False


@cache
def _list_installed_fonts() -> list[str]:
    """List font files, regular sans-serif first: bold and italic ones have longer names."""
    # Unlike Path.expanduser, this does not raise without a home directory.
    directories = [Path(os.path.expanduser(path)) for path in _FONT_DIRECTORIES]  # noqa: PTH111
    files = [
        file
        for directory in directories
        for file in find_files(directory, {".ttf", ".ttc", ".otf"})
    ]
    files.sort(key=lambda file: ("sans" not in file.name.lower(), len(file.name)))
    # macOS's LastResort font has a placeholder glyph for every character.
    return [str(file) for file in files if file.stem != "LastResort"]


def _load_font(file: str, size: int) -> Font:
    font = ImageFont.load_default(size) if file == _DEFAULT_FONT else ImageFont.truetype(file, size)
    assert isinstance(font, Font)
    return font
