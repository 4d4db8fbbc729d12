"""Debounced change detection for polled files.

Directories are polled because network file systems and some container mounts send no events.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

POLL_SECONDS = 0.5


class FileChanges[Signature](NamedTuple):
    modified: dict[str, Signature]  # including new files
    removed: dict[str, Signature]


class FilePoller[Signature]:
    """Compares successive scans, each a mapping of file names to signatures.

    A change is reported once two consecutive scans agree and `settle_seconds` have passed, so a
    file that is being copied is skipped. It is reported by each poll until it is acknowledged.
    """

    def __init__(self, settle_seconds: float = 0) -> None:
        self._settle_seconds = settle_seconds
        self._last_scan: dict[str, tuple[Signature, float]] = {}  # with the time first seen
        self._acknowledged: dict[str, Signature] = {}

    def poll(self, scan: Mapping[str, Signature]) -> FileChanges[Signature]:
        now = time.monotonic()
        previous_scan, self._last_scan = self._last_scan, {}
        modified = {}
        for name, signature in scan.items():
            previous = previous_scan.get(name)
            if previous is None or previous[0] != signature:
                self._last_scan[name] = (signature, now)
                continue
            self._last_scan[name] = previous
            is_settled = now - previous[1] >= self._settle_seconds
            if is_settled and self._acknowledged.get(name) != signature:
                modified[name] = signature
        removed = {
            name: signature
            for name, signature in self._acknowledged.items()
            if name not in scan and name not in previous_scan
        }
        return FileChanges(modified, removed)

    def acknowledge(self, name: str, signature: Signature) -> None:
        self._acknowledged[name] = signature

    def acknowledge_removal(self, name: str) -> None:
        del self._acknowledged[name]
