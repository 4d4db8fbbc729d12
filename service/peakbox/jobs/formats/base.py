"""Single-file and directory output formats, and the job results that they write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from peakbox.jobs.layout import OutputLayout
from peakbox.records import ResultRecord


@dataclass(frozen=True, kw_only=True)
class JobResults:
    """A job's results. Each `iter_records` call streams the journal from disk."""

    iter_records: Callable[[], Iterable[ResultRecord]]
    layout: OutputLayout
    labels: Sequence[str]
    is_tracked: bool = False
    is_live: bool = False
    has_notes: bool = False
    optional_fields: Sequence[str] = ()  # those of `page`, `version` and `reused` in some record

    def iter_successful_records(self) -> Iterator[ResultRecord]:
        return (record for record in self.iter_records() if "error" not in record)


@dataclass(frozen=True)
class FileFormat:
    """A format with one file for the whole job."""

    suffixes: tuple[str, ...]
    write: Callable[[JobResults, Path], None] | None  # None where the journal is the output
    check_dependencies: Callable[[], object] = lambda: None  # raises if a library is missing
    is_annotation_format: bool = False


@dataclass(frozen=True)
class DirectoryFormat:
    """A format with a label file per image. `LabelDirectory` writes it."""

    suffix: str
    encode_labels: Callable[[ResultRecord], bytes]
    build_metadata_files: Callable[[Sequence[str]], dict[str, str]] = lambda _: {}
    label_directory: str = ""
    image_directory: str | None = None  # for copies of the images, if any
    is_annotation_format = True
