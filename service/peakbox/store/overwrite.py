"""Protection of an existing file against an export of a different model."""

from contextlib import suppress
from pathlib import Path

from peakbox.errors import BadParameter, ModelError
from peakbox.store.model_file import read_model_file


def is_replaceable(path: Path, checkpoint_sha256: str) -> bool:
    """Return whether `path` is missing, empty, or an export of the checkpoint with that hash."""
    if not path.is_file() or path.stat().st_size == 0:
        return True
    with suppress(ModelError):
        return read_model_file(path).card.checkpoint_sha256 == checkpoint_sha256
    return False


def validate_replaceable(path: Path, checkpoint_sha256: str, option: str = "--overwrite") -> None:
    if not is_replaceable(path, checkpoint_sha256):
        raise BadParameter(
            f"{path} exists, and is not an export of this checkpoint. Choose another path, or "
            f"pass {option} to replace it."
        )
