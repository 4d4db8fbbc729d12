"""Selection of a network's output layout, by detection or from the user's `--outputs`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from peakbox.card import InputSpec, Nms, Normalization, Resize
from peakbox.errors import BadParameter, ModelError
from peakbox.files import MAX_TEXT_BYTES, read_text
from peakbox_models.architecture import InferenceDefaults
from peakbox_models.heads import HeadOutput
from peakbox_models.layouts.centers import build_heatmap_decoder
from peakbox_models.layouts.layout import Layout, OutputDecoder, SampleOutputs, flatten_outputs
from peakbox_models.layouts.output_spec import OutputSpec
from peakbox_models.layouts.tables import build_table_decoder
from peakbox_models.network import DecodeContext

_OUTPUTS_HINT = (
    'Describe them with --outputs, as in --outputs "boxes=output[0:4] scores=output[4:] '
    'form=corners units=pixels". docs/other-models.md lists the keys.'
)
_USER_DEFINED_LAYOUT = Layout(
    "described",
    "as --outputs describes them",
    InferenceDefaults(
        family="described",
        input=InputSpec(width=640, height=640, resize=Resize(mode="stretch")),
        normalization=Normalization(),
        nms=Nms(iou=0.5),
        top_k=2000,
    ),
    lambda _: None,
)


def generate_noise_images(width: int, height: int) -> Tensor:
    """Return two random images, in a range that suits any normalization."""
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def compute_sample_outputs(
    network: Callable[[Tensor], object], width: int, height: int
) -> SampleOutputs:
    sample = SampleOutputs(
        flatten_outputs(network(generate_noise_images(width, height))), width, height
    )
    for name, output in sample.outputs.items():
        if not output.isfinite().all():
            raise ModelError(f"The output {name} is NaN or infinite. Did training diverge?")
    return sample


def read_output_spec(source: str | None) -> OutputSpec | None:
    """Parse `source`, which is `key=value` pairs or the path of a file containing them."""
    if source is None:
        return None
    return OutputSpec.parse(source if "=" in source else read_text(Path(source), MAX_TEXT_BYTES))


def select_layout(
    sample: SampleOutputs,
    layouts: Mapping[str, Layout],
    name: str | None,
    spec: OutputSpec | None = None,
) -> tuple[Layout, OutputDecoder]:
    layout, decoder = _resolve_layout(sample, layouts, name, spec)
    _validate_class_ids(decoder, sample)
    return layout, decoder


def _resolve_layout(
    sample: SampleOutputs,
    layouts: Mapping[str, Layout],
    name: str | None,
    spec: OutputSpec | None,
) -> tuple[Layout, OutputDecoder]:
    """Return the layout and decoder. A `spec` without boxes only overrides the layout's."""
    if name is not None and name not in layouts:
        raise BadParameter(f"There is no layout {name}. The layouts are {', '.join(layouts)}.")
    if spec and (spec.boxes or spec.heat):
        return layouts[name] if name else _USER_DEFINED_LAYOUT, _build_decoder_from_spec(
            spec, sample
        )
    layout, decoder = _detect_layout(sample, layouts, name)
    if spec is None:
        return layout, decoder
    if decoder.spec is None:
        raise BadParameter(f"--outputs cannot change these {layout.name} outputs. Describe all.")
    changed = _build_decoder_from_spec(decoder.spec.apply_overrides(spec), sample)
    return layout, replace(
        changed, defaults=decoder.defaults, candidate_limit=decoder.candidate_limit
    )


def _detect_layout(
    sample: SampleOutputs, layouts: Mapping[str, Layout], name: str | None
) -> tuple[Layout, OutputDecoder]:
    matches = {
        key: decoder for key, layout in layouts.items() if (decoder := layout.match_outputs(sample))
    }
    outputs = f"The outputs for two images ({sample})"
    if name is not None and name not in matches:
        hint = f"They fit {' or '.join(matches)}." if matches else _OUTPUTS_HINT
        raise ModelError(
            f"{outputs} are not in the requested layout:{_format_layouts([layouts[name]])}\n{hint}"
        )
    if not matches:
        raise ModelError(f"{outputs} fit no layout that Peakbox knows. {_OUTPUTS_HINT}")
    if name is None and len(matches) > 1:
        raise ModelError(
            f"{outputs} fit several layouts, which give different boxes. "
            f"Choose one with --arch:{_format_layouts(layouts[key] for key in matches)}"
        )
    name = name or next(iter(matches))
    return layouts[name], matches[name]


def _format_layouts(layouts: Iterable[Layout]) -> str:
    return "".join(f"\n  {layout.name}: {layout.output_summary}" for layout in layouts)


def _build_decoder_from_spec(spec: OutputSpec, sample: SampleOutputs) -> OutputDecoder:
    try:
        decoder = (build_heatmap_decoder if spec.heat else build_table_decoder)(spec, sample)
        _validate_decoded_boxes(decoder, sample)
    except BadParameter as error:
        raise BadParameter(
            f"The description ({spec}) does not fit the outputs for two images ({sample}): "
            f"{error}. docs/other-models.md lists the keys."
        ) from error
    return decoder


def _validate_class_ids(decoder: OutputDecoder, sample: SampleOutputs) -> None:
    spec = decoder.spec
    if spec is None or not spec.classes:
        return
    max_class_id = int(decoder.extract_heads(sample.outputs)["classes"].max())
    if max_class_id >= decoder.class_count + (spec.background != "none"):
        raise ModelError(
            f"The outputs hold the class number {max_class_id}, and there are "
            f"{decoder.class_count} labels. Check --labels. If the numbers start at 1, add "
            "background=first to --outputs."
        )


def _validate_decoded_boxes(decoder: OutputDecoder, sample: SampleOutputs) -> None:
    """Reject a wrong box format or unit, which shows in the top boxes of any image."""
    maps = {name: HeadOutput(head) for name, head in decoder.extract_heads(sample.outputs).items()}
    context = replace(
        DecodeContext.from_batch(generate_noise_images(sample.width, sample.height)), top_k=100
    )
    boxes, scores, _ = decoder.decode(maps, context)
    boxes = boxes[scores > 0]
    if not len(boxes):
        return
    if (boxes[:, 2:] < boxes[:, :2]).any(1).float().mean() > 0.5:
        raise BadParameter("most boxes are inverted (x2 < x1 or y2 < y1). Check form and sizes")
    if boxes.abs().max() < 8:  # normalized coordinates, or cell offsets with log sizes
        raise BadParameter("every box lies within the first 8 pixels. Check units")
    if boxes[:, :2].abs().median() > 4 * max(sample.width, sample.height):
        raise BadParameter("most boxes lie far outside the image. Check units and sizes")


def build_defaults(
    layout: Layout, decoder: OutputDecoder, sample: SampleOutputs
) -> InferenceDefaults:
    """Return the inference defaults, fixed to the only input size known to work."""
    defaults = decoder.defaults or layout.defaults
    input_spec = defaults.input.to_static(sample.width, sample.height)
    # Only a heatmap decoder can merge the outputs of an image and its flipped copy.
    is_table = decoder.spec is not None and not decoder.spec.heat
    can_flip = defaults.supports_flip and not is_table
    return replace(
        defaults, input=input_spec, fixed_size=True, supports_flip=can_flip, multi_scale_nms=None
    )
