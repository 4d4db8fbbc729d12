"""Extraction of a zipped dataset into the cache, since training reads each image many times."""

import hashlib
import tempfile
import zipfile
from pathlib import Path

from peakbox.archives import open_zip, sanitize_member_name, translate_archive_errors
from peakbox.errors import BadParameter
from peakbox.files import get_home_directory

# Label files compress far better than images, and deflate's own maximum is about 1,000.
_MAX_EXPANSION_RATIO = 200
_MIN_EXPANDED_LIMIT_BYTES = 100_000_000


def extract_dataset(path: Path) -> Path:
    """Return the directory with the zip's files. It is extracted once for each content."""
    with (
        translate_archive_errors(BadParameter, f"Cannot extract {path}"),
        path.open("rb") as file,
        open_zip(file) as archive,
    ):
        members = {
            name: info
            for info in archive.infolist()
            if _is_data_file(name := sanitize_member_name(info.filename), info)
        }
        contents = [(name, info.file_size, info.CRC) for name, info in members.items()]
        digest = hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
        directory = get_home_directory() / "datasets" / digest / path.stem
        if not directory.exists():
            size = sum(info.file_size for info in members.values())
            limit = max(_MIN_EXPANDED_LIMIT_BYTES, _MAX_EXPANSION_RATIO * path.stat().st_size)
            if size > limit:
                raise BadParameter(
                    f"{path} expands to {size:,} bytes, over its limit of {limit:,}."
                )
            _extract_atomically(archive, members, directory)
    children = list(directory.iterdir())
    is_wrapped = len(children) == 1 and children[0].name == path.stem and children[0].is_dir()
    return children[0] if is_wrapped else directory


def _is_data_file(name: str, info: zipfile.ZipInfo) -> bool:
    is_metadata = name.startswith("__MACOSX/") or name.rpartition("/")[2].startswith("._")
    return bool(name) and not (is_metadata or info.filename.endswith(("/", "\\")))


def _extract_atomically(
    archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], directory: Path
) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "dataset")
        staging_directory.mkdir()
        for name, info in members.items():
            info.filename = name
            archive.extract(info, staging_directory)
        if not directory.exists():  # another process of the same training run may be first
            staging_directory.rename(directory)
