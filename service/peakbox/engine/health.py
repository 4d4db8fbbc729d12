"""Device health: distinguishes a broken or hung device from the failure of one image."""

import threading
import time
from typing import TYPE_CHECKING

from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec
from peakbox.engine.batcher import Callback, Outcome
from peakbox.imaging.resize import PreprocessedImage, create_dummy_input

if TYPE_CHECKING:
    from peakbox.engine.runner import ModelRunner


class RunMonitor:
    """Runs images, and records start times and device errors for the watchdog."""

    def __init__(self, runner: "ModelRunner", spec: InputSpec) -> None:
        self._runner = runner
        self._spec = spec
        self._start_times: dict[int, float] = {}
        self._device_error: str | None = None

    def run(self, image: PreprocessedImage) -> tuple[Candidates, int]:
        self._start_times[id(image)] = time.monotonic()
        try:
            return self._runner.run(image)
        except Exception:
            self._probe_device()
            raise
        finally:
            del self._start_times[id(image)]

    def submit(self, image: PreprocessedImage, on_done: Callback[Candidates]) -> None:
        def finish_run(outcome: Outcome[Candidates]) -> None:
            del self._start_times[id(image)]
            on_done(outcome)

        def probe_and_finish(error: Exception) -> None:
            self._probe_device()
            finish_run(error)

        def check_outcome(outcome: Outcome[Candidates]) -> None:
            if isinstance(outcome, Exception):  # the probe blocks, and a callback must not
                threading.Thread(target=probe_and_finish, args=(outcome,), daemon=True).start()
            else:
                finish_run(outcome)

        self._start_times[id(image)] = time.monotonic()
        self._runner.submit(image, check_outcome)

    def get_device_error(self, timeout_seconds: float) -> str | None:
        """Return the reason that the device is unhealthy, or None."""
        now = time.monotonic()
        if any(now - start > timeout_seconds for start in list(self._start_times.values())):
            return f"a run has taken over {timeout_seconds:g} seconds"
        return self._device_error

    def _probe_device(self) -> None:
        # A dummy input succeeded at load, so a failure now is the device's.
        try:
            self._runner.run(create_dummy_input(self._spec))
        except Exception as error:
            self._device_error = f"even a blank image fails: {error}"
