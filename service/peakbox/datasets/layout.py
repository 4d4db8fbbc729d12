"""Directory layouts of annotation tools, and pairing of label files with images."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from pathlib import Path
from urllib.parse import unquote

from peakbox.errors import BadParameter
from peakbox.files import OUTPUT_MARKER_SUFFIX, walk_directory

LABEL_DIRECTORY_NAMES = ("annotations", "labels")
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def list_files(directory: Path, suffixes: Set[str]) -> list[Path]:
    """List files recursively in name order, following symlinks but not hidden directories."""
    if not directory.is_dir():
        return []

    def should_descend(path: Path) -> bool:
        return _is_data_directory(path) and not _is_symlink_cycle(path, directory)

    def raise_listing_error(error: OSError) -> None:
        raise BadParameter(f"Cannot list {error.filename}: {error.strerror}.") from error

    files = walk_directory(
        str(directory), suffixes, on_error=raise_listing_error, should_descend=should_descend
    )
    return [Path(file) for file in files if not _is_export_preview(file)]


def _is_symlink_cycle(path: Path, root: Path) -> bool:
    """Return whether `path` links to a directory that contains one between `root` and itself."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    ancestors = (parent for parent in path.parents if parent.is_relative_to(root))
    return any(ancestor.resolve().is_relative_to(target) for ancestor in ancestors)


def _is_export_preview(file: str) -> bool:
    """Return whether export wrote `file`: a training run may be inside its dataset."""
    stem = file.removesuffix(".check.jpg")
    return stem != file and os.path.lexists(f"{stem}.onnx")


def _is_data_directory(directory: Path) -> bool:
    """Return False for system directories, job state and a job's annotated images."""
    if directory.name.startswith(".") or directory.name in ("__MACOSX", "lost+found"):
        return False
    # With the marker suffix the name may be too long, for which Path.exists raises.
    is_job_output = os.path.lexists(f"{directory}{OUTPUT_MARKER_SUFFIX}") and not find_child(
        directory, *LABEL_DIRECTORY_NAMES
    )
    return not (is_job_output or directory.suffix == ".peakbox")


def find_dataset_root(directory: Path) -> Path:
    """Descend into a lone dataset directory, such as VOC2007/ in VOCdevkit/."""
    children = [path for path in directory.iterdir() if _is_data_directory(path)]
    if len(children) == 1 and find_child(children[0], "imagesets", "data.yaml"):
        return children[0]
    return directory


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the entry that matches the first of the lowercase `names`, ignoring case."""
    children = (
        {path.name.lower(): path for path in directory.iterdir()} if directory.is_dir() else {}
    )
    return next((children[name] for name in names if name in children), None)


def find_image_directory(directory: Path) -> Path:
    """Map ds/ or ds/Annotations/ to ds/JPEGImages/, and labels/val/ to images/val/."""
    if match := find_child(directory, *IMAGE_DIRECTORY_NAMES):
        return match
    for absolute in (Path(os.path.normpath(directory.absolute())), directory.resolve()):
        for ancestor in (absolute, absolute.parent):
            if ancestor.name.lower() in LABEL_DIRECTORY_NAMES and (
                match := find_child(ancestor.parent, *IMAGE_DIRECTORY_NAMES)
            ):
                return match / absolute.relative_to(ancestor)
    return directory


def find_label_directory(images: Path, label_name: str) -> Path:
    """Map images/val/ to `label_name`/val/ if that exists, or else return `images`."""
    for directory in (images, images.resolve()):
        for ancestor in (directory, *directory.parents):
            if ancestor.name.lower() in IMAGE_DIRECTORY_NAMES and (
                match := find_child(ancestor.parent, label_name)
            ):
                if (match / directory.relative_to(ancestor)).is_dir():
                    return match / directory.relative_to(ancestor)
                break
    return images


def pair_label_files(
    images: Sequence[Path], image_root: Path, labels: Sequence[Path], label_root: Path
) -> dict[Path, Path]:
    """Map each image to a.txt or a.jpg.txt in the matching directory, or a unique a.txt."""
    labels_by_key = {
        (_get_subdirectories(label, label_root), label.stem): label for label in labels
    }
    # a.txt may belong to a.jpg or a.png, and a.jpg.txt to a.jpg or a.jpg.png.
    name_counts = Counter((path.parent, name) for path in images for name in (path.stem, path.name))
    pairs = {}
    for image in images:
        subdirectories = _get_subdirectories(image, image_root)
        short = labels_by_key.get((subdirectories, image.stem))
        long = labels_by_key.get((subdirectories, image.name))
        # Tools save manual corrections under the short name, so prefer it unless it is ambiguous.
        is_ambiguous = name_counts[image.parent, image.stem] > 1
        if label := (long or short) if is_ambiguous else (short or long):
            pairs[image] = label

    def pair_remaining(files: Sequence[Path], key: Callable[[Path, Path], Hashable]) -> None:
        paired = set(pairs.values())
        unpaired_labels = group_paths(
            (path for path in files if path not in paired), lambda f: key(f, label_root)
        )
        unpaired_images = group_paths(
            (path for path in images if path not in pairs), lambda f: key(f, image_root)
        )
        for name, group in unpaired_images.items():
            if len(group) == len(unpaired_labels[name]) == 1:
                pairs[group[0]] = unpaired_labels[name][0]

    pair_remaining(
        labels, lambda file, root: (_get_subdirectories(file, root), normalize_name(file.stem))
    )
    # If directories share file names, an unpaired train/1.txt must not match val/1.jpg.
    image_keys = {(_get_subdirectories(image, image_root), image.stem) for image in images}
    if len({stem for _, stem in image_keys}) < len(image_keys):
        with_images = {subdirectories for subdirectories, _ in image_keys}
        labels = [
            path for path in labels if _get_subdirectories(path, label_root) not in with_images
        ]
    pair_remaining(labels, lambda file, _: normalize_name(file.stem))
    return pairs


def normalize_name(name: str) -> str:
    """Normalize percent-encoding, Unicode form and letter case."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape")).casefold()


def group_paths(
    files: Iterable[Path], key: Callable[[Path], Hashable]
) -> defaultdict[Hashable, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return groups


def _get_subdirectories(file: Path, root: Path) -> tuple[str, ...]:
    parts = file.parts[len(root.parts) : -1]
    return tuple(
        part for part in parts if part.lower() not in LABEL_DIRECTORY_NAMES + IMAGE_DIRECTORY_NAMES
    )
