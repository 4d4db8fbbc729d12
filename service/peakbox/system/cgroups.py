"""A container's resource limits, from Linux cgroups."""

from collections.abc import Iterator, Sequence
from pathlib import Path


def read_limits(
    root: Path, controller: str, v2_file: str, v1_files: Sequence[str]
) -> Iterator[list[int]]:
    """Yield the values in a controller's files, for each ancestor cgroup that sets a limit."""
    mount = root / "sys/fs/cgroup"
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        base, files = (mount / controller, v1_files) if controllers else (mount, [v2_file])
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            fields = [
                field
                for file in files
                for field in _read_optional_file(base / directory / file).split()
            ]
            if fields and fields[0].isdigit():  # unlimited is `max` or -1
                yield [int(field) for field in fields]


def _read_optional_file(file: Path) -> str:
    return file.read_text().strip() if file.is_file() else ""
