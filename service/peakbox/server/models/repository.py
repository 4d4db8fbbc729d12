"""The model repository: discovery of the model files to serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from peakbox.errors import BadParameter, ModelError
from peakbox.loaded_model import get_model_name
from peakbox.store.locate import resolve_model_path

_MAX_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class RepositoryEntry:
    path: Path
    signature: tuple[int, ...] = ()  # empty for a file that is not watched for changes

    @classmethod
    def from_path(cls, path: Path) -> "RepositoryEntry":
        stat = path.stat()
        return cls(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    def is_current(self) -> bool:
        try:
            return self == RepositoryEntry.from_path(self.path)
        except OSError:
            return False


@dataclass(frozen=True)
class ModelRepository:
    files: tuple[Path, ...]
    directories: tuple[Path, ...] = ()
    fallback: str | None = None

    @classmethod
    def from_arguments(
        cls, arguments: Sequence[str], fallback: str | None = None
    ) -> "ModelRepository":
        """Create a repository from file paths, directories and names of pulled models."""
        files = tuple(resolve_model_path(name) for name in arguments if not Path(name).is_dir())
        return cls(files, tuple(Path(name) for name in arguments if Path(name).is_dir()), fallback)

    def list_entries(self) -> dict[str, RepositoryEntry]:
        """Return the entries by model name, excluding the fallback model."""
        entries: dict[str, RepositoryEntry] = {}
        directory_entries = [
            entry for directory in self.directories for entry in _scan_directory(directory)
        ]
        for entry in [*map(RepositoryEntry, self.files), *directory_entries]:
            existing_path, path = (
                entries.setdefault(get_model_name(entry.path), entry).path,
                entry.path,
            )
            if existing_path != path and existing_path.resolve() != path.resolve():
                raise ModelError(
                    f"Duplicate model name {path.stem!r}: {existing_path} and {path}. Rename one."
                )
        return entries

    def scan(self) -> dict[str, RepositoryEntry]:
        return self.list_entries() or self.scan_fallback()

    def scan_fallback(self) -> dict[str, RepositoryEntry]:
        if not self.fallback:
            return {}
        path = resolve_model_path(self.fallback)
        return {get_model_name(path): RepositoryEntry(path)}

    def validate(self, default: str | None) -> None:
        """Raise an error if there is no model, or if `default` is not a model's name."""
        if not (names := list(self.scan())):
            raise ModelError(f"There is no .onnx file in {', '.join(map(str, self.directories))}.")
        if default not in (None, *names):
            raise BadParameter(f"--default-model {default} is not one of: {', '.join(names)}.")


def read_stable_file[Value](
    path: Path, read: Callable[[], Value], discard: Callable[[Value], object]
) -> Value:
    """Return `read()`, retrying if `path` changes meanwhile: card and graph might not match."""
    for _ in range(_MAX_READ_ATTEMPTS):
        try:
            entry = RepositoryEntry.from_path(path)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
        value = read()
        if entry.is_current():
            return value
        discard(value)
    raise ModelError(f"{path} keeps changing while it is read.")


def _scan_directory(directory: Path) -> list[RepositoryEntry]:
    try:
        return [
            RepositoryEntry.from_path(file)
            for file in sorted(directory.iterdir())
            if file.suffix.lower() == ".onnx" and not file.name.startswith(".") and file.is_file()
        ]
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
