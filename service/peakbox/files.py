"""File discovery, reading, hashing and atomic writes."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from peakbox.config import EngineConfig
from peakbox.errors import BadImage, BadParameter, TooLarge

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"}
    | {".tif", ".tiff", ".bmp", ".gif"}
)
MAX_TEXT_BYTES = 5_000_000  # Size limit for configuration and label files.
_MAX_METADATA_BYTES = 50_000_000  # in an image file, beyond its pixels
# An empty marker file, such as drawn.peakbox-made, identifies its sibling as a job's output.
OUTPUT_MARKER_SUFFIX = ".peakbox-made"


class UnreadableFileError(BadImage):
    """An I/O error, as opposed to a decoding error: a retry may succeed."""


def get_home_directory() -> Path:
    return Path(os.environ.get("PEAKBOX_HOME") or user_cache_path("peakbox")).expanduser()


def read_image_file(
    path: str | os.PathLike[str], max_pixels: int = EngineConfig.max_pixels
) -> bytes:
    """Return the file's content, unless it is too large for an image of `max_pixels`."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > _MAX_METADATA_BYTES:
                # Uncompressed RGBA, at 8 bits in a BMP and up to 16 in other formats.
                pixel_bytes = 4 if file.peek().startswith(b"BM") else 8
                max_bytes = max(max_pixels, EngineConfig.max_pixels) * pixel_bytes
                if size > max_bytes + _MAX_METADATA_BYTES:
                    raise TooLarge(
                        f"{path} has {size:,} bytes, more than an image within the pixel limit "
                        "can have. Downscale or split it."
                    )
                return Path(path).read_bytes()  # `file` would copy it to prepend its buffer
            return file.read()
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, max_bytes: int | None = None) -> str:
    try:
        if max_bytes is not None and path.stat().st_size > max_bytes:
            raise BadParameter(f"{path} is over the size limit of {max_bytes:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadParameter(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadParameter(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the given files, and the images under the given directories at any depth."""
    images: list[Path] = []
    for path in paths:
        if path.is_dir():
            directory_images = find_files(path, IMAGE_SUFFIXES)
            if not directory_images:
                raise BadParameter(f"There are no images in {path}.")
            images += directory_images
        elif path.exists():
            images.append(path)
        else:
            raise BadParameter(f"No such file or directory: {path}.")
    return images


def find_files(directory: Path, suffixes: Set[str]) -> list[Path]:
    return [file for file in map(Path, walk_directory(str(directory), suffixes)) if file.is_file()]


def walk_directory(
    directory: str,
    suffixes: Set[str],
    on_skip: Callable[[str], None] = lambda _: None,
    on_error: Callable[[OSError], None] = lambda _: None,
    should_descend: Callable[[Path], bool] = lambda path: not os.path.islink(path),  # noqa: PTH114
) -> Iterator[str]:
    """Yield the files with one of `suffixes` recursively, sorted by name.

    Broken symlinks and unreadable directories are also yielded, so that the caller reports them,
    unless `on_error` raises. `on_skip` is called for other files and for the directories that
    `should_descend` rejects. If that accepts symlinks, it must reject cycles.
    """
    names, subdirectories = [], set()
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                is_symlink = entry.is_symlink()
                # Unlike DirEntry.is_dir, isdir does not raise for a symlink loop.
                if os.path.isdir(entry) if is_symlink else entry.is_dir():  # noqa: PTH112
                    subdirectories.add(entry.name)
                elif has_suffix(entry.name, suffixes) and (is_symlink or entry.is_file()):
                    names.append(entry.name)
                else:
                    on_skip(entry.path)
    except OSError as error:
        on_error(error)
        yield directory
        return
    prefix = (directory.rstrip(os.sep) + os.sep).removeprefix(f".{os.sep}")
    for name in sorted([*names, *subdirectories]):
        path = prefix + name
        if name not in subdirectories:
            yield path
        elif should_descend(Path(path)):
            yield from walk_directory(path, suffixes, on_skip, on_error, should_descend)
        else:
            on_skip(path)


def has_suffix(name: str, suffixes: Set[str]) -> bool:
    # macOS writes an AppleDouble metadata file, `._name.jpg`, next to each copied file.
    return name[name.rfind(".") :].lower() in suffixes and not name.startswith("._")


def get_temporary_prefix(path: Path) -> str:
    return f".peakbox-{path.name[:40]}-"


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError that has none, such as ENOSPC."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def write_atomically(path: Path, temporary_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` only if the block succeeds.

    By default it has the name of `path` in a unique directory, so concurrent writers are safe. A
    sole writer can pass a fixed `temporary_path` on the same file system, so that its next run
    overwrites a file left by a crash.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup, add_path_to_errors(path):
        if temporary_path is None:
            directory = tempfile.TemporaryDirectory(
                dir=path.parent, prefix=get_temporary_prefix(path)
            )
            temporary_path = Path(cleanup.enter_context(directory)) / path.name
        else:
            cleanup.callback(temporary_path.unlink, missing_ok=True)
        yield temporary_path
        # Without the fsync, a power loss can leave an empty file under the final name.
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
