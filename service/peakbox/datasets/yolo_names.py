"""Resolution of the class names for each directory of YOLO label files."""

import re
from contextlib import suppress
from pathlib import Path

from peakbox.datasets.data_yaml import DataYaml, find_data_yaml
from peakbox.datasets.dataset import ValidationIssue
from peakbox.datasets.label_files import (
    YAML_SUFFIXES,
    fill_missing_names,
    read_name_lines,
    read_yaml,
    remove_double_spacing,
)
from peakbox.datasets.layout import find_child
from peakbox.datasets.yolo_rows import has_label_rows, read_rows
from peakbox.errors import BadParameter
from peakbox.files import MAX_TEXT_BYTES, has_suffix, read_text
from peakbox.label_sets import LabelIndex

MAX_UNNAMED_CLASSES = 100_000

_NAMES_FILES = ("classes.txt", "obj.names", "_darknet.labels", "labels.txt")
_SUBDIRECTORY_PATTERN = re.compile(
    r"(?i)labels|(obj_)?(train|val|valid|validation|test)\d*(_data)?"
)
_HEADER_PATTERN = re.compile(r"(?i)class(es)?|names|labels|class[ _]names?|.*:")

Names = tuple[str, ...]


class YoloNames:
    """Class names by directory. `files` covers every split, so that all splits agree.

    `names_override` (--labels) takes precedence. Otherwise the dataset's YAML file is merged with
    the nearest names file.
    """

    def __init__(
        self, files: list[Path], root: Path, config: DataYaml | None, names_override: str | None
    ) -> None:
        self.issues: list[ValidationIssue] = []
        self._files, self._root = files, _make_absolute(root)
        self._label_names = {file.name for file in files}
        self._config = config
        self._nearest_cache: dict[Path, Path | None] = {}
        directories = dict.fromkeys(file.parent for file in files)
        nearest = {
            directory: self._find_nearest_names_file(_make_absolute(directory))
            for directory in directories
        }
        names_files = [file for file in dict.fromkeys(nearest.values()) if file]
        yaml_files = [config.file] if config else [f for f in names_files if _is_yaml(str(f))]
        self.has_keypoints = any("kpt_shape" in read_yaml(file) for file in yaml_files)

        if names_override:
            self.by_directory = dict.fromkeys(directories, self._read_names(names_override, files))
        elif config and "names" in config.values:
            self.by_directory = self._resolve_from_config(config, nearest)
        elif names_files:
            self.by_directory = self._resolve_from_files(nearest, names_files)
        else:
            self.by_directory = dict.fromkeys(directories, _build_numeric_names(config))

    def _find_nearest_names_file(self, directory: Path) -> Path | None:
        """Search `directory` and its parents, even above a root such as valid/labels/."""
        if directory not in self._nearest_cache:
            names_file = self._find_yaml(directory) or self._find_text_names_file(directory)
            is_below_root = (
                directory.parent.is_relative_to(self._root) and directory != directory.parent
            )
            if not names_file and (
                is_below_root or _SUBDIRECTORY_PATTERN.fullmatch(directory.name)
            ):
                names_file = self._find_nearest_names_file(directory.parent)
            self._nearest_cache[directory] = names_file
        return self._nearest_cache[directory]

    def _find_yaml(self, directory: Path) -> Path | None:
        if self._config is None:
            return _find_yaml_with_names(directory)
        # A split may be in another dataset, which has its own class names.
        if not directory.resolve().is_relative_to(self._root.resolve()):
            with suppress(BadParameter):  # other YAML files need not be valid
                file = _find_yaml_with_names(directory)
                return None if file and file.samefile(self._config.file) else file
        return None

    def _find_text_names_file(self, directory: Path) -> Path | None:
        candidate = find_child(directory, *_NAMES_FILES)
        # labels.txt may be the label file of labels.jpg.
        if candidate and not (candidate.name in self._label_names and has_label_rows(candidate)):
            return candidate
        return min(directory.glob("[!.]*.names"), default=None)

    def _resolve_from_config(
        self, config: DataYaml, nearest: dict[Path, Path | None]
    ) -> dict[Path, Names]:
        names = self._read_names(str(config.file), self._files)
        count = config.get_string("nc")
        if count.isdecimal() and count.lstrip("0") != str(len(names)):
            message = f"`nc` is {count[:20]}, but `names` has {len(names)}. The names are used."
            self.issues.append(ValidationIssue(config.file, message))
        merged = {
            file: self._merge_names(names, config.file, file, label_files)
            for file, label_files in self._group_label_files(nearest).items()
            if file
        }
        # If all names files add the same classes, directories without one get them too.
        if len(distinct := set(merged.values())) == 1:
            names = distinct.pop()
        return {directory: merged[file] if file else names for directory, file in nearest.items()}

    def _resolve_from_files(
        self, nearest: dict[Path, Path | None], names_files: list[Path]
    ) -> dict[Path, Names]:
        label_files = self._group_label_files(nearest)
        names = {file: self._resolve_from_file(file, label_files[file]) for file in names_files}
        other = next((file for file in names_files if names[file] != names[names_files[0]]), None)
        if other and None in label_files:
            raise BadParameter(
                f"{label_files[None][0].parent} has no class names file, and {names_files[0]} "
                f"and {other} differ. Copy the correct one there."
            )
        return {directory: names[file or names_files[0]] for directory, file in nearest.items()}

    def _resolve_from_file(self, file: Path, label_files: list[Path]) -> Names:
        names = self._read_names(str(file), label_files)
        text_file = self._find_text_names_file(file.parent) if _is_yaml(str(file)) else None
        return self._merge_names(names, file, text_file, label_files) if text_file else names

    def _merge_names(
        self, names: Names, yaml_file: Path, file: Path, label_files: list[Path]
    ) -> Names:
        """Extend the YAML file's `names` from `file`, to which annotation tools append."""
        try:
            # Compare verbatim first: parsing would strip the numbers from `1 cent` and `2 euro`.
            if tuple(read_text(file, MAX_TEXT_BYTES).splitlines()) == names:
                return names
            file_names = self._read_names(str(file), label_files)
        except BadParameter as error:
            self.issues.append(
                ValidationIssue(file, f"the names in {yaml_file} are used, since: {error}")
            )
            return names

        merged, index = list(names), LabelIndex(names)
        conflicting_ids = set()
        for class_id, (name, other) in enumerate(zip(names, file_names, strict=False)):
            if name == str(class_id):  # a placeholder name
                merged[class_id] = other
            elif other != str(class_id) and class_id not in index.find_all(other):
                conflicting_ids.add(class_id)
        used_ids = (
            _collect_class_ids(label_files)
            if conflicting_ids or len(file_names) > len(names)
            else set()
        )
        # A tool's default list may continue with many unused classes.
        merged += file_names[len(names) : max(used_ids, default=0) + 1]
        if used_conflicts := conflicting_ids & used_ids:
            class_id = min(used_conflicts)
            raise BadParameter(
                f"Class {class_id} is {file_names[class_id][:80]!r} in {file}, but "
                f"{names[class_id][:80]!r} in {yaml_file}. Make the two agree, or pass the "
                f"correct file in --labels."
            )
        return tuple(merged)

    def _group_label_files(self, nearest: dict[Path, Path | None]) -> dict[Path | None, list[Path]]:
        """Group the label files by their nearest names file."""
        groups: dict[Path | None, list[Path]] = {}
        for file in self._files:
            groups.setdefault(nearest[file.parent], []).append(file)
        return groups

    def _read_names(self, source: str, label_files: list[Path]) -> Names:
        lines = remove_double_spacing(read_name_lines(source))
        nonempty = tuple(name for name in lines if name)
        validate_no_header(nonempty, source)
        empty_ids = [class_id for class_id, name in enumerate(lines) if not name]
        if not empty_ids:
            return nonempty
        # An empty line may reserve a class ID or be a separator. The IDs in use usually decide.
        used_ids = _collect_class_ids(label_files)
        if max(used_ids, default=0) < len(nonempty):
            if max(used_ids, default=0) < empty_ids[0] or used_ids.intersection(empty_ids):
                return nonempty
            message = (
                f"class {empty_ids[0]} has an empty line and no boxes, so the line is assumed to "
                f"reserve that ID. If it does not, remove it."
            )
            self.issues.append(ValidationIssue(Path(source), message))
        return fill_missing_names(lines)


