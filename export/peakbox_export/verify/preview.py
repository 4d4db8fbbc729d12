"""The annotated preview image that export saves next to the model."""

import os
from pathlib import Path

from PIL import Image

from peakbox.files import write_atomically

_SUFFIX = ".check.jpg"
_JPEG_COMMENT = b"Drawn by peakbox export"  # distinguishes previews from the user's files


def get_preview_path(model: Path) -> Path:
    """Return MODEL.check.jpg or, if a user's file has that name, MODEL-2.check.jpg etc."""
    path, number = model.with_suffix(_SUFFIX), 1
    while os.path.lexists(path) and not is_preview(path):
        number += 1
        path = model.with_name(f"{model.stem}-{number}{_SUFFIX}")
    return path


def is_preview(path: Path) -> bool:
    if not path.name.endswith(_SUFFIX):
        return False
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return bool(image.info.get("comment") == _JPEG_COMMENT)
    except (OSError, Image.DecompressionBombError):
        return False


def save_preview(image: Image.Image, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, comment=_JPEG_COMMENT)
