"""`peakbox export`."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from peakbox.card import MAX_SIDE, MAX_TOP_K, Card, ChannelOrder, ExportCheck, Precision
from peakbox.cli.output import (
    console,
    describe_ap_drops,
    describe_card,
    describe_check,
    format_table,
    print_message,
)
from peakbox.errors import BadParameter, ModelError
from peakbox.extras import build_missing_extra_error
from peakbox.type_aliases import ChannelValues

if TYPE_CHECKING:
    from peakbox_export.loading.loader import LoadedCheckpoint
    from peakbox_export.options import ExportOptions

MIN_SIDE = 16


class CommaSeparatedTriplesCommand(TyperCommand):
    """A command that accepts `--mean 1,2,3` as well as `--mean 1 2 3`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            option, _, value = argument.partition("=")
            if option in ("--mean", "--std"):
                expanded += [option, *value.replace(",", " ").split()]
            elif expanded[-1:] in (["--mean"], ["--std"]):
                expanded += argument.replace(",", " ").split()
            else:
                expanded.append(argument)
        return super().parse_args(ctx, expanded)


def _create_side_option(help_text: str) -> Any:
    return typer.Option(min=MIN_SIDE, max=MAX_SIDE, help=help_text, rich_help_panel="Input")


def _create_input_option(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel="Input")


def export(
    context: typer.Context,
    checkpoint: Annotated[
        str,
        typer.Argument(
            help="A PyTorch checkpoint, Darknet weights, a third-party ONNX file, or a Hugging "
            "Face model name or directory. Or a Peakbox model, to change its --labels, "
            "--min-score, --class-min-scores or --iou."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --output even if it is a different model.")
    ] = False,
    arch: Annotated[
        str | None,
        typer.Option(help="Architecture, such as fcos_imprv_r50 or yolov5. Default: detected."),
    ] = None,
    cfg: Annotated[
        Path | None, typer.Option(help="Darknet cfg file. Default: the weights' path with .cfg.")
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT|FILE",
            help="Output specification of a third-party ONNX file: key=value pairs, or a file of "
            "them. See docs/other-models.md.",
        ),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(help="Class names: `coco`, `voc`, or a file with one per line.")
    ] = None,
    min_score: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The model's default confidence threshold."),
    ] = None,
    class_min_scores: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS:SCORE,...",
            help="The model's default confidence thresholds by class. An empty value removes them.",
        ),
    ] = None,
    iou: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The model's default NMS IoU threshold. 1 disables NMS."),
    ] = None,
    size: Annotated[
        str | None,
        _create_input_option(
            "Input width and height, or `native` not to resize (CenterNet, CornerNet, ExtremeNet).",
            "N|native",
        ),
    ] = None,
    width: Annotated[
        int | None, _create_side_option("Input width, or its maximum for dynamic shapes.")
    ] = None,
    height: Annotated[
        int | None, _create_side_option("Input height, or its maximum for dynamic shapes.")
    ] = None,
    mean: Annotated[
        ChannelValues | None,
        _create_input_option("Normalization mean, in --channels order.", "A B C"),
    ] = None,
    std: Annotated[
        ChannelValues | None,
        _create_input_option("Normalization std, in --channels order.", "A B C"),
    ] = None,
    channels: Annotated[
        ChannelOrder | None, _create_input_option("The network's input channel order.")
    ] = None,
    resize: Annotated[
        str | None,
        _create_input_option("stretch, letterbox, fit, fit-top-left, warp or short-side.", "RULE"),
    ] = None,
    precision: Annotated[
        Precision,
        typer.Option(help="fp16 for GPUs, or int8 quantization for CPUs. Both need --images."),
    ] = "fp32",
    images: Annotated[
        Path | None,
        typer.Option(
            help="A directory of your images, for verification, calibration and measuring the AP "
            "drop of reduced precision. If it is a labeled dataset, export also reports AP."
        ),
    ] = None,
    annotations: Annotated[
        Path | None,
        typer.Option(help="Labels for --images: a COCO file, data.yaml, or VOC or YOLO directory."),
    ] = None,
    flip: Annotated[
        bool, typer.Option("--flip", help="Flip test-time augmentation, if the family supports it.")
    ] = False,
    multi_scale: Annotated[
        bool,
        typer.Option(
            "--multi-scale",
            help="Multi-scale test-time augmentation at five scales, as in the CenterNet, "
            "CornerNet and ExtremeNet papers.",
        ),
    ] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A training setting that the checkpoint does not record. Export prints the "
            "values that it assumed.",
        ),
    ] = None,
    aspect: Annotated[
        bool, typer.Option(help="Add input shape buckets for landscape and portrait images.")
    ] = True,
    top_k: Annotated[
        int | None, typer.Option(min=1, max=MAX_TOP_K // 2, help="Candidates kept before NMS.")
    ] = None,
) -> None:
    """Export a trained checkpoint to one ONNX file, verified against the original.

    Input settings default to those that the checkpoint's files record, or else to those that the
    architecture's authors published. If you trained with others, pass them here.
    """
    if output.suffix != ".onnx" or output.is_dir():
        raise BadParameter(f"The output must be a file whose name ends in .onnx, not {output}.")
    if model := _find_peakbox_model(checkpoint):
        _validate_settings_only(context)
        _update_model_settings(model, output, labels, min_score, iou, class_min_scores, overwrite)
        return
    if output.exists() and Path(checkpoint).exists() and output.samefile(checkpoint):
        raise BadParameter(f"--output would replace {checkpoint} itself. Choose another path.")
    native = size is not None and size.lower() == "native"
    side = None if size is None or native else _parse_size(size)
    if side and (width or height):
        raise BadParameter("Give either --size, or --width and --height.")
    require_export_extra()
    from peakbox.datasets import read_dataset
    from peakbox.store.overwrite import validate_replaceable
    from peakbox_export.load import load_source
    from peakbox_export.options import ExportOptions

    options = ExportOptions(
        labels=labels,
        width=width or side,
        height=height or side,
        native=native,
        mean=mean,
        std=std,
        channels=channels,
        resize=resize,
        precision=precision,
        images=read_dataset(annotations, images) if annotations else images,
        flip=flip,
        aspect=aspect,
        top_k=top_k,
        min_score=min_score,
        class_min_scores=class_min_scores,
        iou=iou,
        outputs=outputs,
        multi_scale=multi_scale,
        settings=_parse_settings(settings or []),
    )
    loaded = load_source(checkpoint, arch, cfg, options)
    if not overwrite:
        validate_replaceable(output, loaded.sha256)
    run_export(loaded, options, output)


