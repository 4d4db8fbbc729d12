"""Migration of earlier jobs.

Version 1 (0.2.0) has no file signatures, and at most 100 detections. Version 2 (0.3.0) has only the
first page of a TIFF, and no index of the label files that it wrote.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from peakbox.jobs.inputs import resolve_path
from peakbox.jobs.pages import count_pages
from peakbox.jobs.resume.checksums import compute_checksum
from peakbox.jobs.resume.journal import Journal
from peakbox.jobs.resume.manifest import VERSION
from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.resume.settings import V1_MAX_DETECTIONS
from peakbox.jobs.resume.signatures import (
    STALE_SIGNATURE,
    FileSignature,
    SignatureLog,
    get_file_signature,
    write_signatures,
)
from peakbox.records import ResultRecord

_MTIME_RESOLUTION_SECONDS = 2  # of the coarsest file systems


def migrate_job(output: JobOutput, written_at: float) -> None:
    """Upgrade the state. `written_at` is when an earlier release last changed the journal."""
    manifest = output.manifest
    if manifest.version == 1:
        signatures = _create_initial_signatures(
            output.journal, written_at, manifest.directory, output.settings["max_detections"]
        )
        write_signatures(signatures, output.signatures.path, output.temporary_path)
        manifest.settings = output.settings
    if manifest.version < VERSION:
        _migrate_to_version_3(output)


def _migrate_to_version_3(output: JobOutput) -> None:
    manifest = output.manifest
    _invalidate_multipage_files(output.journal, output.signatures, manifest.directory)
    # Earlier edits cannot be detected, so the archive is what preserves those.
    if (checksums := output.journal.checksums) is not None:
        for record in output.journal.read():
            checksums.append(compute_checksum(record))
    if output.is_directory and manifest.written:
        manifest.unindexed_count = _count_written_records(
            output.journal, output.get_state_path("totals.json")
        )
    manifest.version = VERSION


def _create_initial_signatures(
    journal: Journal, written_at: float, directory: str, max_detections: int
) -> Iterator[tuple[str, FileSignature]]:
    """Yield signatures, stale for files newer than the journal, failed or truncated."""

    def needs_rerun(record: ResultRecord) -> bool:
        return "error" in record or len(record["detections"]) == V1_MAX_DETECTIONS < max_detections

    stale_names = set()
    for name, records in groupby(journal.read(), lambda record: record["file"]):
        file = resolve_path(name, directory)
        signature = get_file_signature(file)
        is_newer = (
            signature is not None
            and get_last_change_time(Path(file)) > written_at + _MTIME_RESOLUTION_SECONDS
        )
        if is_newer or any(map(needs_rerun, records)):
            stale_names.add(name)
        yield name, STALE_SIGNATURE if signature is None or name in stale_names else signature


def _invalidate_multipage_files(journal: Journal, signatures: SignatureLog, directory: str) -> None:
    with signatures.open_for_append() as append_signature:
        for record in journal.read():
            if count_pages(resolve_path(record["file"], directory)) > 1:
                append_signature(record["file"], "")  # no file has this path, so it is stale


def _count_written_records(journal: Journal, totals_path: Path) -> int:
    """Return how many records the last complete run had. Version 1 may have no totals."""
    if totals_path.exists():
        return int(json.loads(totals_path.read_text())["images"])
    return sum(1 for _ in journal.read())


def get_last_change_time(path: Path) -> float:
    """Return the later of mtime and ctime, since a copy may preserve the original's mtime."""
    status = path.stat()
    return max(status.st_mtime, status.st_ctime)
