"""Model loading, and hot reload when files in the served directories change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from peakbox.errors import ModelError
from peakbox.loaded_model import LoadedModel, SharedResources
from peakbox.polling import POLL_SECONDS, FilePoller
from peakbox.results import ModelInfo
from peakbox.server.config import ServerConfig
from peakbox.server.logs import log
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.models.repository import ModelRepository, RepositoryEntry, read_stable_file
from peakbox.server.models.shared_state import StateStore
from peakbox.server.models.snapshots import (
    acquire_snapshot,
    delete_unused_snapshots,
    release_snapshot,
)
from peakbox.system.tuning import release_memory

_REPOSITORY_ERROR_KEY = ""  # the `model` label of an error that concerns no single model


class ModelLoader:
    """Keeps every model loaded. Only one thread at a time uses it."""

    def __init__(
        self,
        repository: ModelRepository,
        models: ModelRegistry,
        config: ServerConfig,
        resources: SharedResources,
        store: StateStore,
        worker_index: int,
    ) -> None:
        self._repository = repository
        self._models = models
        self._config = config
        self._resources = resources
        self._store = store
        self._worker_index = worker_index
        self._catalog: dict[str, ModelInfo] = {}  # every served model, loaded or not
        self._loaded: dict[str, LoadedModel] = {}
        self._open_entries: dict[LoadedModel, RepositoryEntry] = {}  # including retired models
        self._poller = FilePoller[RepositoryEntry]()

    def start(self, before_serving: Callable[[], object]) -> None:
        """Add every model. None is served until all are ready or have failed."""
        errors = self._add_entries(self._repository.scan())
        if errors and not self._catalog:
            with suppress(ModelError):  # the fallback model may not have been pulled
                self._add_entries(self._repository.scan_fallback())
            if not self._catalog:
                raise errors[0]
        before_serving()
        self._publish()

    def restore(self) -> None:
        """Serve what the other workers serve, whatever the files now contain."""
        for name in self._store.read().served_entries:
            # Read again, since another worker may have replaced the model meanwhile.
            if entry := self._store.read().served_entries.get(name):
                self._poller.acknowledge(name, entry)
                self._add(name, entry)
        with suppress(ModelError):  # the next poll reports it
            entries = self._repository.scan()
            self._add_entries(
                {name: entries[name] for name in entries if name not in self._catalog}
            )
        self._models.default = self._config.default_model or self._store.read().default_model
        self._publish()

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(POLL_SECONDS):
            self._poll_repository()

    def _add_entries(self, entries: dict[str, RepositoryEntry]) -> list[Exception]:
        """Add models, and return the errors of files in directories. Raise those of other files."""
        errors = []
        for name, entry in entries.items():
            self._poller.acknowledge(name, entry)
            try:
                self._add(name, entry)
            except Exception as error:
                if not entry.signature:
                    raise
                self._set_load_error(name, str(error))
                errors.append(error)
        return errors

    def _poll_repository(self) -> None:
        self._close_unused_models()
        try:
            changes = self._poller.poll(self._repository.scan())
        except ModelError as error:
            self._set_load_error(_REPOSITORY_ERROR_KEY, str(error))
            return
        self._set_load_error(_REPOSITORY_ERROR_KEY, None)
        for name, entry in changes.modified.items():
            self._reload(name, entry)
        for name, entry in changes.removed.items():
            # Keep the fallback model until its replacement has loaded.
            if entry.signature or len(self._catalog) > 1:
                self._remove(name)
        self._publish()

    def _add(self, name: str, entry: RepositoryEntry) -> None:
        self._load(name, entry)
        self._catalog[name] = self._loaded[name].info

    def _load(self, name: str, entry: RepositoryEntry) -> None:
        with self._open_snapshot(entry) as path:
            model = read_stable_file(
                path,
                lambda: LoadedModel(path, self._config.engine, self._resources),
                LoadedModel.close,
            )
        self._loaded[name] = model
        self._open_entries[model] = entry
        self._set_served_entry(name, entry)

    @contextmanager
    def _open_snapshot(self, entry: RepositoryEntry) -> Iterator[Path]:
        """Acquire a snapshot, and release it if the block fails. Errors name the original file."""
        path = acquire_snapshot(self._store, entry, self._worker_index)
        try:
            yield path
        except Exception as error:
            release_snapshot(self._store, entry, self._worker_index)
            if isinstance(error, ModelError):
                raise ModelError(str(error).replace(str(path), str(entry.path))) from error
            raise

    def _reload(self, name: str, entry: RepositoryEntry) -> None:
        self._poller.acknowledge(name, entry)  # a failed load is not retried until the file changes
        try:
            self._add(name, entry)
        except Exception as error:  # a bad file must not affect the other models
            self._set_load_error(name, str(error))
        else:
            self._report_loaded(name)

    def _remove(self, name: str) -> None:
        self._poller.acknowledge_removal(name)
        self._set_load_error(name, None)
        self._loaded.pop(name, None)
        if self._catalog.pop(name, None):
            self._set_served_entry(name, None)
            log.info("model removed", extra={"fields": {"model": name}})

    def _set_served_entry(self, name: str, entry: RepositoryEntry | None) -> None:
        with self._store.edit() as state:
            if entry:
                state.served_entries[name] = entry
            else:
                state.served_entries.pop(name, None)
            delete_unused_snapshots(state)

    def _publish(self) -> None:
        previous_default = self._models.default
        self._models.replace(dict(self._loaded), dict(self._catalog))
        if self._models.default != previous_default:
            with self._store.edit() as state:
                state.default_model = self._models.default

    def _close_unused_models(self) -> None:
        if entries := [self._open_entries.pop(model) for model in self._models.close_unused()]:
            for entry in entries:
                release_snapshot(self._store, entry, self._worker_index)
            release_memory()

    def _report_loaded(self, name: str) -> None:
        self._set_load_error(name, None)
        if model := self._loaded.get(name):
            fields = {"model": name, "revision": model.info.revision}
            log.info("model loaded", extra={"fields": fields})

    def _set_load_error(self, name: str, error_message: str | None) -> None:
        other_errors = {key: text for key, text in self._models.load_errors.items() if key != name}
        if error_message and error_message != self._models.load_errors.get(name):
            log.error("model not loaded", extra={"fields": {"model": name, "cause": error_message}})
        self._models.load_errors = other_errors | ({name: error_message} if error_message else {})
