"""Versions of watched files: each new content under a name gets results of its own."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from peakbox.jobs.inputs import Inputs, resolve_path
from peakbox.jobs.resume.index import FileVersion
from peakbox.jobs.resume.output import JobOutput
from peakbox.jobs.resume.signatures import STALE_SIGNATURE, get_file_signature
from peakbox.records import ResultRecord, get_version_number
from peakbox.video.tasks import Task

_CHUNK_BYTES = 1 << 20


class VersionTracker:
    """Numbers the versions of each canonical path. The latest one is the file's content."""

    def __init__(self, output: JobOutput) -> None:
        self._output, self._index = output, output.index
        self._failed_files: set[str] = set()  # in the current batch
        manifest = output.manifest
        if manifest.versions_root is None:
            self._index.set_versions(
                (self._get_key(resolve_path(name, manifest.directory)), FileVersion(1, *signature))
                for name, signature in output.signatures.read()
            )
            manifest.versions_root = manifest.root
            output.save_manifest()

    def get_latest_number(self, file: str) -> int:
        version = self._get_version(file)
        return version.number if version else 1

    def is_done(self, file: str) -> bool:
        """Return whether the file needs no work, even if its results were rotated."""
        version = self._get_version(file)
        return version is not None and version.is_done

    def is_modified(self, file: str) -> bool:
        """Return whether the file was modified since its latest version was read."""
        version = self._get_version(file)
        return version is not None and _has_other_signature(file, version)

    def is_unfinished(self, file: str) -> bool:
        """Return whether the journal may have errors or only some results of the latest version."""
        version = self._get_version(file)
        return version is not None and not version.is_done

    def update_versions(
        self, inputs: Inputs, on_superseded: Callable[[dict[str, int]], None]
    ) -> set[str]:
        """Start a new version of each input with new content, after calling `on_superseded`.

        Return the modified inputs whose results are replaced instead: those that had none but
        errors, or whose content only grew, as it does while a slow writer pauses.
        """
        replaced, superseded = set(), {}
        for file in inputs.files:
            version = self._get_version(file)
            if version is None or (signature := get_file_signature(file)) is None:
                continue
            if signature == (version.size, version.mtime_ns):
                if version.digest is None:  # it was read before the job was first watched
                    self._set_version(file, version._replace(digest=_hash_file(file, version.size)))
            elif version.digest is None or version.digest != _hash_file(file, version.size):
                superseded[file] = version
            elif signature.size == version.size and version.is_done:  # touched or copied
                self._set_version(file, version._replace(mtime_ns=signature.mtime_ns))
            else:
                self._set_version(file, version._replace(is_done=False))
                replaced.add(file)

        unfinished = {file for file, version in superseded.items() if not version.is_done}
        without_results = self._find_files_without_results(unfinished)
        numbers = {
            file: version.number
            for file, version in superseded.items()
            if file not in without_results
        }
        if numbers:
            on_superseded(numbers)
        for file, number in numbers.items():
            self._set_version(file, FileVersion(number + 1, *STALE_SIGNATURE))
        return replaced | without_results

    def start_file(self, file: str) -> None:
        """Record the content that is about to be read as the latest version."""
        size, mtime_ns = get_file_signature(file) or STALE_SIGNATURE
        number = self.get_latest_number(file)
        self._set_version(file, FileVersion(number, size, mtime_ns, _hash_file(file, size)))

    def add_record(self, record: ResultRecord, file: str) -> None:
        """Register a record of the latest version of `file`."""
        if "error" in record:
            self._failed_files.add(file)

    def tag_task(self, task: Task) -> Task:
        """Register a completed task, and add `version` to its record from the second one on."""
        file = resolve_path(task.record["file"], self._output.manifest.directory)
        self.add_record(task.record, file)
        if (number := self.get_latest_number(file)) > 1:
            task.record["version"] = number
        return task

    def finish_files(self, files: Iterable[str]) -> None:
        """Mark as done the `files` of a completed batch that have no error."""
        self._output.journal.sync()
        versions = ((file, self._get_version(file)) for file in files)
        self._index.set_versions(
            [
                (self._get_key(file), version._replace(is_done=True))
                for file, version in versions
                if version is not None and file not in self._failed_files
            ]
        )
        self._failed_files.clear()

    def _find_files_without_results(self, files: set[str]) -> set[str]:
        remaining = set(files)
        for record in self._output.journal.read() if files else ():
            file = resolve_path(record["file"], self._output.manifest.directory)
            is_result = file in remaining and "error" not in record
            if is_result and get_version_number(record) == self.get_latest_number(file):
                remaining.remove(file)
        return remaining

    def _get_key(self, file: str) -> str:
        manifest = self._output.manifest
        return os.path.relpath(file, manifest.versions_root or manifest.root)  # so it can be moved

    def _get_version(self, file: str) -> FileVersion | None:
        return self._index.get_version(self._get_key(file))

    def _set_version(self, file: str, version: FileVersion) -> None:
        self._index.set_versions([(self._get_key(file), version)])


def _has_other_signature(file: str, version: FileVersion) -> bool:
    return get_file_signature(file) not in (None, (version.size, version.mtime_ns))


def _hash_file(file: str, size: int) -> str | None:
    """Return the SHA-256 of the first `size` bytes, or None if they cannot be read."""
    if size <= 0:
        return None
    digest = hashlib.sha256()
    try:
        with Path(file).open("rb") as stream:
            while size and (chunk := stream.read(min(size, _CHUNK_BYTES))):
                digest.update(chunk)
                size -= len(chunk)
    except OSError:
        return None
    return None if size else digest.hexdigest()
