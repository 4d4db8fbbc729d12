"""Paths of per-image output files, which mirror the input directory tree."""

import errno
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from peakbox.files import IMAGE_SUFFIXES, has_suffix, write_atomically
from peakbox.imaging.inputs import ImageSource
from peakbox.jobs.inputs import resolve_path
from peakbox.records import ResultRecord, get_version_number

CLASSES_FILE = "classes.txt"
_MAX_STEM_BYTES = 250  # file systems allow 255, and a suffix takes up to 5
# Caused by one file's name, as opposed to a full disk or a missing permission.
_PATH_ERRNOS = frozenset(
    {errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.EILSEQ}
)


class OutputLayout:
    """Maps records to output paths. `processed_files` must be in processing order."""

    def __init__(
        self, root: str, working_directory: str, processed_files: Iterable[str] = ()
    ) -> None:
        self.root = root
        self.working_directory = working_directory
        # For a watched job, these take a canonical input path.
        self.get_latest_version: Callable[[str], int] = lambda _: 1
        self.is_modified: Callable[[str], bool] = lambda _: False
        self._list_images = cache(_ImageListing)
        self._first_with_stem: dict[str, str] = {}
        for file in processed_files:
            if has_suffix(file, IMAGE_SUFFIXES):
                self._first_with_stem.setdefault(_get_folded_stem(file), file)

    def get_source_path(self, record: ResultRecord) -> str:
        return resolve_path(record["file"], self.working_directory)

    def load_image(self, record: ResultRecord) -> ImageSource | None:
        """Return a record's still image for rendering, or None if it is unavailable."""
        return self.get_source_path(record)

    def get_relative_path(self, record: ResultRecord, frame_suffix: str = ".jpg") -> Path:
        """Return the image's path relative to the root.

        A video or a multi-page TIFF is a directory of images. Only the latest version of a file has
        its plain name, so that no other version's labels are paired with it.
        """
        name = Path(self.get_source_path(record)).relative_to(self.root)
        if self.is_superseded(record):
            name = _get_versioned_path(name, get_version_number(record))
        index = record.get("frame", record.get("page"))
        return name if index is None else name / f"{index:06d}{frame_suffix}"

    def is_superseded(self, record: ResultRecord) -> bool:
        return get_version_number(record) < self.get_latest_version(self.get_source_path(record))

    def has_source(self, record: ResultRecord) -> bool:
        """Return False if the input is known to have other content than `record` describes."""
        return not self.is_superseded(record) and not self.is_modified(self.get_source_path(record))

    def list_version_renames(
        self, directory: Path, record: ResultRecord, suffix: str
    ) -> list[tuple[Path, Path]]:
        """Return how the file and the frame directory of `record` move when it is superseded."""
        base_path = directory / self.get_relative_path(record)
        versioned_path = _get_versioned_path(base_path, get_version_number(record))
        return [
            (self.get_output_path(directory, record, suffix), versioned_path.with_suffix(suffix)),
            (base_path, versioned_path),
        ]

    def get_output_path(self, directory: Path, record: ResultRecord, suffix: str) -> Path:
        """Return a.txt for a.jpg, or a.jpg.txt if a.png also exists.

        An existing output keeps its name when sibling images change: the user may have edited it.
        """
        base_path = directory / self.get_relative_path(record, suffix)
        short_path = base_path.with_suffix(suffix)
        if "frame" in record or "page" in record or self.is_superseded(record):
            return short_path
        long_path = base_path.with_name(_shorten_stem(base_path.name) + suffix)
        source = self.get_source_path(record)
        siblings = self._list_images(Path(source).parent)
        stem = base_path.stem.casefold()

        is_stem_taken = self._first_with_stem.get(_get_folded_stem(source), source) != source
        is_reserved = stem in siblings.names or short_path.name.lower() == CLASSES_FILE
        if is_stem_taken or is_reserved or os.path.lexists(long_path):
            return long_path
        owns_short_path = bool(self._first_with_stem) and os.path.lexists(short_path)
        return short_path if owns_short_path or siblings.stems[stem] <= 1 else long_path


def is_path_error(error: OSError) -> bool:
    """Return whether `error` concerns only one output file, so that the job can continue."""
    return error.errno in _PATH_ERRNOS


def write_if_absent(path: Path, data: bytes) -> bool:
    """Write `data` atomically unless `path` exists, and return whether `path` contains it."""
    if path.exists():
        return path.read_bytes() == data
    with write_atomically(path, get_temporary_path(path)) as temporary_path:
        temporary_path.write_bytes(data)
    return True


def get_temporary_path(path: Path) -> Path:
    """Return a deterministic temporary path, so that a rerun overwrites one left by a crash."""
    return path.with_name(f".peakbox-{zlib.crc32(os.fsencode(path.name)):08x}")


class _ImageListing:
    """A directory's image names and stems, case-folded for case-insensitive file systems."""

    def __init__(self, directory: Path) -> None:
        try:
            names = [
                path.name for path in directory.iterdir() if has_suffix(path.name, IMAGE_SUFFIXES)
            ]
        except OSError:
            names = []
        self.names = {name.casefold() for name in names}
        self.stems = Counter(map(_get_folded_stem, names))


def _get_versioned_path(path: Path, version: int) -> Path:
    """Return a.png.v1.png for a.png, whose stem differs from that of a.jpg's versions."""
    return path.with_name(_shorten_stem(f"{path.name}.v{version}") + path.suffix)


def _shorten_stem(stem: str) -> str:
    encoded = os.fsencode(stem)
    if len(encoded) <= _MAX_STEM_BYTES:
        return stem
    checksum = f"~{zlib.crc32(encoded):08x}"
    return encoded[: _MAX_STEM_BYTES - len(checksum)].decode(errors="ignore") + checksum


def _get_folded_stem(name: str) -> str:
    return name.rpartition(".")[0].casefold()
