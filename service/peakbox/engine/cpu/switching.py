"""An engine that runs the baseline graph until the autotuned one is ready, and then switches."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from peakbox.boxes.postprocess import Candidates
from peakbox.engine.session import Engine
from peakbox.engine.status import EngineStatus
from peakbox.imaging.resize import PreprocessedImage
from peakbox.system.tuning import release_memory

log = logging.getLogger("peakbox")


class SwitchingSlot:
    """An execution slot for concurrent callers. An image finishes on the engine it started on."""

    max_batch = 1

    def __init__(self, model_name: str, baseline: Engine) -> None:
        self.final_status: Future[EngineStatus] = Future()
        self._model_name = model_name
        self._engine = baseline
        self._is_closed = False
        self._lock = threading.Lock()

    def run(self, items: Sequence[PreprocessedImage]) -> Sequence[Candidates]:
        return self._engine.execution_slots[0].run(items)

    def switch_engine(self, start_replacement: Callable[[], Engine]) -> None:
        """Replace the baseline engine, whose sessions are freed after its last image."""
        # `close` waits for this, so that the process does not exit while a runtime loads a graph.
        with self._lock:
            if self._is_closed:
                return
            try:
                self._engine = start_replacement()
                fields = {"model": self._model_name, "graph": self._engine.status.graph}
                log.info("autotuning finished", extra={"fields": fields})
            except Exception as error:  # after any error, the baseline engine still runs
                log.warning("%s stays on the baseline graph: %s", self._model_name, error)
        self.final_status.set_result(self._engine.status)
        release_memory()  # of the baseline engine

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._engine.close()
