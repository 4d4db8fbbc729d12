"""Resolution of annotated image paths, often from another machine, to local files."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from peakbox.datasets.layout import list_files, normalize_name
from peakbox.datasets.splits import infer_split
from peakbox.errors import BadParameter
from peakbox.files import IMAGE_SUFFIXES, has_suffix, read_text

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # added by Label Studio to uploaded files
_PROBE_NAME_COUNT = 50  # names looked up in each candidate image directory


def parse_portable_path(text: str) -> PurePosixPath:
    return PurePosixPath(text.replace("\\", "/"))


def resolve_longest_suffix(path: PurePosixPath, directory: Path) -> Path | None:
    """Return the longest suffix of `path` that exists under `directory`, if any.

    For example, /old/ds/images/val may resolve to `directory`/images/val.
    """
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    candidates = (directory.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((candidate for candidate in candidates if candidate.exists()), None)


def _guess_image_directory(annotation_file: Path, names: Sequence[str]) -> Path:
    """Choose among the file's directory (Roboflow), images/ (CVAT) and val2017/ (COCO)."""
    split = annotation_file.stem.rpartition("_")[2]
    parents = (annotation_file.parent, annotation_file.resolve().parent.parent)
    candidates = [
        parent / subpath
        for parent in parents
        for subpath in ("", split, f"images/{split}", "images")
    ]
    probes = [parse_portable_path(name) for name in names[:_PROBE_NAME_COUNT]]
    return max(
        candidates,
        key=lambda directory: sum(
            bool(resolve_longest_suffix(probe, directory)) for probe in probes
        ),
    )


def resolve_image_paths(
    names: Sequence[str], source: Path, images: Path | None, default_directory: Path | None = None
) -> list[Path]:
    """Resolve each of the `names` in `source` to a distinct image file, or raise.

    `images` is --images. Without it, `default_directory` is searched, or else a guessed one.
    """
    directory = images or default_directory or _guess_image_directory(source, names)
    resolver = _ImageResolver(
        directory, source, bases=[directory] if images else [directory, source.parent]
    )
    resolved = {name: resolver.resolve_name(name) for name in names}
    # Suffix matching must not resolve both day1/a.jpg and day2/a.jpg to a.jpg.
    reference_counts = Counter(resolved.values())
    for name, file in resolved.items():
        if (
            file
            and reference_counts[file] > 1
            and not _is_path_suffix(parse_portable_path(name), file)
        ):
            resolved[name] = None
    if missing := [name for name, file in resolved.items() if file is None]:
        raise BadParameter(
            f"{len(missing):,} of the {len(resolved):,} images listed in {source} are missing, "
            f"such as {missing[0][:200]}, which is not under {directory}. Check --images."
        )
    return [file for name in names if (file := resolved[name])]


def read_image_list(list_path: Path, images: Path | None, default_directory: Path) -> list[Path]:
    """Read a list of image stems (VOC) or paths (Darknet), and resolve them."""
    lines = (line.strip(' \t,;"') for line in read_text(list_path).splitlines())
    names = [line for line in lines if line and not line.startswith("# ")]
    return resolve_image_paths(names, list_path, images, default_directory)


class _ImageResolver:
    """Resolves a path relative to one of `bases`, or else by searching `directory`."""

    def __init__(self, directory: Path, source: Path, bases: list[Path]) -> None:
        self._directory, self._source, self._bases = directory, source, bases
        self._source_split = infer_split(Path(source.parent.name, source.stem))

    def resolve_name(self, name: str) -> Path | None:
        """Take a backslash as a separator and a space as padding, unless a file has that name."""
        path = parse_portable_path(name.strip())
        if path == PurePosixPath(name):
            return self.resolve_path(path)
        literal_path = PurePosixPath(name)
        for base in self._bases:
            with suppress(OSError):  # a Windows path may be too long for one file name
                file = resolve_longest_suffix(literal_path, base)
                if file is not None and file.is_file():
                    return file
        return self.resolve_path(path)

    def resolve_path(self, path: PurePosixPath) -> Path | None:
        for base in self._bases:
            if (base / path).is_file():
                return base / path
        # A match that includes a directory name is reliable, and avoids building the index.
        suffix_match = resolve_longest_suffix(path, self._directory)
        if suffix_match and suffix_match.parent != self._directory and suffix_match.is_file():
            return suffix_match
        if file := self._find_best_match(path):
            return file
        if _UPLOAD_PREFIX.match(path.name):
            return self._find_best_match(path.parent / _UPLOAD_PREFIX.sub("", path.name))
        return None

    def _find_best_match(self, path: PurePosixPath) -> Path | None:
        stem = path.stem if has_suffix(path.name, IMAGE_SUFFIXES) else path.name
        # Many directories may have a 0001.jpg, so prefer one with the same directory name.
        candidates = self._index.get((normalize_name(path.parent.name), normalize_name(stem)))
        if not candidates:
            candidates = self._index.get((None, normalize_name(stem)), [])
        if stem != path.name:  # a.jpg may have been converted, but not to masks/a.png
            candidates = [file for file in candidates if self._is_extension_compatible(file, path)]
        # Never match across splits.
        if split := infer_split(path.parent) or self._source_split:
            candidates = [file for file in candidates if self._get_split(file) in (split, None)]
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        def compute_similarity(file: Path) -> tuple[int, bool, int]:
            return _count_common_suffix(path, file), file.name == path.name, -len(file.parts)

        best, second = sorted(candidates, key=compute_similarity, reverse=True)[:2]
        if compute_similarity(best) == compute_similarity(second) and best.parent != second.parent:
            raise BadParameter(
                f"{self._source} lists the ambiguous path {path}: it matches {best} and {second}. "
                f"Pass the correct directory in --images."
            )
        return best

    def _is_extension_compatible(self, file: Path, path: PurePosixPath) -> bool:
        is_same_directory = file.parent == self._directory or file.parent.name == path.parent.name
        return is_same_directory or file.suffix.lower() == path.suffix.lower()

    def _get_split(self, file: Path) -> str | None:
        return infer_split(file.parent.relative_to(self._directory))

    @cached_property
    def _index(self) -> dict[tuple[str | None, str], list[Path]]:
        """Images by (directory name, stem), and also by (None, stem)."""
        index: dict[tuple[str | None, str], list[Path]] = defaultdict(list)
        for file in list_files(self._directory, IMAGE_SUFFIXES):
            stem = normalize_name(file.stem)
            index[normalize_name(file.parent.name), stem].append(file)
            index[None, stem].append(file)
        return dict(index)


def _is_path_suffix(path: PurePosixPath, file: Path) -> bool:
    """Return whether `file` ends with every component of `path`."""
    return _count_common_suffix(path, file) >= len(path.parts)


def _count_common_suffix(path: PurePosixPath, file: Path) -> int:
    """Count the equal trailing components, assuming that the file names match."""
    count = 1
    for expected, actual in zip(path.parent.parts[::-1], file.parent.parts[::-1], strict=False):
        if normalize_name(expected) != normalize_name(actual):
            break
        count += 1
    return count
