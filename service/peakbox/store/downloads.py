"""Downloading a zoo entry's files, from their publishers or from PEAKBOX_MIRROR."""

import os
import sys
from pathlib import Path

import pooch

from peakbox.errors import ModelError, SetupError
from peakbox.files import compute_sha256, get_home_directory, write_atomically
from peakbox.store.zoo import RemoteFile, ZooEntry

_READ_TIMEOUT_SECONDS = 120  # a caching proxy may fetch the whole file before it sends a byte


def fetch_files(entry: ZooEntry) -> list[Path]:
    """Return the local path of each of `entry.files`, verified against any SHA-256."""
    mirror = _get_mirror()
    if isinstance(mirror, Path):
        return [_find_in_directory(file, mirror) for file in entry.files]
    return [
        _download_file(file, f"{mirror}/{file.path}" if mirror else file.url)
        for file in entry.files
    ]


def discard_unverified(entry: ZooEntry) -> None:
    """Delete the downloads that have no hash, after they have failed to load."""
    for file in entry.files:
        if not file.sha256 and not isinstance(_get_mirror(), Path):
            _get_download_path(file).unlink(missing_ok=True)


def _get_mirror() -> str | Path | None:
    """Return PEAKBOX_MIRROR as a URL or directory. If set, no other URL is requested."""
    mirror = os.environ.get("PEAKBOX_MIRROR", "").strip()
    if mirror.lower().startswith(("http://", "https://")):
        return mirror.rstrip("/")
    return Path(mirror).expanduser() if mirror else None


def _get_download_path(file: RemoteFile) -> Path:
    return get_home_directory() / "downloads" / file.path


def _find_in_directory(file: RemoteFile, directory: Path) -> Path:
    path = directory / file.path
    if not path.is_file():
        raise SetupError(f"PEAKBOX_MIRROR has no file {path}. Put a copy of {file.url} there.")
    _validate_hash(path, file, str(path))
    return path


def _download_file(file: RemoteFile, url: str) -> Path:
    path = _get_download_path(file)
    if path.is_file() and _has_hash(path, file):
        return path
    path.unlink(missing_ok=True)
    # pooch uses requests, which ignores the standard SSL_CERT_FILE.
    ca_bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
    download = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=2**16,
        timeout=_READ_TIMEOUT_SECONDS,
        verify=ca_bundle or True,
    )
    try:
        with write_atomically(path) as temporary_path:
            download(url, temporary_path, None)
            _validate_hash(temporary_path, file, url)  # pooch's own check takes no hash prefix
    except OSError as error:  # which the HTTP library's errors are too
        raise SetupError(
            f"Cannot download {url}: {error}\nTry again, or put a copy of {file.url} in a "
            f"directory as {file.path}, and set PEAKBOX_MIRROR to that directory."
        ) from error
    return path


def _has_hash(path: Path, file: RemoteFile) -> bool:
    return not file.sha256 or compute_sha256(path).startswith(file.sha256)


def _validate_hash(path: Path, file: RemoteFile, source: str) -> None:
    if not _has_hash(path, file):
        raise ModelError(
            f"{source} is corrupt or is not the published file: its SHA-256 should start "
            f"{file.sha256}, and is {compute_sha256(path)}. The published file is at {file.url}. "
            "Nothing was stored."
        )
