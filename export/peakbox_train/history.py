"""Per-epoch metrics, saved as CSV and as a plot."""

import csv
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from peakbox.card import FrozenModel
from peakbox.files import write_atomically


class EpochMetrics(FrozenModel):
    """One epoch's metrics. `ap`, `ap50` and `min_score` are None if it was not validated."""

    number: int
    seconds: float
    losses: dict[str, float]
    ap: float | None = None
    ap50: float | None = None
    min_score: float | None = None  # the threshold with the best F1

    @property
    def loss(self) -> float:
        return sum(self.losses.values())


def find_best_epoch(history: Sequence[EpochMetrics]) -> EpochMetrics | None:
    validated = [epoch for epoch in history if epoch.ap is not None]
    return max(validated, key=lambda epoch: (epoch.ap, epoch.number), default=None)


def save_history_csv(history: Sequence[EpochMetrics], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["epoch", "seconds", "loss", *history[0].losses, "ap", "ap50"])
        for epoch in history:
            losses = [f"{value:.5g}" for value in (epoch.loss, *epoch.losses.values())]
            writer.writerow([epoch.number, epoch.seconds, *losses, epoch.ap, epoch.ap50])


def save_history_plot(history: Sequence[EpochMetrics], path: Path) -> None:
    figure = Figure(figsize=(10, 4), dpi=100, layout="constrained")
    loss_axes = figure.add_subplot(121, title="Training loss", xlabel="Epoch", yscale="log")
    numbers = [epoch.number for epoch in history]
    loss_axes.plot(numbers, [epoch.loss for epoch in history], ".-", color="black", label="total")
    for name in history[0].losses:
        loss_axes.plot(numbers, [epoch.losses[name] for epoch in history], linewidth=1, label=name)

    ap_axes = figure.add_subplot(
        122, title="Validation", xlabel="Epoch", ylim=(0, 102), sharex=loss_axes
    )
    for name in ("ap50", "ap"):
        points = {epoch.number: getattr(epoch, name) for epoch in history if epoch.ap is not None}
        ap_axes.plot(list(points), list(points.values()), ".-", label=name.upper())
    if best := find_best_epoch(history):
        ap_axes.axvline(best.number, color="0.5", linestyle=":", label=f"best: epoch {best.number}")
    for axes in (loss_axes, ap_axes):
        axes.grid(alpha=0.3)
        axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
