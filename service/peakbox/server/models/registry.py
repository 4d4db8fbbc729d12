"""The registry of served models, by name."""

import asyncio
import math
import threading
import time
from collections import Counter
from concurrent.futures import Future

from peakbox.errors import BadParameter, NotReady, UnknownModel
from peakbox.loaded_model import LoadedModel
from peakbox.results import ModelInfo
from peakbox.revisions import validate_revision
from peakbox.server.logs import log


class ModelRegistry:
    """Reference-counted models, updated by the loader thread and read by the event loop."""

    def __init__(self, default: str | None = None, max_loaded_models: int | None = None) -> None:
        self.default = self._configured_default = default
        self.is_draining = False
        self.load_errors: dict[str, str] = {}  # by model name
        self.update_requested = threading.Event()  # wakes a lazy loader
        self._max_loaded_models = max_loaded_models
        self._catalog: dict[str, ModelInfo] | None = None  # every served model, loaded or not
        self._loaded: dict[str, LoadedModel] = {}
        self._retired: list[LoadedModel] = []
        self._reference_counts: Counter[LoadedModel] = Counter()
        self._release_times: dict[LoadedModel, float] = {}
        self._waiters: dict[str, set[Future[LoadedModel]]] = {}  # by name, oldest first
        self._lock = threading.RLock()

    def __len__(self) -> int:
        """Return how many models can be loaded at once."""
        count = len(self._catalog or ())
        return min(count, self._max_loaded_models or count)

    def replace(self, loaded: dict[str, LoadedModel], catalog: dict[str, ModelInfo]) -> None:
        """Replace the served models. In-flight requests keep the model that they acquired."""
        with self._lock:
            self._retired += set(self._loaded.values()) - set(loaded.values())
            previous, self._catalog, self._loaded = self._catalog or {}, catalog, loaded
            if self._configured_default is None and self.default not in catalog:
                self.default = next(iter(catalog)) if len(catalog) == 1 else None
            for name in list(self._waiters):
                if name in loaded:
                    for waiter in self._pop_waiters(name):
                        self._reference_counts[loaded[name]] += 1
                        waiter.set_result(loaded[name])
                elif name not in catalog:
                    self.fail_waiters(name, UnknownModel(f"Model {name!r} has been removed."))
        if self._configured_default is None and self.default and len(catalog) > len(previous) == 1:
            log.warning(
                "%s remains the default model, but only until a restart. "
                "Set --default-model to make this permanent.",
                self.default,
            )

    def close_unused(self) -> list[LoadedModel]:
        """Close and return the retired models that have no references."""
        with self._lock:
            unused = [model for model in self._retired if not self._reference_counts[model]]
            for model in unused:
                self._retired.remove(model)
                del self._reference_counts[model]
                self._release_times.pop(model, None)
        for model in unused:
            model.close()
        return unused

    def list_model_info(self) -> list[ModelInfo]:
        with self._lock:
            return [self.get_model_info(name) for name in self._catalog or ()]

    def get_model_info(self, name: str | None) -> ModelInfo:
        with self._lock:
            name = self.resolve_name(name)
            return self._loaded[name].info if name in self._loaded else self.get_catalog()[name]

    def get_device_failure(self, timeout_seconds: float) -> str | None:
        """Return the cause if any model's device has failed or hung, otherwise None."""
        with self._lock:
            models = [*self._loaded.values(), *self._retired]
        for model in models:
            if failure := model.monitor.get_device_error(timeout_seconds):
                return f"{model.info.name} on {model.info.device}: {failure}"
        return None

    def validate_ready(self) -> None:
        if self.is_draining:
            raise NotReady("The server is shutting down. Retry later, or on another server.")
        self.get_catalog()

    def get_catalog(self) -> dict[str, ModelInfo]:
        if self._catalog is None:
            raise NotReady("The models are still loading. Retry when /readyz returns 200.")
        if not self._catalog:
            raise NotReady("The server has no model. Add an .onnx file to a served directory.")
        return self._catalog

    def resolve_name(self, name: str | None) -> str:
        """Return `name` or the default model's name, or raise an error if it is not served."""
        with self._lock:
            catalog = self.get_catalog()
            name = name or self.default
        if name in catalog:
            return name
        names = ", ".join(catalog)
        if name is None:
            raise BadParameter(f"Several models are served. Add ?model= with one of: {names}.")
        cause = ": its file failed to load (see the server log)" if name in self.load_errors else ""
        raise UnknownModel(f"There is no model {name[:80]!r}{cause}. The models are: {names}.")

    async def acquire(self, name: str, revision: str | None, timeout: float) -> LoadedModel:
        """Return a model that stays open until `release`. Wait up to `timeout` for it to load."""
        with self._lock:
            if model := self._loaded.get(name):
                self._reference_counts[model] += 1
            else:
                info = self.get_model_info(name)
                # Do not evict a model for a request that will fail.
                validate_revision(name, info.revision, revision)
                waiter = Future[LoadedModel]()
                self._waiters.setdefault(name, set()).add(waiter)
        model = model or await self._wait_for_load(name, waiter, timeout)
        if revision:
            try:
                validate_revision(name, model.info.revision, revision)
            except Exception:
                self.release(model)
                raise
        return model

    def release(self, model: LoadedModel) -> None:
        with self._lock:
            self._reference_counts[model] -= 1
            self._release_times[model] = time.monotonic()

    def list_requested_names(self) -> list[str]:
        """Return the names of the unloaded models that have been requested, oldest first."""
        with self._lock:
            return list(self._waiters)

    def get_last_used_time(self, name: str) -> float:
        """Return the `time.monotonic()` of a model's last use: now, if it has a request."""
        with self._lock:
            model = self._loaded.get(name)
            if model is None or self._reference_counts[model]:
                return time.monotonic()
            return self._release_times.get(model, -math.inf)

    def fail_waiters(self, name: str, error: Exception) -> None:
        with self._lock:
            for waiter in self._pop_waiters(name):
                waiter.set_exception(error)

    def _pop_waiters(self, name: str) -> list[Future[LoadedModel]]:
        waiters = self._waiters.pop(name, ())
        return [waiter for waiter in waiters if waiter.set_running_or_notify_cancel()]

    async def _wait_for_load(
        self, name: str, waiter: Future[LoadedModel], timeout: float
    ) -> LoadedModel:
        self.update_requested.set()
        try:
            return await asyncio.wait_for(asyncio.wrap_future(waiter), timeout)
        except (TimeoutError, asyncio.CancelledError) as error:
            with self._lock:
                self._waiters.get(name, set()).discard(waiter)  # the load continues
                if not waiter.cancel() and not waiter.exception():  # it has just finished
                    self.release(waiter.result())
            if isinstance(error, TimeoutError):
                raise NotReady(
                    f"Model {name!r} has not loaded within {timeout:g} s (--deadline). Retry "
                    "later, or raise --max-loaded-models."
                ) from None
            raise