def validate_no_header(names: Names, source: str) -> None:
    """Reject a header line, which would silently shift every class ID."""
    if names and _HEADER_PATTERN.fullmatch(names[0]) and not _is_yaml(source):
        raise BadParameter(
            f"{source} starts with {names[0]!r}, which looks like a header. Remove that line or, "
            "if it is a class, list the names in a data.yaml."
        )


def _make_absolute(directory: Path) -> Path:
    """Make the path absolute, keeping symlinks so that it stays inside its dataset."""
    absolute = directory.absolute()
    return absolute.resolve() if ".." in absolute.parts else absolute


def _is_yaml(source: str) -> bool:
    return has_suffix(source, YAML_SUFFIXES)


def _find_yaml_with_names(directory: Path) -> Path | None:
    file = find_data_yaml(directory)
    return file if file and "names" in read_yaml(file) else None


def _build_numeric_names(config: DataYaml | None) -> Names:
    """Return `nc` class IDs as names, or () if `nc` is missing or invalid."""
    count = config.get_string("nc") if config else ""
    if count.isdecimal() and float(count) <= MAX_UNNAMED_CLASSES:
        return tuple(map(str, range(int(count))))
    return ()


def _collect_class_ids(files: list[Path]) -> set[int]:
    used_ids: set[int] = set()
    for file in files:
        with suppress(ValueError, BadParameter):  # reported when the labels are read
            used_ids.update(row.class_id for row in read_rows(file))
    return used_ids
