"""The output of a Ray job: a directory or prefix of Parquet files, which is also its checkpoint.

A part is written atomically, and its footer lists its sources with their signatures. Each source
belongs to one part forever, so repeating a task replaces rows and never duplicates them.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from peakbox.errors import BadParameter
from peakbox.files import write_atomically
from peakbox.jobs import object_storage
from peakbox.jobs.formats.base import JobResults
from peakbox.jobs.formats.tables import import_pyarrow, write_parquet
from peakbox.jobs.layout import OutputLayout
from peakbox.jobs.sources import Source, stat_source
from peakbox.records import ResultRecord, needs_retry

_FOOTER_KEY = b"peakbox"
_FOOTER_VERSION = 1


class SourceState(NamedTuple):
    signature: str | None  # None if the source has an error to retry
    image_count: int
    error_count: int


@dataclass
class PartFooter:
    settings: dict[str, Any]
    sources: dict[str, SourceState]  # by location
    version: int = _FOOTER_VERSION


@dataclass(frozen=True)
class PartDirectory:
    location: str  # a URL or an absolute path, with no trailing slash
    settings: dict[str, Any]  # everything that affects the results

    def list_parts(self) -> Iterator[Source]:
        """Yield each file, except the hidden ones that Parquet readers ignore too."""
        if object_storage.is_object_url(self.location):
            files = (
                Source(url, url.removeprefix(self.location)[1:], size, etag)
                for url, size, etag in object_storage.list_objects(self.location)
            )
        else:
            directory = Path(self.location)
            directory.mkdir(parents=True, exist_ok=True)
            files = (Source(str(path), path.name, 0, "") for path in directory.iterdir())
        return (file for file in files if file.name and not file.name.startswith((".", "_")))

    def read_footer(self, part: Source) -> PartFooter:
        """Return a part's footer, and raise if this job did not write it."""
        try:
            with part.open() as file:
                fields = json.loads(
                    import_pyarrow().parquet.read_schema(file).metadata[_FOOTER_KEY]
                )
            footer = PartFooter(**fields)
            if footer.version > _FOOTER_VERSION:
                raise ValueError(footer.version)
        except (ValueError, TypeError, KeyError):
            raise BadParameter(
                f"{part.location} was not written by this job. Choose another output."
            ) from None
        changes = [
            f"{name} was {footer.settings.get(name)} and is now {self.settings.get(name)}"
            for name in footer.settings | self.settings
            if footer.settings.get(name) != self.settings.get(name)
        ]
        if changes:
            raise BadParameter(
                f"{self.location} was written with different settings: {'; '.join(changes)}. Use "
                "the original settings to resume, or choose another output."
            )
        footer.sources = {key: SourceState(*state) for key, state in footer.sources.items()}
        return footer

    def write_part(
        self, name: str, is_update: bool, sources: Sequence[Source], records: Sequence[ResultRecord]
    ) -> dict[str, SourceState]:
        """Write `records` to a part, keeping its other rows if `is_update`. Return the states."""
        import pyarrow.compute

        parquet, location = import_pyarrow().parquet, f"{self.location}/{name}"
        states = _compute_states(sources, records)
        footer = PartFooter(self.settings, states)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            results = JobResults(
                iter_records=lambda: records,
                layout=OutputLayout("", ""),
                labels=(),
                has_notes=True,
                optional_fields=["page"],
            )
            write_parquet(results, path)
            table = parquet.ParquetFile(path).read()
            if is_update:
                part = stat_source(location, name)
                footer.sources = self.read_footer(part).sources | states
                with part.open() as file:
                    previous = parquet.ParquetFile(file).read()
                # An archive's own error row is named after it.
                names = [key.encode(errors="backslashreplace").decode() for key in states]
                replaced = pyarrow.array([*names, *table["file"].unique().to_pylist()])
                is_kept = pyarrow.compute.invert(pyarrow.compute.is_in(previous["file"], replaced))
                table = pyarrow.concat_tables([previous.filter(is_kept), table])
            table = table.replace_schema_metadata({_FOOTER_KEY: json.dumps(asdict(footer))})
            if object_storage.is_object_url(location):
                parquet.write_table(table, path)
                object_storage.upload_file(path, location)
            else:
                with write_atomically(Path(location)) as temporary_path:
                    parquet.write_table(table, temporary_path)
        return states


def _compute_states(
    sources: Sequence[Source], records: Sequence[ResultRecord]
) -> dict[str, SourceState]:
    states = {source.location: SourceState(source.signature, 0, 0) for source in sources}
    for record in records:
        location = record.get("archive") or record["file"]
        signature, image_count, error_count = states[location]
        states[location] = SourceState(
            None if needs_retry(record) else signature,
            image_count + 1,
            error_count + ("error" in record),
        )
    return states
