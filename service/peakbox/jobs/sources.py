"""Streamed inputs: objects, archives and their members, listed lazily."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from peakbox.archives import Member, is_archive, iter_members, validate_image_size
from peakbox.errors import BadParameter
from peakbox.files import IMAGE_SUFFIXES, UnreadableFileError, has_suffix, read_image_file
from peakbox.jobs import object_storage
from peakbox.jobs.inputs import Inputs, find_inputs, is_video, resolve_path
from peakbox.jobs.object_storage import ObjectInfo, is_object_url
from peakbox.records import ResultRecord
from peakbox.video.urls import is_url

_OTHER_STORE_SCHEMES = ("gs://", "gcs://", "az://", "abfs://", "abfss://", "s3a://", "r2://")
_WILDCARD_PATTERN = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Source:
    """An image or an archive, in a file or an object."""

    location: str  # a URL or a canonical path
    name: str  # for records
    size: int
    signature: str  # the ETag, or the size and mtime; empty if unknown

    def read(self) -> bytes:
        if not is_object_url(self.location):
            return read_image_file(self.location)
        validate_image_size(self.size)
        return object_storage.read_object(self.location)

    def iter_members(self) -> Iterator[Member]:
        with self.open() as file:
            yield from iter_members(file, self.location, _is_image)

    def open(self) -> IO[bytes]:
        if is_object_url(self.location):
            if not self.signature:
                return object_storage.open_object(
                    object_storage.fetch_object_info(self.location)[0]
                )
            return object_storage.open_object(ObjectInfo(self.location, self.size, self.signature))
        try:
            return Path(self.location).open("rb")
        except OSError as error:
            raise UnreadableFileError(f"Cannot read {self.name}: {error.strerror}.") from error


def is_streamed(argument: str) -> bool:
    """Return whether a command-line argument names objects or archives."""
    if is_object_url(argument) or argument.startswith(_OTHER_STORE_SCHEMES):
        return True
    return is_archive(argument) and not Path(argument).is_dir()


def to_virtual_path(url: str) -> str:
    """Return the path that represents `url` in an output layout. It is never opened."""
    return os.path.normpath(os.sep + url)


class StreamedInputs:
    """The arguments of a job. Local ones are expanded at once, and objects at iteration."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._urls = [argument for argument in arguments if is_object_url(argument)]
        others = [argument for argument in arguments if not is_streamed(argument)]
        if any(is_url(argument) and not is_object_url(argument) for argument in arguments):
            raise BadParameter(  # omit the URL: it may contain a secret
                "A job on object storage, archives or Ray takes only local paths and s3:// URLs. "
                "For an S3-compatible store, set AWS_ENDPOINT_URL."
            )
        self.local = find_inputs(others, include_videos=False) if others else Inputs()
        if video := next(filter(is_video, [*self.local.files, *self._urls]), None):
            raise BadParameter(
                f"{video.partition('?')[0].rpartition('/')[2]} is a video. A job on object "
                "storage, archives or Ray takes only images."
            )
        for argument in arguments:
            if is_object_url(argument):
                object_storage.validate_url(argument)
                self.local.directories.add(to_virtual_path(_get_listed_prefix(argument)))
            elif is_streamed(argument):
                for name in _expand_archive_pattern(argument):
                    self.local.add_file(name)

    def iter_sources(self, get_name: Callable[[str], str]) -> Iterator[Source]:
        """Yield each source. `get_name` maps a local file's canonical path to its record name."""
        for file in self.local.files:
            yield stat_source(file, get_name(file))
        for url in self._urls:
            has_match = False
            for source in self._expand_url(url):
                has_match = True
                yield source
            if not has_match:
                raise BadParameter(
                    f"There are no images in {url}. For archives, end it with a suffix: *.tar."
                )

    def _expand_url(self, url: str) -> Iterator[Source]:
        if _is_single_object(url):
            yield stat_source(url, url)
            return
        pattern, literal_prefix = _compile_glob(url.rstrip("/")), url.rstrip("/") + "/"
        for info in object_storage.list_objects(_get_listed_prefix(url)):
            basename = info.url.rpartition("/")[2]
            # A key may contain brackets, so the URL also matches literally.
            is_match = pattern.fullmatch(info.url) or f"{info.url}/".startswith(literal_prefix)
            if not is_match or basename.startswith("._"):
                continue
            if (is_archive if is_archive(url) else _is_image)(basename):
                yield Source(info.url, info.url, info.size, info.etag)
            elif info.size:  # not a directory marker
                self.local.skipped_suffixes[Path(basename).suffix.lower() or "no suffix"] += 1


def stat_source(location: str, name: str) -> Source:
    """Return the source at `location`. If it is inaccessible, reading it reports the cause."""
    try:
        if is_object_url(location):
            info, _ = object_storage.fetch_object_info(location)
            return Source(location, name, info.size, info.etag)
        status = Path(location).stat()
    except (OSError, UnreadableFileError):
        return Source(location, name, 0, "")
    return Source(location, name, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def get_location(record: ResultRecord, working_directory: str) -> str:
    """Return the canonical name of a record's image. A member's starts with its archive's."""
    name: str = record.get("archive") or record["file"]
    location = name if is_object_url(name) else resolve_path(name, working_directory)
    member_suffix: str = record["file"][len(name) :]
    return location + member_suffix


def _is_image(basename: str) -> bool:
    return has_suffix(basename, IMAGE_SUFFIXES)


def _is_single_object(url: str) -> bool:
    return not _WILDCARD_PATTERN.search(url) and (_is_image(url) or is_archive(url))


def _get_listed_prefix(url: str) -> str:
    """Return the deepest directory that contains every match of `url`."""
    literal, *wildcards = _WILDCARD_PATTERN.split(url, maxsplit=1)
    return literal.rpartition("/")[0] if wildcards or _is_single_object(url) else url


def _compile_glob(pattern: str) -> re.Pattern[str]:
    """Match what `pattern` matches and anything under it. Only `**` spans directories."""
    regex = ""
    for segment in pattern.split("/"):
        tokens = re.findall(r"\[!?.[^]]*]|.", segment, re.DOTALL)
        regex += "(?:[^/]*/)*" if segment == "**" else "".join(map(_translate_token, tokens)) + "/"
    return re.compile(regex.removesuffix("/") + ("(?:/.*)?" if regex.endswith("/") else ".*"))


def _translate_token(token: str) -> str:
    if token.startswith("[") and len(token) > 1:
        return "(?!/)" + fnmatch.translate(token)[:-2]  # without the end anchor
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token)


def _expand_archive_pattern(pattern: str) -> list[str]:
    if os.path.lexists(pattern):
        return [str(Path(pattern))]
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not names:
        raise BadParameter(f"No such file or directory: {pattern}.")
    return [name for name in names if not Path(name).name.startswith("._")]
