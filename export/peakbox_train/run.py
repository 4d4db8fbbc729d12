"""The steps of a training run. Importing this imports torch."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

from accelerate import Accelerator

from peakbox.card import MAX_TOP_K
from peakbox.errors import BadParameter
from peakbox.files import compute_sha256
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.trainable import Trainable
from peakbox_train.history import EpochMetrics, find_best_epoch
from peakbox_train.initialization import InitializationOptions, build_initial_weights
from peakbox_train.loop import ProgressTracker, Schedule, Trainer
from peakbox_train.run_directory import Identity, RunDirectory, TrainingState
from peakbox_train.splits import Splits

# Before NMS, most families give several candidates for each object.
CANDIDATES_PER_OBJECT = 10
_FINGERPRINT_KEY = "its images or labels"
MAX_CANDIDATES = MAX_TOP_K // 2  # flip augmentation doubles the candidates


class TrainingRun:
    """A training run. All ranks call `acquire_lock` and `train_epochs`; rank 0, the rest."""

    def __init__(
        self,
        splits: Splits,
        origin: InitializationOptions,
        schedule: Schedule,
        output: Path,
        accelerator: Accelerator,
    ) -> None:
        self.splits, self.origin, self.schedule = splits, origin, schedule
        self.directory, self.accelerator = RunDirectory(output), accelerator
        self.is_main: bool = accelerator.is_main_process
        self._fingerprint = splits.compute_fingerprint()
        if self.directory.last_checkpoint.exists():
            self._adopt_earlier_splits(self.directory.load_state())

    def _adopt_earlier_splits(self, state: TrainingState) -> None:
        """Recognize the data of a run that started before 0.4.0, and keep its holdout."""
        stored = state.identity.get(_FINGERPRINT_KEY)
        if not state.history or stored == self._fingerprint:
            return
        splits = self.splits.by_file_name or self.splits
        for unshifted_splits in ((), ("train", "val"), ("train",), ("val",)):
            if (fingerprint := splits.compute_fingerprint(unshifted_splits)) == stored:
                self.splits, self._fingerprint = splits, fingerprint
                return

    def acquire_lock(self) -> AbstractContextManager[None]:
        return self.directory.acquire_lock() if self.is_main else nullcontext()

    def count_completed_epochs(self) -> int:
        """Count the saved epochs. Raise if the directory has another run or other files."""
        return (
            len(self.directory.load_state().history)
            if self.directory.can_resume(self._build_identity())
            else 0
        )

    def initialize_weights(self) -> str:
        """Save a new run's initial weights, and return their description."""
        initial = build_initial_weights(self.origin, self.splits, self.schedule.seed)
        self.directory.save_state(
            TrainingState(initial.record, self._build_identity(), [], {}), initial.state_dict
        )
        return initial.description

    def train_epochs(self, track_progress: ProgressTracker) -> Iterator[EpochMetrics]:
        """Train the remaining epochs. Only the main process yields their metrics."""
        self.accelerator.wait_for_everyone()
        checkpoint = load_checkpoint(self.directory.last_checkpoint, all_stacks=True)
        assert isinstance(checkpoint.network, Trainable)
        card = build_draft_card(
            checkpoint, ExportOptions(aspect=False, top_k=self._compute_top_k(checkpoint))
        )
        learning_rate = self.schedule.learning_rate or checkpoint.defaults.learning_rate
        trainer = Trainer(
            checkpoint.network,
            card,
            self.splits,
            self.schedule,
            learning_rate,
            self.directory,
            self.accelerator,
        )
        yield from trainer.train_epochs(track_progress)
        self.accelerator.end_training()

    def get_best_epoch(self) -> EpochMetrics:
        best = find_best_epoch(self.directory.load_state().history)
        if best is None:
            raise BadParameter(
                "No epoch has an AP yet, so none can be exported. Increase --epochs."
            )
        return best

    def prepare_export(self) -> tuple[LoadedCheckpoint, ExportOptions]:
        """Return the best checkpoint and its export options."""
        checkpoint = load_checkpoint(self.directory.best_checkpoint)
        # A short run may detect little, but its model is still exported.
        options = ExportOptions(
            images=self.splits.val, reject_broken=False, top_k=self._compute_top_k(checkpoint)
        )
        return checkpoint, options

    def _compute_top_k(self, checkpoint: LoadedCheckpoint) -> int:
        """Return a top-k for the most crowded image, at least the architecture's default."""
        required = CANDIDATES_PER_OBJECT * self.splits.count_max_objects()
        return max(checkpoint.defaults.top_k, min(100 * math.ceil(required / 100), MAX_CANDIDATES))

    def _build_identity(self) -> Identity:
        """Return what must match to resume, which excludes --epochs and file locations."""
        options = asdict(self.origin) | asdict(self.schedule)
        del options["epochs"]
        return {_FINGERPRINT_KEY: self._fingerprint} | {
            f"--{name.replace('_', '-')}": compute_sha256(value)
            if isinstance(value, Path)
            else value
            for name, value in options.items()
        }
