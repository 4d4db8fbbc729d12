"""`peakbox train`."""

import shlex
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from peakbox.card import MAX_SIDE
from peakbox.cli.export import MIN_SIDE, require_export_extra, run_export
from peakbox.cli.output import escape_control_characters, print_message
from peakbox.cli.progress import print_list, track_progress
from peakbox.config import DeviceChoice
from peakbox.errors import BadParameter

if TYPE_CHECKING:
    from peakbox_train.history import EpochMetrics
    from peakbox_train.run import TrainingRun
    from peakbox_train.splits import Splits

_TYPICAL_THRESHOLD_RANGE = (0.1, 0.6)


def _create_option(panel: str, help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel=panel, **limits)


def _create_side_option(help_text: str) -> Any:
    return _create_option("Network", help_text, min=2 * MIN_SIDE, max=MAX_SIDE)


def train(
    dataset: Annotated[
        Path,
        typer.Argument(
            help="A dataset directory or zip, a data.yaml, or a COCO, CVAT or Label Studio file."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's output directory.")],
    arch: Annotated[
        str | None,
        _create_option(
            "Network",
            "centernet_small, cornernet_small, fcos_small, ssd_small, yolo_small, "
            "or any architecture that export accepts.",
        ),
    ] = None,
    weights: Annotated[
        Path | None, _create_option("Network", "A checkpoint to fine-tune. Its classes may differ.")
    ] = None,
    cfg: Annotated[
        Path | None, _create_option("Network", "The cfg file for Darknet --weights.")
    ] = None,
    backbone: Annotated[
        str | None,
        _create_option("Network", "A small architecture's timm model. Default: resnet18.a1_in1k."),
    ] = None,
    pretrained: Annotated[
        bool, _create_option("Network", "Download the backbone's weights from Hugging Face.")
    ] = True,
    size: Annotated[int | None, _create_side_option("Input width and height.")] = None,
    width: Annotated[int | None, _create_side_option("Input width.")] = None,
    height: Annotated[int | None, _create_side_option("Input height.")] = None,
    val: Annotated[
        Path | None,
        _create_option("Data", "Validation labels. Default: the val split, or 15% held out."),
    ] = None,
    images: Annotated[
        Path | None, _create_option("Data", "Image directory, if it is not in a standard location.")
    ] = None,
    val_images: Annotated[
        Path | None, _create_option("Data", "Image directory for --val, if it is different.")
    ] = None,
    labels: Annotated[
        str | None,
        _create_option("Data", "Class names for YOLO class ids; otherwise, the class order."),
    ] = None,
    flips: Annotated[
        Literal["none", "horizontal", "both"],
        _create_option(
            "Data", "Flip augmentation: `none` if orientation matters, `both` for top views."
        ),
    ] = "horizontal",
    epochs: Annotated[
        int, _create_option("Training", "Number of epochs.", min=1, max=100_000)
    ] = 50,
    batch_size: Annotated[
        int, _create_option("Training", "Batch size per process.", min=2, max=4096)
    ] = 8,
    learning_rate: Annotated[
        float | None, _create_option("Training", "AdamW's peak rate. Default: the architecture's.")
    ] = None,
    seed: Annotated[int, _create_option("Training", "Random seed.", min=0, max=2**32)] = 0,
    device: Annotated[
        DeviceChoice, _create_option("Training", "auto uses CUDA if available.")
    ] = "auto",
    mixed_precision: Annotated[
        bool,
        _create_option("Training", "Use 16-bit mixed precision on devices where it is faster."),
    ] = True,
) -> None:
    """Train or fine-tune a detector on labeled images, and export its best epoch.

    Run the same command to resume an interrupted run. For several GPUs, launch it with `torchrun`.
    """
    if size and (width or height):
        raise BadParameter("Give either --size, or --width and --height.")
    if learning_rate is not None and not 0 < learning_rate <= 1:
        raise BadParameter("--learning-rate must be above 0, and at most 1.")
    for path in (dataset, val, weights, cfg):
        if path and not path.exists():
            raise BadParameter(f"There is no file or directory {path}.")
    require_export_extra("Training", "accelerate", "matplotlib")
    from peakbox.system.tuning import tune_training
    from peakbox_train.device import create_accelerator
    from peakbox_train.initialization import InitializationOptions
    from peakbox_train.loop import Schedule
    from peakbox_train.run import TrainingRun
    from peakbox_train.splits import DatasetSource, read_splits

    validation_source = DatasetSource(val, val_images or images) if val else None
    run = TrainingRun(
        read_splits(DatasetSource(dataset, images), validation_source, labels),
        InitializationOptions(
            arch, weights, cfg, backbone, pretrained, width or size, height or size
        ),
        Schedule(epochs, batch_size, learning_rate, flips, seed),
        output,
        create_accelerator(device, mixed_precision),
    )
    tune_training()
    with run.acquire_lock():
        # In distributed training, only the main process prints and writes files.
        if run.is_main:
            _start_run(run)
        _run_epochs(run)
        if run.is_main:
            _export_best_epoch(run)


def _start_run(run: "TrainingRun") -> None:
    completed_epochs = run.count_completed_epochs()
    _print_dataset_summary(run.splits)
    if completed_epochs:
        print_message(
            f"Resuming after epoch {completed_epochs}, with --epochs {run.schedule.epochs}."
        )
    else:
        print_message(f"Starting {run.initialize_weights()}.")
        lines = "".join(f"{issue}\n" for issue in run.splits.issues)
        run.directory.issue_log.write_text(escape_control_characters(lines), "utf-8")
    run.directory.write_splits(run.splits)
    accelerator = run.accelerator
    process_suffix = (
        f" in {accelerator.num_processes} processes" if accelerator.num_processes > 1 else ""
    )
    precision = accelerator.mixed_precision.replace("no", "fp32")
    print_message(f"Training on {accelerator.device.type}{process_suffix}, in {precision}.")


def _print_dataset_summary(splits: "Splits") -> None:
    print_list("These labels have validation issues:", list(map(str, splits.issues)))
    print_list(
        "These are merged into one class. To keep them separate, list both in --labels:",
        splits.merged_names,
    )
    print_list("No training image shows these classes:", splits.find_untrained_classes())
    for note in splits.notes:
        print_message(note)
    if splits.unused_count:
        print_message(
            f"{splits.unused_count:,} labeled images are in neither split, and are not used."
        )
    if splits.duplicate_count:
        print_message(
            f"{splits.duplicate_count:,} training images are also validation images, or copies "
            "of them, and are kept out of training."
        )
    held_out = ", held out of them" if splits.is_holdout else ""
    print_message(
        f"{len(splits.train.samples):,} images to train on and {len(splits.val.samples):,} to "
        f"validate on{held_out}; {len(splits.labels):,} classes."
    )


def _run_epochs(run: "TrainingRun") -> None:
    epoch_count, durations = run.schedule.epochs, []
    for epoch in run.train_epochs(track_progress):
        durations.append(epoch.seconds)
        remaining_seconds = (epoch_count - epoch.number) * sum(durations) / len(durations)
        print_message(
            f"Epoch {epoch.number} of {epoch_count}: loss {epoch.loss:.3f}{_format_ap(epoch)}, "
            f"{timedelta(seconds=round(remaining_seconds))} left"
        )


def _export_best_epoch(run: "TrainingRun") -> None:
    best, directory = run.get_best_epoch(), run.directory
    print_message(
        f"The best is epoch {best.number}{_format_ap(best)}. See {directory.history_plot}."
    )
    checkpoint, options = run.prepare_export()
    threshold = checkpoint.defaults.min_score
    if best.min_score is None:
        print_message(f"It finds no validation box, so its threshold is the default {threshold:g}.")
    else:
        print_message(
            f"Its threshold is {threshold:g}, chosen for the best F1 on the validation images."
        )
    if not _TYPICAL_THRESHOLD_RANGE[0] <= threshold <= _TYPICAL_THRESHOLD_RANGE[1]:
        print_message(
            "That is unusual: the training may be too short, or the validation images too few. "
            "`peakbox export --min-score` sets another."
        )
    run_export(checkpoint, options, directory.model)
    model, annotations = shlex.quote(str(directory.model)), shlex.quote(str(directory.val_split))
    print_message(f"Evaluate it with: peakbox eval --annotations {annotations} --model {model}")
    print_message(f"Serve it with: peakbox serve {model}")


def _format_ap(epoch: "EpochMetrics") -> str:
    return "" if epoch.ap is None else f", AP {epoch.ap:.2f}, AP50 {epoch.ap50:.2f}"
