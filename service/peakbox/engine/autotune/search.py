"""The search: each candidate is timed against the best so far, and verified if it is faster."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

_TIMING_SECONDS = 0.3  # for each side, unless _MIN_ITERATIONS take longer
# ONNX Runtime allocates memory in a session's first two runs, so only later ones show its speed.
_MIN_ITERATIONS, _MAX_ITERATIONS = 4, 30
_MAX_ERROR_LENGTH = 300
BUSY_ERROR = 1.1  # the factor by which other processes can distort a measured speedup

log = logging.getLogger("peakbox")


@dataclass(frozen=True)
class Candidate[Config, Result]:
    config: Config
    run: Callable[[], Result]  # one inference on the sample inputs
    min_speedup: float = 1  # over the baseline, below which the configuration is not worth using
    speedup: float = 1  # over the baseline, as measured
    expected_speedup: float = 1  # over the baseline, from the graph and the device alone


class Search[Config, Result](ABC):
    """Only the best candidate and the current one are in memory at a time."""

    def __init__(self, baseline: Candidate[Config, Result], clock: Callable[[], float]) -> None:
        self.best = baseline
        self.discarded: dict[Config, str] = {}  # the reason for each failure or mismatch
        self.is_provisional = False  # whether repeating the search may give another result
        self._clock = clock

    @abstractmethod
    def open_candidate(self, config: Config) -> Candidate[Config, Result] | None:
        """Return None if `config` does not apply to the model."""

    @abstractmethod
    def matches_baseline(self, candidate: Candidate[Config, Result]) -> bool: ...

    def is_device_busy(self) -> bool:
        """Check whether other processes have competed for the device during the search."""
        return False

    def evaluate_config(self, config: Config, timed: bool = True) -> None:
        """Make `config` the best if it matches the baseline and, when `timed`, is faster."""
        try:
            verdict = self._evaluate_candidate(config, timed)
        except Exception as error:  # the runtimes' errors have no common base class
            self.is_provisional = True  # the cause may be temporary, such as a full disk
            self.discarded[config] = " ".join(str(error).split())[-_MAX_ERROR_LENGTH:]
            verdict = f"discarded: {self.discarded[config]}"
        log.info("Autotuning candidate %s: %s", config, verdict)

    def _evaluate_candidate(self, config: Config, timed: bool) -> str:
        candidate, best = self.open_candidate(config), self.best
        if candidate is None:
            return "not applicable"
        timing = ""
        if timed:
            speedup = best.speedup * measure_speedup(best.run, candidate.run, self._clock)
            candidate = replace(candidate, speedup=speedup)
            timing = f"{speedup:.2f} times as fast as the baseline, "
            if not self._is_faster(candidate, best):
                return f"{timing}not selected"
        if not self.matches_baseline(candidate):
            self.discarded[config] = "its outputs differ from the baseline's"
            return f"{timing}discarded: {self.discarded[config]}"
        self.best = candidate
        return f"{timing}matches the baseline"

    def _is_faster(
        self, candidate: Candidate[Config, Result], best: Candidate[Config, Result]
    ) -> bool:
        """Compare by the measurement if it is clear, and otherwise by the expected speedups."""
        required = candidate.min_speedup / best.min_speedup
        margin = candidate.speedup / best.speedup / required
        if not self.is_device_busy() or not 1 / BUSY_ERROR < margin < BUSY_ERROR:
            return margin > 1
        self.is_provisional = True
        return candidate.expected_speedup / best.expected_speedup > required


def measure_speedup(
    baseline: Callable[[], object], candidate: Callable[[], object], clock: Callable[[], float]
) -> float:
    """Return the minimum time of `baseline` divided by that of `candidate`.

    The runs alternate, so other load has little effect.
    """
    durations: tuple[list[float], list[float]] = ([], [])
    for iteration in range(1, _MAX_ITERATIONS + 1):
        for run, run_durations in zip((baseline, candidate), durations, strict=True):
            start = clock()
            run()
            run_durations.append(clock() - start)
        # The first run may include initialization, so it does not count toward the time limit.
        if iteration >= _MIN_ITERATIONS and sum(durations[0][1:]) > _TIMING_SECONDS:
            break
    return max(min(durations[0]), 1e-9) / max(min(durations[1]), 1e-9)
