"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from peakbox.card import Card
from peakbox.errors import BadParameter, ModelError, SetupError
from peakbox_models.pipeline import Pipeline
from peakbox_models.trainable import Losses, Trainable
from peakbox_train.augment import AugmentedDataset, Batch, Example, Flips, collate_examples
from peakbox_train.device import disable_unsafe_cpu_autocast, get_loader_worker_count
from peakbox_train.history import EpochMetrics
from peakbox_train.run_directory import RunDirectory
from peakbox_train.splits import Splits
from peakbox_train.validation import evaluate_pipeline

WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 10
WARMUP_FRACTION = 0.05
VALIDATIONS_PER_RUN = 10  # more would dominate the time on a small dataset

ProgressTracker = Callable[[Iterable[Batch], int, str], Iterable[Batch]]


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int  # per process
    learning_rate: float | None  # None selects the architecture's default
    flips: Flips
    seed: int

    def compute_lr_factor(self, epochs_done: float) -> float:
        """Return the learning rate multiplier: linear warm-up, then cosine decay."""
        fraction = epochs_done / self.epochs
        decay = 0.01 + 0.99 * (1 + math.cos(math.pi * fraction)) / 2
        return min(1, fraction / WARMUP_FRACTION) * decay

    def should_validate(self, epoch: int) -> bool:
        return (self.epochs - epoch) % math.ceil(self.epochs / VALIDATIONS_PER_RUN) == 0


class LossModule(nn.Module):
    """Computes the losses in `forward`, which autocast and DDP wrap."""

    def __init__(self, network: Trainable, card: Card) -> None:
        super().__init__()
        disable_unsafe_cpu_autocast(network)
        self.pipeline = Pipeline(network, card.normalisation, card.top_k)
        self.losses = network.compute_losses

    def forward(self, batch: Batch) -> Losses:
        return self.losses(
            self.pipeline.normalize_images(batch.images, batch.regions), batch.targets
        )


class Trainer:
    """Resumes from `run_directory`'s last checkpoint, which `network` must have loaded."""

    def __init__(
        self,
        network: Trainable,
        card: Card,
        splits: Splits,
        schedule: Schedule,
        learning_rate: float,
        run_directory: RunDirectory,
        accelerator: Accelerator,
    ) -> None:
        self.network, self.card, self.splits = network, card, splits
        self.schedule, self.run_directory, self.accelerator = schedule, run_directory, accelerator
        self.learning_rate = learning_rate
        saved = run_directory.load_state()
        self.training_state = saved._replace(
            record=saved.record.model_copy(update={"top_k": card.top_k})
        )
        loss_module = LossModule(network, card)
        loss_module.to(memory_format=torch.channels_last)
        self.pipeline = loss_module.pipeline
        self.loss_module, self.optimizer = accelerator.prepare(
            loss_module, _build_optimizer(network)
        )
        self.stateful = {"optimiser": self.optimizer}
        if accelerator.scaler:
            self.stateful["scaler"] = accelerator.scaler
        for name in self.stateful.keys() & self.training_state.states.keys():
            self.stateful[name].load_state_dict(self.training_state.states[name])

        examples = AugmentedDataset(splits.train.samples, card.input, schedule.flips)
        self.sampler: DistributedSampler[Example] = DistributedSampler(
            examples, accelerator.num_processes, accelerator.process_index, seed=schedule.seed
        )
        if len(self.sampler) < 2:  # BatchNorm needs two
            raise BadParameter(
                f"Each process needs at least 2 training images, got {len(self.sampler)}."
            )
        self.loader = DataLoader(
            examples,
            min(schedule.batch_size, len(self.sampler)),
            sampler=self.sampler,
            collate_fn=collate_examples,
            drop_last=True,
            num_workers=get_loader_worker_count(accelerator),
            pin_memory=accelerator.device.type == "cuda",
        )

    def train_epochs(self, track_progress: ProgressTracker) -> Iterator[EpochMetrics]:
        """Train the remaining epochs. The main process saves each, then yields its metrics."""
        is_main, history = self.accelerator.is_main_process, self.training_state.history
        if is_main:
            self.run_directory.write_derived_files(self.training_state, self.network.state_dict())
        for epoch in range(len(history) + 1, self.schedule.epochs + 1):
            start = time.monotonic()
            try:
                losses = self._train_epoch(epoch, track_progress)
            except torch.OutOfMemoryError as error:
                raise SetupError("The GPU is out of memory. Lower --batch-size.") from error
            if is_main:
                metrics = self._validate_epoch() if self.schedule.should_validate(epoch) else {}
                seconds = round(time.monotonic() - start, 1)
                history.append(
                    EpochMetrics(number=epoch, seconds=seconds, losses=losses, **metrics)
                )
                states = {name: component.state_dict() for name, component in self.stateful.items()}
                self.run_directory.save_state(
                    self.training_state._replace(states=states), self.network.state_dict()
                )
                yield history[-1]

    def _train_epoch(self, epoch: int, track_progress: ProgressTracker) -> dict[str, float]:
        accelerator, step_count = self.accelerator, len(self.loader)
        # Seed per epoch, so that a resumed run equals an uninterrupted one.
        torch.manual_seed(hash((self.schedule.seed, epoch, accelerator.process_index)))
        self.sampler.set_epoch(epoch)
        self.loss_module.train()
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=accelerator.device))
        description = f"Batches of epoch {epoch}"
        batches = (
            track_progress(self.loader, step_count, description)
            if accelerator.is_main_process
            else self.loader
        )
        for step, batch in enumerate(batches, 1):
            for group in self.optimizer.param_groups:
                group["lr"] = self.learning_rate * self.schedule.compute_lr_factor(
                    epoch - 1 + step / step_count
                )
            losses = self.loss_module(send_to_device(batch, accelerator.device, non_blocking=True))
            accelerator.backward(sum(losses.values()))
            accelerator.clip_grad_norm_(self.loss_module.parameters(), MAX_GRADIENT_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for name, loss in losses.items():
                sums[name] += loss.detach() / step_count
        means = accelerator.reduce(dict(sums), "mean")
        tensors = (*means.values(), *self.network.state_dict().values())
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise ModelError(
                f"Training diverged in epoch {epoch}, which was not saved. Start again with a "
                f"--learning-rate below {self.learning_rate:g}, or --no-mixed-precision."
            )
        return {name: float(mean) for name, mean in means.items()}

    def _validate_epoch(self) -> dict[str, float | None]:
        metrics = evaluate_pipeline(self.pipeline, self.card, self.splits.val)
        best = metrics.threshold
        return {
            "ap": metrics.ap,
            "ap50": metrics.ap50,
            "min_score": best.min_score if best else None,
        }


def _build_optimizer(network: nn.Module) -> torch.optim.Optimizer:
    """Build AdamW, with no weight decay on biases and normalization parameters."""
    kernels = [tensor for tensor in network.parameters() if tensor.dim() > 1]
    others = [tensor for tensor in network.parameters() if tensor.dim() <= 1]
    groups = [{"params": kernels}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY)  # type: ignore[arg-type]
