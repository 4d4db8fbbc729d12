"""Input discovery from files, directories, glob patterns and lists."""

# Paths are strings: a job may have millions, and Path objects are slow and large.
# ruff: noqa: PTH112, PTH118, PTH119, PTH120, PTH122, PTH207

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from peakbox.errors import BadParameter
from peakbox.files import IMAGE_SUFFIXES, OUTPUT_MARKER_SUFFIX, has_suffix, walk_directory
from peakbox.video.urls import is_url, redact_url

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".lrv", ".mkv", ".webm", ".ogv"}
    | {".avi", ".divx", ".wmv", ".asf", ".flv", ".mxf", ".dv", ".dav", ".rm", ".rmvb"}
    | {".mpg", ".mpeg", ".vob", ".m2v", ".mts", ".m2ts", ".m2t", ".ts"}
    | {".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m", ".ivf"}
)
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_MALFORMED_URL_PATTERN = re.compile(r"^(rtsp|http)s?[:/]|:.*@|\?.*=", re.IGNORECASE)


def is_video(file: str) -> bool:
    return has_suffix(file, VIDEO_SUFFIXES)


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is under it."""
    return os.path.join(path, "").startswith(os.path.join(directory, ""))


def resolve_path(name: str, working_directory: str) -> str:
    """Return the canonical path of `name`. A symlink to a file is not resolved."""
    directory, basename = os.path.split(name)
    return _resolve_directory(working_directory, directory) + basename


@lru_cache(maxsize=65_536)
def _resolve_directory(working_directory: str, directory: str) -> str:
    return os.path.join(os.path.realpath(os.path.join(working_directory, directory)), "")


@dataclass
class Inputs:
    working_directory: str = field(default_factory=os.getcwd)
    # Ordered map from each file's canonical path to its directory as the user wrote it.
    files: dict[str, str] = field(default_factory=dict)
    directories: set[str] = field(default_factory=set)  # given or searched
    argument_paths: set[str] = field(default_factory=set)  # canonical
    skipped_suffixes: Counter[str] = field(default_factory=Counter)  # file counts
    skipped_symlinks: list[str] = field(default_factory=list)  # to directories
    excluded_outputs: set[str] = field(default_factory=set)  # annotated images and videos

    def add_file(self, name: str) -> None:
        self.files.setdefault(
            resolve_path(name, self.working_directory), sys.intern(os.path.dirname(name))
        )

    def record_skipped(self, name: str) -> None:
        basename = os.path.basename(name)
        if os.path.isdir(name):
            self.skipped_symlinks.append(name)
        elif not basename.startswith(".") and ".peakbox" not in name:
            self.skipped_suffixes[os.path.splitext(basename)[1].lower() or "no suffix"] += 1

    def exclude_output(self, output_path: str) -> None:
        """Remove the files under `output_path`, unless an argument names it explicitly."""
        if not any(is_within(argument, output_path) for argument in self.argument_paths):
            for file in [file for file in self.files if is_within(file, output_path)]:
                del self.files[file]
                self.excluded_outputs.add(output_path)

    def get_name(self, file: str) -> str:
        return os.path.join(self.files[file], os.path.basename(file))

    def get_root(self) -> str:
        """Return the deepest common directory of all inputs."""
        directories = self.directories.union(self.files.values()) or {""}
        return os.path.commonpath(
            [_resolve_directory(self.working_directory, directory) for directory in directories]
        )


def find_inputs(
    arguments: Iterable[str],
    include_videos: bool,
    allow_empty: bool = False,
    allow_missing: bool = False,
) -> Inputs:
    """Expand the command-line arguments to input files. `-` reads a list from stdin."""
    _resolve_directory.cache_clear()  # a watched symlink may have a new target
    inputs = Inputs()
    suffixes = _MEDIA_SUFFIXES if include_videos else IMAGE_SUFFIXES

    def expand_directory(name: str) -> Iterator[str]:
        if has_suffix(name, _MEDIA_SUFFIXES) and not name.endswith(os.sep):
            yield name  # avoids a stat call
        elif os.path.isdir(name):
            inputs.directories.add(name)
            yield from walk_directory(name, suffixes, inputs.record_skipped)
        else:
            yield name

    for argument in arguments:
        inputs.argument_paths.add(resolve_path(argument, inputs.working_directory))
        has_match = False
        try:
            names = _expand_argument(argument, inputs)
        except BadParameter:
            if not allow_missing:  # a watched directory is absent while it is rotated
                raise
            continue
        for name in names:
            for file in expand_directory(name):
                inputs.add_file(file)
                has_match = True
        if not has_match and not allow_empty:
            hint = "" if include_videos else " To include videos in a directory, add --videos."
            source = "the list on standard input" if argument == "-" else argument
            raise BadParameter(f"There are no images in {source}.{hint}")
    for output_path in _find_marked_outputs(inputs):
        inputs.exclude_output(output_path)
    if not inputs.files and not allow_empty:
        raise BadParameter(
            "All matching images are --draw outputs of a job. To use them, pass their directory."
        )
    return inputs


def _find_marked_outputs(inputs: Inputs) -> list[str]:
    """Return the input videos and ancestor directories that have an output marker."""
    candidates = {file for file in inputs.files if is_video(file)}
    for directory_name in set(inputs.files.values()):
        directory = Path(_resolve_directory(inputs.working_directory, directory_name))
        candidates.update(map(str, [directory, *directory.parents]))
    return [path for path in candidates if os.path.lexists(path + OUTPUT_MARKER_SUFFIX)]


def _expand_argument(argument: str, inputs: Inputs) -> Iterable[str]:
    if argument == "-":
        return _read_stdin_paths()
    if os.path.isdir(argument):
        return [os.path.join(Path(argument), "")]
    if os.path.lexists(argument):
        return [str(Path(argument))]
    if _MALFORMED_URL_PATTERN.search(argument) and not glob.glob(argument, recursive=True):
        raise BadParameter(  # omit the argument: it may contain a password
            "An input does not exist. If it is a camera URL, start it with rtsp:// or http://."
        )
    if wildcard := re.search(r"[*?[]", argument):
        inputs.directories.add(os.path.dirname(argument[: wildcard.start()]))
        return _expand_glob(argument, inputs)
    raise BadParameter(f"No such file or directory: {argument}.")


def _expand_glob(pattern: str, inputs: Inputs) -> Iterator[str]:
    for name in sorted(glob.iglob(pattern, recursive=True)):
        if has_suffix(name, _MEDIA_SUFFIXES) or os.path.isdir(name):
            yield name
        else:
            inputs.record_skipped(name)


def _read_stdin_paths() -> Iterator[str]:
    # surrogateescape matches os.fsdecode, so that non-UTF-8 file names resolve.
    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
        for line in lines:
            for name in line.rstrip("\n").split("\0"):
                # Quotes from a spreadsheet or "Copy as path".
                stripped = name.strip().strip('"')
                if is_url(stripped):
                    raise BadParameter(
                        f"The list on stdin takes only paths, not the URL {redact_url(stripped)}."
                    )
                if stripped:
                    yield name if name == stripped or os.path.lexists(name) else stripped