def _find_peakbox_model(source: str) -> Path | None:
    """Return the path if `source` is a Peakbox model file or a pulled or shipped model's name."""
    from peakbox.store.locate import resolve_model_path
    from peakbox.store.model_file import has_card

    with suppress(ModelError):
        path = resolve_model_path(source)
        if not Path(source).is_dir() and path.suffix.lower() == ".onnx" and has_card(path):
            return path
    return None


def _validate_settings_only(context: typer.Context) -> None:
    supplied_options = {
        parameter.opts[0]
        for parameter in context.command.params
        if (source := context.get_parameter_source(parameter.name or ""))
        and source.name == "COMMANDLINE"
        and parameter.name not in ("checkpoint", "output", "overwrite")
    }
    editable_options = {"--labels", "--min-score", "--class-min-scores", "--iou"}
    unsupported = ", ".join(sorted(supplied_options - editable_options))
    if unsupported or not supplied_options:
        hint = f" For {unsupported}, export its checkpoint again." if unsupported else ""
        raise BadParameter(
            f"{context.params['checkpoint']} is a Peakbox model already, and can be served as it "
            f"is. Only its --labels, --min-score, --class-min-scores and --iou can be "
            f"changed.{hint}"
        )


def _update_model_settings(
    model: Path,
    output: Path,
    labels: str | None,
    min_score: float | None,
    iou: float | None,
    class_min_scores: str | None,
    overwrite: bool,
) -> None:
    from peakbox.boxes.postprocess import parse_class_min_scores
    from peakbox.store.labels import read_labels
    from peakbox.store.model_file import read_model_file
    from peakbox.store.overwrite import validate_replaceable
    from peakbox.store.settings import change_settings
    from peakbox.store.zoo import describe_legacy_defect

    card = read_model_file(model).card
    # The updated file has the current format, so it would no longer be detected as outdated.
    if defect := describe_legacy_defect(model.stem, card):
        raise BadParameter(f"{defect} Run `peakbox pull {model.stem}`, and change the new copy.")
    if not overwrite:
        validate_replaceable(output, card.checkpoint_sha256)
    scores = None
    if class_min_scores is not None:
        names = card.labels if labels is None else read_labels(labels, len(card.labels))
        scores = parse_class_min_scores(class_min_scores, names)
    rows = describe_card(change_settings(model, output, labels, min_score, iou, scores))
    print_message(format_table({name: rows[name] for name in ("labels", "min score", "nms")}))
    print_message(f"Wrote {output}, with the same graph.", style="green")


