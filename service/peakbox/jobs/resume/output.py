"""Ownership and locking of a job's output.

The state directory OUTPUT.peakbox contains a lock file, the manifest, the input signatures, the
totals, the archive, and the journal unless that is the output itself.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from peakbox.errors import BadParameter
from peakbox.files import compute_sha256, write_atomically
from peakbox.jobs.inputs import Inputs
from peakbox.jobs.resume.archive import Archive
from peakbox.jobs.resume.checksums import ChecksumLog
from peakbox.jobs.resume.index import JobIndex
from peakbox.jobs.resume.journal import Journal
from peakbox.jobs.resume.manifest import VERSION, JobManifest
from peakbox.jobs.resume.settings import validate_settings
from peakbox.jobs.resume.signatures import SignatureLog

_MAX_DIGESTS = 1000  # watch mode rewrites the output repeatedly
_STATE_FILES = ("stamps.jsonl", "checksums", "checkpoint.json", "running.json")
_INDEX_FILES = ("index.sqlite", "index.sqlite-wal")


def is_absent_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def validate_absent_or_empty(path: Path) -> None:
    if not is_absent_or_empty(path):
        raise BadParameter(
            f"{path} already exists and was not written by this job. Choose another path."
        )


def read_stored_format(path: Path) -> str | None:
    """Return the format of the existing job at `path`, or None if it has no results."""
    path = path.resolve()
    previous = JobManifest.load(_get_state_directory(path) / "job.json")
    return previous.settings["format"] if previous and _has_results(path, previous) else None


class JobOutput:
    """`settings` have the model's defaults applied, and `options` are as the user gave them."""

    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        is_directory: bool,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.path = path.resolve()
        self.settings, self._options, self.is_directory = settings, options, is_directory
        self._state_directory = _get_state_directory(self.path)
        self._manifest_path = self._state_directory / "job.json"
        self.temporary_path = self._state_directory / "scratch"
        self.archive = Archive(self._state_directory / "archive")
        self.journal = Journal(
            _get_journal_path(self.path, settings), settings["revision"], self.archive
        )
        self.index = JobIndex(self._state_directory / "index.sqlite")
        self.renamed_paths: list[Path] = []  # edited outputs that an endless job moved aside
        self.signatures = SignatureLog(self._state_directory / "stamps.jsonl")

    def get_state_path(self, name: str) -> Path:
        return self._state_directory / name

    @contextmanager
    def lock_output(self, inputs: Inputs, is_endless: bool = False) -> Iterator[None]:
        """Lock and open the output. The OS releases the lock if the process is killed.

        A camera or --watch job `is_endless`: it outlives a model revision, and the rotation or
        editing of its output.
        """
        if self.path.is_dir() and not self.is_directory:
            raise BadParameter(f"{self.path} already exists as a directory. -o must be a file.")
        if not self._state_directory.exists():
            validate_absent_or_empty(self.path)
        self._state_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._state_directory / "lock").acquire(blocking=False)
        except Timeout:
            raise BadParameter(f"Another job is writing {self.path} and holds its lock.") from None
        with lock:
            self._load_or_create_state(inputs, is_endless)
            try:
                yield
            finally:
                self.temporary_path.unlink(missing_ok=True)
                self.index.close()
                if self.journal.checksums is not None:
                    self.journal.checksums.close()
                if not _get_file_size(self.journal.path) and not self.manifest.has_history:
                    self.journal.path.unlink(missing_ok=True)  # a rejected job leaves no output

    def enable_checksums(self) -> None:
        """Record what the job writes to a JSON Lines output, so that edits can be detected."""
        if self.journal.path == self.path:
            self.journal.checksums = ChecksumLog(self._state_directory / "checksums")

    def build_input_mismatch_error(self) -> BadParameter:
        return BadParameter(
            f"{self.path} already exists, with results for different inputs. Choose another path."
        )

    def replace_file(self, write: Callable[[Path], None]) -> None:
        """Replace the output file atomically with the one that `write` produces.

        If an endless job's output was rotated, the records that it held leave the journal first.
        """
        manifest = self.manifest
        is_rotated = manifest.is_endless and not self.path.exists()
        if is_rotated and (end := self.journal.resolve_position(manifest.exported_position)):
            manifest.written = False  # or a crash before the next write would reset the job
            self.save_manifest()
            self.journal.archive_prefix(end, self.temporary_path)
        position = self.journal.get_end_position()
        with write_atomically(self.path, self.temporary_path):
            write(self.temporary_path)
            self.record_digest(self.temporary_path)
            if self.manifest.is_endless:
                self._rename_if_modified()
            else:
                self.validate_unmodified(self.path)
        self.manifest.exported_position = position
        self.mark_written()

    def record_digest(self, file: Path) -> None:
        """Store the digest of `file`. Call this before the rename, to be crash-safe."""
        manifest = self.manifest
        if (digest := compute_sha256(file)) not in manifest.digests:
            manifest.digests = [*manifest.digests[-_MAX_DIGESTS:], digest]
            self.save_manifest()

    def mark_written(self) -> None:
        self.manifest.written = True
        self.save_manifest()

    def save_totals(self, totals: dict[str, Any]) -> None:
        self._save_json("totals.json", totals)
        if self.manifest.is_endless and not self.manifest.has_history and totals["images"]:
            self.manifest.has_history = True
            self.save_manifest()

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Store `state`, which must reflect exactly the records that were appended so far."""
        self.journal.sync()
        self._save_json(
            "checkpoint.json", {"position": self.journal.get_end_position(), "state": state}
        )

    def load_checkpoint(self) -> tuple[dict[str, Any] | None, int]:
        """Return the stored state, and the offset in the journal of the records after it.

        The offset is 0 after a rotation or an edit, so the caller skips the frames in the state.
        """
        path = self._state_directory / "checkpoint.json"
        if not path.exists():
            return None, 0
        checkpoint = json.loads(path.read_text())
        return checkpoint["state"], self.journal.resolve_position(checkpoint["position"])

    def _save_json(self, name: str, value: object) -> None:
        with write_atomically(self._state_directory / name, self.temporary_path):
            self.temporary_path.write_text(json.dumps(value, indent=1) + "\n")

    def _load_or_create_state(self, inputs: Inputs, is_endless: bool) -> None:
        previous = JobManifest.load(self._manifest_path)
        if previous is not None and _has_results(self.path, previous):
            self.manifest = previous
            previous.is_endless |= is_endless
            validate_settings(previous, self.settings, self._options, self.path)
            previous.options = self._options
            if previous.is_endless:
                self.journal.revision = None
            elif self.path != self.journal.path and not self.is_directory:
                self.validate_unmodified(self.path)
            if previous.moving:
                self.finish_relocation()
            return
        if (
            previous is not None
            and _get_file_size(journal := _get_journal_path(self.path, previous.settings)) == 0
        ):
            journal.unlink(missing_ok=True)  # that job exited before its first result
        validate_absent_or_empty(self.path)
        for name in ("journal.jsonl", "totals.json"):
            self.archive.move_file(self._state_directory / name)
        for name in (*_STATE_FILES, *_INDEX_FILES):
            (self._state_directory / name).unlink(missing_ok=True)
        if is_endless:
            self.journal.revision = None
        first_directory = next(iter(inputs.files.values() or inputs.directories), "")
        self.manifest = JobManifest(
            self.settings,
            inputs.working_directory,
            relative=not Path(first_directory).is_absolute(),
            root=inputs.get_root(),
            version=VERSION,
            output=str(self.path),
            options=self._options,
            is_endless=is_endless,
        )
        self.save_manifest()
        self.journal.path.touch(exist_ok=False)

    def finish_relocation(self) -> None:
        """Rename the state files that a committed relocation wrote."""
        for name, destination in (
            ("journal.moved", self.journal.path),
            ("stamps.moved", self.signatures.path),
        ):
            if (self._state_directory / name).exists():
                (self._state_directory / name).replace(destination)
        self.manifest.moving = False
        self.save_manifest()

    def _is_modified(self, file: Path) -> bool:
        return file.exists() and compute_sha256(file) not in self.manifest.digests

    def _rename_if_modified(self) -> None:
        if self._is_modified(self.path):
            candidates = (self.path.with_stem(f"{self.path.stem}.edited-{n}") for n in count(1))
            destination = next(path for path in candidates if not os.path.lexists(path))
            self.manifest.exported_position = None  # the absent output is not a rotation
            self.manifest.written = False
            self.save_manifest()
            self.renamed_paths.append(self.path.rename(destination))

    def validate_unmodified(self, file: Path) -> None:
        if self._is_modified(file):
            raise BadParameter(
                f"{file} already exists, and was modified or not written by this job. "
                "Choose another path."
            )

    def save_manifest(self) -> None:
        self.manifest.save(self._manifest_path)


def _get_state_directory(output: Path) -> Path:
    return Path(f"{output}.peakbox")


def _get_journal_path(output: Path, settings: dict[str, Any]) -> Path:
    return (
        output if settings["format"] == "jsonl" else _get_state_directory(output) / "journal.jsonl"
    )


def _has_results(output: Path, manifest: JobManifest) -> bool:
    """Return whether the job can resume. Deleting a finished output resets it."""
    journal_path = _get_journal_path(output, manifest.settings)
    size = _get_file_size(journal_path)
    if manifest.written and is_absent_or_empty(output):
        # The results of a killed endless job still have to reach an output.
        if manifest.exported_position is None:  # a directory, or a version 2 job
            return manifest.camera is not None and size > 0
        return manifest.is_endless and size > manifest.exported_position[0]
    return size > 0 or (manifest.has_history and journal_path.exists())


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
