"""A run's output directory. `last.pt` has the state to resume; other files derive from it."""

import io
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from peakbox.datasets.coco_writer import write_coco
from peakbox.errors import BadParameter, ModelError
from peakbox.files import get_temporary_prefix, write_atomically
from peakbox_models.checkpoint_format import CheckpointInfo, read_checkpoint_info
from peakbox_train.history import EpochMetrics, find_best_epoch, save_history_csv, save_history_plot
from peakbox_train.splits import Splits

Identity = Mapping[str, object]  # the options that must match to resume, by name


class TrainingState(NamedTuple):
    record: CheckpointInfo
    identity: Identity
    history: list[EpochMetrics]
    states: dict[str, Any]  # state dicts of the optimizer and any gradient scaler


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last_checkpoint, self.best_checkpoint = path / "last.pt", path / "best.pt"
        # A run may be inside its dataset, so these must not have dataset file extensions.
        self.history_csv, self.history_plot = path / "history.csv", path / "history.svg"
        self.issue_log = path / "label-faults.log"
        self.train_split, self.val_split = path / "train.coco", path / "val.coco"
        self.model = path / f"{path.resolve().name or 'model'}.onnx"
        self.check_image = self.model.with_suffix(".check.jpg")  # written by export
        self._initial_files = (self.issue_log, self.train_split, self.val_split)
        self._derived_files = (
            self.best_checkpoint,
            self.history_csv,
            self.history_plot,
            self.model,
            self.check_image,
        )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise BadParameter(f"--output must be a directory, but {self.path} is a file.")
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise BadParameter(f"Another run is training in {self.path}.") from error
        with lock:
            files = (self.last_checkpoint, *self._initial_files, *self._derived_files)
            temporary_prefixes = tuple(map(get_temporary_prefix, files))
            for entry in self.path.iterdir():
                if entry.name.startswith(temporary_prefixes):  # left by a killed process
                    shutil.rmtree(entry)
            yield

    def can_resume(self, identity: Identity) -> bool:
        """Return whether this run can resume. Raise if other files would be overwritten."""
        training_state = self.load_state() if self.last_checkpoint.exists() else None
        if not (training_state and training_state.history):
            for file in (*self._derived_files, *(() if training_state else self._initial_files)):
                if file.exists():
                    raise self._build_overwrite_error(file)
            return False
        stored_identity = training_state.identity
        if changed := [
            name for name, value in identity.items() if stored_identity.get(name) != value
        ]:
            weights = (
                self.best_checkpoint if self.best_checkpoint.exists() else self.last_checkpoint
            )
            raise BadParameter(
                f"{self.path} contains a run that differs in {' and '.join(changed)}. To resume "
                f"it, repeat its command. To fine-tune from it, use another --output and "
                f"--weights {weights}."
            )
        return True

    def load_state(self) -> TrainingState:
        try:
            saved = torch.load(
                self.last_checkpoint, map_location="cpu", weights_only=True, mmap=True
            )
            record, run = read_checkpoint_info(saved, self.last_checkpoint), saved["training"]
            history = [EpochMetrics.model_validate(epoch) for epoch in run["history"]]
        except ModelError:
            raise
        except Exception as error:  # a corrupt pickle can raise any exception
            raise self._build_overwrite_error(self.last_checkpoint) from error
        if record is None:
            raise self._build_overwrite_error(self.last_checkpoint)
        return TrainingState(record, run["identity"], history, run["states"])

    def save_state(self, training_state: TrainingState, state_dict: Mapping[str, Tensor]) -> None:
        record, identity, history, states = training_state
        epochs = [epoch.model_dump() for epoch in history]
        run = {"identity": dict(identity), "history": epochs, "states": states}
        _write_checkpoint(
            record.build_checkpoint(state_dict) | {"training": run}, self.last_checkpoint
        )
        self.write_derived_files(training_state, state_dict)

    def write_splits(self, splits: Splits) -> None:
        write_coco(splits.train, self.train_split)
        write_coco(splits.val, self.val_split)

    def write_derived_files(
        self, training_state: TrainingState, state_dict: Mapping[str, Tensor]
    ) -> None:
        """Write the files derived from `last.pt`. Resuming repeats this, in case of a kill."""
        if not (history := training_state.history):
            return
        if (best := find_best_epoch(history)) and best is history[-1]:
            record = training_state.record
            if best.min_score is not None:
                record = record.model_copy(update={"min_score": best.min_score})
            _write_checkpoint(record.build_checkpoint(state_dict), self.best_checkpoint)
        save_history_csv(history, self.history_csv)
        save_history_plot(history, self.history_plot)

    def _build_overwrite_error(self, file: Path) -> BadParameter:
        return BadParameter(
            f"{file} is not from a run that Peakbox can resume, and would be overwritten. "
            f"Use another --output."
        )


def _write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    # Serialize in memory: torch.save reports a full disk as an opaque RuntimeError.
    torch.save(checkpoint, buffer := io.BytesIO())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
