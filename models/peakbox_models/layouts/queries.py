"""Layouts for DETR heads and the exports of its successors: a box and scores per query."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from peakbox.card import CandidateLimit, InputSpec, Normalization, Resize
from peakbox.label_sets import COCO_IDS
from peakbox_models.architecture import IMAGENET
from peakbox_models.families import detr
from peakbox_models.layouts.layout import (
    Layout,
    OutputDecoder,
    SampleOutputs,
    are_probabilities,
    create_head_extractor,
    is_center_format,
)
from peakbox_models.layouts.rfdetr_metadata import parse_rfdetr_metadata
from peakbox_models.layouts.tables import find_single_table, infer_top_k_spec, match_table


def _match_detr(sample: SampleOutputs, softmax: bool) -> OutputDecoder | None:
    logits, boxes = sample.outputs.get("logits"), sample.outputs.get("pred_boxes")
    if logits is None or boxes is None or logits.dim() != 3 or logits.shape[2] <= softmax:
        return None
    if boxes.shape != (*logits.shape[:2], 4) or not are_probabilities(boxes):
        return None
    class_count = logits.shape[2] - softmax
    heads = create_head_extractor({"logits": "logits", "boxes": "pred_boxes"})
    decode = partial(detr.decode_heads, channels=range(class_count), softmax=softmax)
    # Most sigmoid variants select their queries by score.
    return OutputDecoder(class_count, heads, decode, selects_top_queries=not softmax)


def _match_ultralytics(sample: SampleOutputs) -> OutputDecoder | None:
    table_name = find_single_table(sample)
    if table_name is None:
        return None
    rows, is_ultralytics = (
        sample.outputs[table_name],
        sample.metadata.get("author") == "Ultralytics",
    )
    if not are_probabilities(rows[..., :4]) or not (
        is_ultralytics or is_center_format(rows[..., :4])
    ):
        return None
    if spec_text := infer_top_k_spec(sample, table_name):
        return match_table(sample, f"{spec_text} form=center units=fraction", table_name)
    # Older versions output all class scores per query. Only the metadata distinguishes them from a
    # YOLO.
    if not is_ultralytics or rows.shape[2] - 4 != sample.class_count:
        return None
    return match_table(sample, "boxes=@[0:4] scores=@[4:] form=center units=fraction", table_name)


def _match_rtdetr(sample: SampleOutputs) -> OutputDecoder | None:
    if sample.outputs.keys() != {"labels", "boxes", "scores"} or sample.outputs["boxes"].max() < 2:
        return None
    spec_text = "boxes=boxes scores=scores classes=labels form=corners units=pixels"
    assumption = (
        "The first label is assumed to be class ID 0. These toolkits use a custom dataset's "
        'category IDs: if those start at 1, add --outputs "background=first" and give '
        "--labels only the class names."
    )
    decoder = match_table(sample, spec_text)
    return decoder and replace(decoder, assumptions=(assumption,))


def _match_rfdetr(sample: SampleOutputs) -> OutputDecoder | None:
    if sample.outputs.keys() != {"dets", "labels"} or not are_probabilities(sample.outputs["dets"]):
        return None
    spec_text = "boxes=dets scores=labels form=center units=fraction"
    spec_text += " activation=sigmoid report=every-class"
    if (decoder := match_table(sample, spec_text)) is None:
        return None
    if metadata := parse_rfdetr_metadata(sample.metadata):
        defaults = metadata.apply_preprocessing(_RFDETR_DEFAULTS)
        if metadata.has_coco_ids:
            defaults = replace(defaults, first_category_id=0)
        elif sample.class_count == decoder.class_count - 1:
            decoder = match_table(sample, f"{spec_text} background=last")
        return decoder and replace(decoder, defaults=defaults)
    if decoder.class_count == COCO_IDS[-1] + 1:
        assumption = (
            "The 91 channels are taken as COCO's ids. For 90 classes of your own, add "
            '--outputs "background=last".'
        )
        return replace(
            decoder,
            defaults=replace(_RFDETR_DEFAULTS, first_category_id=0),
            assumptions=(assumption,),
        )
    if sample.class_count == decoder.class_count - 1:
        return match_table(sample, f"{spec_text} background=last")
    assumption = (
        f"All {decoder.class_count} channels are taken as classes. RF-DETR usually keeps one for "
        f"the background: --labels with {decoder.class_count - 1} names leaves it out."
    )
    return replace(decoder, assumptions=(assumption,))


def _match_with_query_limit(
    match_outputs: Callable[..., OutputDecoder | None], sample: SampleOutputs
) -> OutputDecoder | None:
    """Call `match_outputs` and record the query count as the candidate limit."""
    if (decoder := match_outputs(sample)) is None:
        return None
    query_count = next(iter(decoder.extract_heads(sample.outputs).values())).shape[1]
    return replace(decoder, candidate_limit=CandidateLimit(kind="queries", count=query_count))


_DEFAULTS = detr.build_defaults(640, 640, Normalization(), 300)
_LINEAR_RESIZE_DEFAULTS = replace(
    _DEFAULTS, input=InputSpec(width=640, height=640, resize=Resize(mode="stretch"))
)
_RFDETR_DEFAULTS = replace(_LINEAR_RESIZE_DEFAULTS, normalization=IMAGENET)
_BOXES_SUMMARY = "pred_boxes [N, queries, 4] as center and size from 0 to 1"

LAYOUTS = [
    Layout(
        "detr",
        f"logits [N, queries, classes + 1] for a softmax (last: no object), and {_BOXES_SUMMARY}",
        _DEFAULTS,
        partial(_match_with_query_limit, partial(_match_detr, softmax=True)),
    ),
    Layout(
        "detr_sigmoid",
        f"logits [N, queries, classes] for a sigmoid, and {_BOXES_SUMMARY}",
        _DEFAULTS,
        partial(_match_with_query_limit, partial(_match_detr, softmax=False)),
    ),
]
EXPORT_LAYOUTS = [
    Layout(
        "ultralytics_rtdetr",
        "[N, rows, 6]: center and size from 0 to 1, score and class",
        _LINEAR_RESIZE_DEFAULTS,
        partial(_match_with_query_limit, _match_ultralytics),
        "Ultralytics",
    ),
    Layout(
        "rtdetr",
        "labels [N, rows], boxes [N, rows, 4] as corners in pixels, and scores [N, rows]",
        _DEFAULTS,
        partial(_match_with_query_limit, _match_rtdetr),
        "RT-DETR and D-FINE",
    ),
    Layout(
        "rfdetr",
        "dets [N, queries, 4] as center and size from 0 to 1, and labels [N, queries, classes] "
        "as logits",
        _RFDETR_DEFAULTS,
        partial(_match_with_query_limit, _match_rfdetr),
        "RF-DETR",
    ),
]
