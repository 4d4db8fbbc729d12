"""Pinning a model's revision, which is a prefix of its file's SHA-256."""

import re

from peakbox.errors import BadParameter, RevisionMismatch

_REVISION_PATTERN = re.compile(r"[0-9a-fA-F]{12,64}")


def matches_revision(actual: str, pinned: str) -> bool:
    if not _REVISION_PATTERN.fullmatch(pinned):
        raise BadParameter(
            "revision must be a result's revision or the model file's SHA-256: 12 to 64 "
            f"hexadecimal digits, not {pinned[:80]!r}."
        )
    return pinned.lower().startswith(actual)


def validate_revision(model_name: str, actual: str, pinned: str | None) -> None:
    if pinned is not None and not matches_revision(actual, pinned):
        raise RevisionMismatch(f"{model_name} has revision {actual}, not revision {pinned}.")
