"""State that the workers share, and that outlives each of them."""

import fcntl
import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from peakbox.server.models.leases import LeaseTable
from peakbox.server.models.repository import RepositoryEntry


@dataclass
class Snapshot:
    """A private copy of a model file, which does not change when the original does."""

    path: Path
    worker_indexes: list[int] = field(default_factory=list)  # one for each open model


@dataclass
class SharedState:
    served_entries: dict[str, RepositoryEntry] = field(default_factory=dict)  # by model name
    default_model: str | None = None
    snapshots: dict[RepositoryEntry, Snapshot] = field(default_factory=dict)
    lease_table: LeaseTable = field(default_factory=LeaseTable)
    restart_counts: Counter[str] = field(default_factory=Counter)  # by `worker` or `engine`

    def release_worker(self, worker_index: int) -> None:
        """Release what a worker held when it exited."""
        self.lease_table.release_except(worker_index, set())
        for snapshot in self.snapshots.values():
            snapshot.worker_indexes = [i for i in snapshot.worker_indexes if i != worker_index]


class StateStore:
    """Keeps the state in a file in `directory`, or in memory for a server with one process."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._local_state = SharedState()

    def read(self) -> SharedState:
        """Return the state without waiting for a writer."""
        if self.directory is None:
            return self._local_state
        try:
            state: SharedState = pickle.loads((self.directory / "state").read_bytes())
        except FileNotFoundError:
            return SharedState()
        return state

    @contextmanager
    def edit(self) -> Iterator[SharedState]:
        """Lock and yield the state, and save it if the block succeeds."""
        if self.directory is None:
            yield self._local_state
            return
        with (self.directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the system releases it if the process is killed
            state = self.read()
            original = pickle.dumps(state)
            yield state
            if (modified := pickle.dumps(state)) != original:
                # No fsync: the state does not outlive the server.
                (temporary_path := self.directory / "state.new").write_bytes(modified)
                temporary_path.replace(self.directory / "state")