def _parse_size(size: str) -> int:
    if not (size.isdecimal() and MIN_SIDE <= float(size) <= MAX_SIDE):
        raise BadParameter(
            f"--size must be `native`, or a number from {MIN_SIDE} to {MAX_SIDE}. "
            "For two different sides, give --width and --height."
        )
    return int(size)


def _parse_settings(assignments: list[str]) -> dict[str, str]:
    settings = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise BadParameter(f"--set takes NAME=VALUE, and {assignment!r} has no `=`.")
        settings[name] = value
    return settings


def require_export_extra(operation: str = "Exporting", *extra_modules: str) -> None:
    from peakbox.engine.devices import get_installed_extra

    required = ("torch", "torchvision", "onnxscript", "transformers", "timm", *extra_modules)
    if missing := [name for name in required if find_spec(name) is None]:
        extras = ["export"] if find_spec("onnxruntime") else ["cpu", "export"]
        raise build_missing_extra_error(operation, ", ".join(missing), extras)
    get_installed_extra()


def run_export(checkpoint: "LoadedCheckpoint", options: "ExportOptions", output: Path) -> None:
    from peakbox_export.export import export_model
    from peakbox_export.options import build_draft_card, get_setting_sources

    card = build_draft_card(checkpoint, options)
    rows = describe_card(card)
    for name, source in get_setting_sources(checkpoint, options).items():
        rows[name] += f"  ({source})"
    print_message(format_table(rows))
    for assumption in card.assumptions:
        print_message(f"Assumed: {assumption}", style="yellow")
    with console.status("working"):
        card = export_model(
            checkpoint.network,
            card,
            output,
            options.images,
            print_message,
            reject_broken=options.reject_broken,
        )
    assert card.check is not None
    print_message(f"Checked {describe_check(card.check)}.")
    print_message(_describe_verification_limits(card.check))
    if ap_drop_rows := describe_ap_drops(card):
        print_message(format_table(ap_drop_rows))
    if options.images is None and (
        optimizations := _describe_unmeasured_optimizations(checkpoint, card, options.aspect)
    ):
        print_message(
            "With --images and a directory of your images, export would measure whether "
            f"{optimizations}."
        )
    print_message(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).", style="green")


def _describe_verification_limits(check: ExportCheck) -> str:
    text = (
        "Verification cannot detect a wrong setting above or wrong box decoding, which the graph "
        "and its source share. "
    )
    if check.ap is not None:
        return f"{text}The AP against your labels can: compare it with the one from training."
    if check.photos:
        return f"{text}Inspect the preview image, or pass --annotations to measure AP."
    return f"{text}No real image was run. Pass some with --images, and inspect their boxes."


def _describe_unmeasured_optimizations(
    checkpoint: "LoadedCheckpoint", card: Card, aspect: bool
) -> str:
    from peakbox_export.verify.shape_buckets import compute_shape_buckets

    spec, optimizations = card.input, []
    if card.bf16_cost is None and not checkpoint.network.is_quantized:
        optimizations.append(
            "the model may run in bfloat16 on CPUs that have it and in float16 on GPUs"
        )
    supports_buckets = aspect and not checkpoint.defaults.fixed_size and not spec.smaller
    if supports_buckets and (
        shapes := compute_shape_buckets(spec, checkpoint.defaults.size_multiple)
    ):
        saved_fraction = 1 - min(width * height for width, height in shapes) / (
            spec.width * spec.height
        )
        optimizations.append(
            f"wide images can skip their padding, which is up to {saved_fraction:.0%} of the work"
        )
    return ", and whether ".join(optimizations)
