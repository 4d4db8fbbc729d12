"""Watch mode: polling for new and modified input files."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from peakbox.jobs.inputs import Inputs
from peakbox.jobs.resume.signatures import FileSignature, get_file_signature
from peakbox.polling import POLL_SECONDS, FilePoller

SETTLE_SECONDS = 2.0  # minimum time without modification


def watch_inputs(scan_inputs: Callable[[], Inputs], stop: threading.Event) -> Iterator[Inputs]:
    """Yield the newly completed files after each scan, which may be none."""
    poller = FilePoller[FileSignature](SETTLE_SECONDS)
    while not stop.is_set():
        start = time.monotonic()
        inputs = scan_inputs()
        changes = poller.poll(
            {file: signature for file in inputs.files if (signature := get_file_signature(file))}
        )
        for file in changes.removed:
            poller.acknowledge_removal(file)

        non_empty = {file for file, signature in changes.modified.items() if signature.size > 0}
        closed = non_empty - _find_open_for_writing(non_empty)
        # Check the signature again: a writer may have appended and closed since the scan.
        ready = {file for file in closed if get_file_signature(file) == changes.modified[file]}
        for file in ready:
            poller.acknowledge(file, changes.modified[file])
        inputs.files = {
            file: directory for file, directory in inputs.files.items() if file in ready
        }

        # Scan a large directory less often, to use at most a sixth of a core.
        interval = max(POLL_SECONDS, 5 * (time.monotonic() - start))
        yield inputs
        stop.wait(interval)


def _find_open_for_writing(files: Set[str]) -> set[str]:
    """Return the subset of `files` that a process visible in /proc has open for writing."""
    open_files: set[str] = set()
    if not files:
        return open_files
    by_target = {os.path.realpath(file): file for file in files}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # exited, or owned by another user
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    target = str(descriptor.readlink())
                    if target in by_target and _is_writable_descriptor(
                        process / "fdinfo" / descriptor.name
                    ):
                        open_files.add(by_target[target])
    return open_files


def _is_writable_descriptor(fdinfo_path: Path) -> bool:
    flags = fdinfo_path.read_text().partition("flags:")[2].split()[0]
    return bool(int(flags, 8) & (os.O_WRONLY | os.O_RDWR))
