"""Snapshots of the served files, so that a restarted engine or worker loads the same revision."""

import shutil
import tempfile
from pathlib import Path

from peakbox.errors import ModelError
from peakbox.server.models.repository import RepositoryEntry, read_stable_file
from peakbox.server.models.shared_state import SharedState, Snapshot, StateStore


def acquire_snapshot(store: StateStore, entry: RepositoryEntry, worker_index: int) -> Path:
    """Return the path to load `entry` from. A server with one process needs no copy."""
    if store.directory is None:
        return entry.path
    with store.edit() as state:
        if entry not in state.snapshots:
            state.snapshots[entry] = Snapshot(_copy_model_file(entry.path, store.directory))
        state.snapshots[entry].worker_indexes.append(worker_index)
        return state.snapshots[entry].path


def release_snapshot(store: StateStore, entry: RepositoryEntry, worker_index: int) -> None:
    with store.edit() as state:
        if snapshot := state.snapshots.get(entry):
            snapshot.worker_indexes.remove(worker_index)
            delete_unused_snapshots(state)


def delete_unused_snapshots(state: SharedState) -> None:
    for entry in state.snapshots.keys() - state.served_entries.values():
        if not state.snapshots[entry].worker_indexes:
            shutil.rmtree(state.snapshots.pop(entry).path.parent, ignore_errors=True)


def _copy_model_file(source: Path, parent_directory: Path) -> Path:
    """Copy, not link: `cp` overwrites a file in place. The file name is the model's name."""
    target = Path(tempfile.mkdtemp(dir=parent_directory, prefix="model-"), source.name)
    try:
        return read_stable_file(source, lambda: shutil.copyfile(source, target), Path.unlink)
    except Exception as error:
        shutil.rmtree(target.parent)
        if isinstance(error, OSError):
            raise ModelError(
                f"Cannot copy {source} into {parent_directory} for --workers: {error.strerror}. "
                "Check the file's permissions, and the free space in TMPDIR."
            ) from error
        raise
