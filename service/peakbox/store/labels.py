"""User-supplied class names."""

from peakbox.datasets.label_files import read_class_names
from peakbox.errors import BadParameter


def read_labels(source: str, class_count: int) -> tuple[str, ...]:
    """Read the labels from `source`, and validate that there are `class_count` of them."""
    names = read_class_names(source, class_count)
    if len(names) != class_count:
        hint = " Remove any title or background line." if len(names) > class_count else ""
        raise BadParameter(
            f"The checkpoint has {class_count} classes, but --labels {source} has {len(names)} "
            f"({', '.join(repr(name[:40]) for name in names[:3])}, ...).{hint}"
        )
    return names
