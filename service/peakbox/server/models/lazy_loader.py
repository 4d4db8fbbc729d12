"""`--max-loaded-models`: load a model at its first request, and unload the least recently used."""

import threading
import time
from typing import Any

from peakbox.errors import ModelError
from peakbox.loaded_model import LoadedModel
from peakbox.polling import POLL_SECONDS
from peakbox.results import ModelInfo
from peakbox.server.logs import log
from peakbox.server.models.loader import ModelLoader
from peakbox.server.models.repository import RepositoryEntry
from peakbox.server.models.shared_state import SharedState
from peakbox.server.models.snapshots import delete_unused_snapshots
from peakbox.store.model_file import read_model_file

_LEASE_POLL_SECONDS = 0.05  # for other workers' evictions, and for a model's last request to end


class LazyModelLoader(ModelLoader):
    """Reads every model's card, and loads a model only while it holds an active lease."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._config.max_loaded_models
        self._limit = self._config.max_loaded_models
        self._entries: dict[str, RepositoryEntry] = {}  # of the catalog's models
        self._lease_ids: dict[str, int] = {}  # of the models that are loaded or waiting to be
        self._open_lease_ids: dict[LoadedModel, int] = {}  # including retired models

    def run(self, stopped: threading.Event) -> None:
        next_poll_time = 0.0
        while not stopped.is_set():
            self._models.update_requested.wait(_LEASE_POLL_SECONDS)
            self._models.update_requested.clear()
            self._update_loaded_models()
            if time.monotonic() >= next_poll_time:
                self._poll_repository()
                next_poll_time = time.monotonic() + POLL_SECONDS

    def _add(self, name: str, entry: RepositoryEntry) -> None:
        # After a restart, only the snapshot may still have the entry's contents.
        snapshot = self._store.read().snapshots.get(entry)
        file = read_model_file(snapshot.path if snapshot else entry.path)
        if name in self._loaded:
            self._load(name, entry)
        self._entries[name] = entry
        self._catalog[name] = ModelInfo(
            name=name,
            revision=file.revision,
            device="none",
            graph="not loaded",
            backend=None,
            precision=None,
            card=file.card,
        )

    def _load(self, name: str, entry: RepositoryEntry) -> None:
        super()._load(name, entry)
        self._open_lease_ids[self._loaded[name]] = self._lease_ids[name]

    def _remove(self, name: str) -> None:
        super()._remove(name)
        self._entries.pop(name, None)
        self._lease_ids.pop(name, None)

    def _update_loaded_models(self) -> None:
        self._close_unused_models()
        with self._store.edit() as state:
            self._update_leases(state)
        for name, lease_id in list(self._lease_ids.items()):
            if name not in self._loaded:
                if lease_id in state.lease_table.list_active_ids(self._limit):
                    self._load_requested(name)
            elif state.lease_table.leases[lease_id].is_evicted:
                del self._loaded[name], self._lease_ids[name]
                self._publish()
                log.info("model unloaded", extra={"fields": {"model": name}})
                self._models.update_requested.set()

    def _update_leases(self, state: SharedState) -> None:
        table = state.lease_table
        self._open_lease_ids = {model: self._open_lease_ids[model] for model in self._open_entries}
        held_ids = {*self._lease_ids.values(), *self._open_lease_ids.values()}
        table.release_except(self._worker_index, held_ids)
        for name, lease_id in self._lease_ids.items():
            lease = table.leases[lease_id]
            lease.last_used = max(lease.last_used, self._models.get_last_used_time(name))
        for name in self._models.list_requested_names():
            if name not in self._lease_ids:
                now = time.monotonic()
                self._lease_ids[name] = table.acquire(name, self._worker_index, self._limit, now)
        leased_names = {lease.model_name for lease in table.leases.values()}
        for name in state.served_entries.keys() - leased_names:
            del state.served_entries[name]
        delete_unused_snapshots(state)

    def _load_requested(self, name: str) -> None:
        try:
            self._load(name, self._entries[name])
        except Exception as error:  # the next request retries, as memory may have been short
            del self._lease_ids[name]
            self._set_load_error(name, str(error))
            message = f"Model {name!r} failed to load. See the server log for the cause."
            self._models.fail_waiters(name, ModelError(message))
        else:
            self._report_loaded(name)
            self._publish()
