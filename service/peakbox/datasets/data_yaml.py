"""A dataset's YAML file, as Ultralytics and Roboflow write it."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from peakbox.datasets.image_paths import parse_portable_path, resolve_longest_suffix
from peakbox.datasets.label_files import YAML_SUFFIXES, read_yaml
from peakbox.datasets.layout import find_child
from peakbox.datasets.splits import SPLIT_ALIASES, EmptySplitError, get_split_aliases
from peakbox.errors import BadParameter
from peakbox.files import MAX_TEXT_BYTES, has_suffix, read_text

_NULL_VALUES = ("~", "null", "none")


class DataYaml:
    """A parsed data.yaml. `root` is the dataset directory, and `images` is --images."""

    def __init__(self, file: Path, root: Path | None = None, images: Path | None = None) -> None:
        self.file = file
        self.values: dict[str, Any] = read_yaml(file)
        self.root = root or self._resolve_root()
        bases = (images, self.root, self._resolve_root(), file.parent)
        self._bases = [base for base in dict.fromkeys(bases) if base]

    def get_entries(self, split: str) -> list[PurePosixPath]:
        """Return the split's paths, unresolved."""
        for name in get_split_aliases(split):
            value = self.values.get(name, [])
            texts = [
                self._parse_string(item, name)
                for item in (value if isinstance(value, list) else [value])
            ]
            if paths := [parse_portable_path(text) for text in texts if text]:
                return paths
        return []

    def get_string(self, key: str) -> str:
        """Return the value of `key`, or "" if it is absent or null."""
        return self._parse_string(self.values.get(key, ""), key)

    def _parse_string(self, value: object, key: str) -> str:
        if not isinstance(value, str):
            raise BadParameter(
                f"In {self.file}, `{key}` must be a string, got {type(value).__name__}."
            )
        return "" if value.strip().lower() in _NULL_VALUES else value.strip()

    def resolve_split_paths(self, split: str) -> list[Path]:
        """Return the split's image directories and image list files."""
        paths = []
        for entry in self.get_entries(split):
            path = self._resolve_exact(entry)
            if path is None:
                path = self._resolve_by_suffix(entry)
                if path is None or self._contains_other_split(path, entry, split):
                    raise EmptySplitError(self._format_missing_path_error(entry, split))
            paths.append(self._normalize_to_root(path))
        return paths

    def _resolve_root(self) -> Path:
        path, directory = parse_portable_path(self.get_string("path")), self.file.parent
        if (directory / path).is_dir():
            return directory / path
        if path.name == directory.resolve().name and self._contains_split(directory):
            return directory
        return resolve_longest_suffix(path, directory) or directory

    def _contains_split(self, directory: Path) -> bool:
        return any(
            (directory / entry).exists()
            for split in SPLIT_ALIASES
            for entry in self.get_entries(split)
        )

    def _resolve_exact(self, entry: PurePosixPath) -> Path | None:
        paths = [entry]
        # Roboflow prefixes every path with ../, though the directories are next to the file.
        all_entries = [other for split in SPLIT_ALIASES for other in self.get_entries(split)]
        if (
            all(other.parts[:1] == ("..",) for other in (entry, *all_entries))
            and len(entry.parts) > 1
        ):
            paths.insert(0, PurePosixPath(*entry.parts[1:]))
        candidates = (base / path for path in paths for base in self._bases)
        return next((candidate for candidate in candidates if candidate.exists()), None)

    def _resolve_by_suffix(self, entry: PurePosixPath) -> Path | None:
        """Resolve a path from another machine by its trailing components."""
        matches = (resolve_longest_suffix(entry, base) for base in self._bases)
        return next((match for match in matches if match), None)

    def _contains_other_split(self, path: Path, entry: PurePosixPath, split: str) -> bool:
        """Return whether `path` contains images of a split other than `split`.

        For example, ../elsewhere/images must not resolve to the training image directory.
        """
        for other, names in SPLIT_ALIASES.items():
            if split.lower() in names:
                continue
            if not self.get_entries(other) and find_child(path, *names):
                return True
            for other_entry in self.get_entries(other):
                other_path = self._resolve_exact(other_entry) or self._resolve_by_suffix(
                    other_entry
                )
                is_inside = other_path and other_path.resolve().is_relative_to(path.resolve())
                if is_inside and not other_entry.is_relative_to(entry):
                    return True
        return False

    def _normalize_to_root(self, path: Path) -> Path:
        """Express `path` through the root if possible, so that each image has one path."""
        if path.is_relative_to(self.root) and ".." not in path.relative_to(self.root).parts:
            return path
        real, real_root = path.resolve(), self.root.resolve()
        return self.root / real.relative_to(real_root) if real.is_relative_to(real_root) else path

    def _format_missing_path_error(self, entry: PurePosixPath, split: str) -> str:
        keys = f"`path` and `{split}`" if self.get_string("path") else f"`{split}`"
        return (
            f"{self.file} names {str(entry)[:200]} as its {split} images, but there is no such "
            f"directory or list relative to {self.root}. Correct its {keys}."
        )


def find_data_yaml(directory: Path) -> Path | None:
    """Find the dataset's YAML file by content, ignoring model and run configurations."""
    files = sorted(file for file in directory.iterdir() if has_suffix(file.name, YAML_SUFFIXES))
    matches = [file for file in files if _is_dataset_yaml(file)]
    if len(matches) > 1:
        raise BadParameter(
            f"Both {matches[0]} and {matches[1]} are dataset files. Pass one of them."
        )
    return matches[0] if matches else None


def _is_dataset_yaml(file: Path) -> bool:
    if file.stem.lower() == "data":
        return True
    # Parse only likely dataset files, since a syntax error is reported to the user.
    if not re.search(r"(?i)\b(names|nc|train)\W*:", read_text(file, MAX_TEXT_BYTES)):
        return False
    values = read_yaml(file)
    # A run configuration has `val: true` and no `train`.
    has_train = isinstance(values.get("train"), str | list)
    return "names" in values or has_train or ("val" in values and "nc" in values)
