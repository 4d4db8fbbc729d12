"""The export steps. The output file is written only after all checks have passed."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
import torch

from peakbox.card import Card, ExportCheck
from peakbox.engine.session import run_batch
from peakbox.errors import ModelError
from peakbox.files import write_atomically
from peakbox.store.model_file import write_model_file
from peakbox_export.graph.session import create_model_session
from peakbox_export.graph.trace import drop_heads, fix_batch_size, trace_pipeline
from peakbox_export.int8.search import quantize_model
from peakbox_export.int8.speed import benchmark_int8
from peakbox_export.verify import diagnostics, samples, shape_buckets
from peakbox_export.verify.accuracy import MIN_CONFIDENT_BOXES, AccuracyEvaluator
from peakbox_export.verify.check import MAX_CHECKED_IMAGES, check_graph
from peakbox_export.verify.image_set import ImageSet
from peakbox_export.verify.precision import (
    convert_and_verify_fp16,
    find_fp16_overflow,
    measure_bf16_ap_drop,
    measure_fp16_ap_drop,
    validate_has_detections,
)
from peakbox_export.verify.preview import get_preview_path
from peakbox_models.families.detr import Detr
from peakbox_models.network import Network
from peakbox_models.pipeline import Pipeline

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph

StatusCallback = Callable[[str], object]


def export_model(
    network: Network,
    card: Card,
    output: Path,
    images: samples.ImageSource | None = None,
    on_status: StatusCallback | None = None,
    *,
    reject_broken: bool = True,
) -> Card:
    """Write the model file `output` and return its final card.

    `on_status` receives progress messages and diagnostics. If it is set, an annotated preview image
    is also saved next to `output`, and an int8 model is benchmarked.
    """
    if sum(tensor.nbytes for tensor in network.parameters()) > _MAX_WEIGHT_BYTES:
        raise ModelError("The network's weights exceed 2 GB, the size limit of an ONNX file.")
    image_set = ImageSet.from_source(images, card.labels) if images else None
    pipeline = Pipeline(network, card.normalisation, card.top_k, card.flip, card.class_channels)
    exporter = _Exporter(pipeline, card, image_set, on_status or (lambda _: None))

    if image_set and image_set.label_error:
        exporter.on_status(f"The labels in --images are not used: {image_set.label_error}")
    exporter.trace_and_select_shapes()
    exporter.check_against_pytorch()
    if image_set:
        exporter.evaluate_on_images(get_preview_path(output) if on_status else None, reject_broken)
    float32 = exporter.model, exporter.card
    needs_quantization = card.precision == "int8" and not network.is_quantized
    if card.precision == "fp16":
        exporter.convert_to_fp16()
    elif needs_quantization:
        exporter.quantize_to_int8()

    with write_atomically(output) as temporary_path:
        write_model_file(exporter.model, exporter.card, temporary_path)
    if on_status and image_set and needs_quantization:
        on_status("Timing int8 against float32...")
        on_status(benchmark_int8(output, *float32, image_set.files))
    return exporter.card


class _Exporter:
    """The model and its card, which each export step updates."""

    model: ir.Model
    session: ort.InferenceSession  # of the float32 graph
    session_with_heads: ort.InferenceSession  # the same, with the heads as further outputs

    def __init__(
        self, pipeline: Pipeline, card: Card, image_set: ImageSet | None, on_status: StatusCallback
    ) -> None:
        self.pipeline = pipeline
        self.card = card
        self.image_set = image_set
        self.on_status = on_status
        self._evaluator: AccuracyEvaluator | None = None
        self._shape_ap_drop: float | None = None

    @property
    def evaluator(self) -> AccuracyEvaluator:
        assert self.image_set is not None
        if self._evaluator is None:
            self._evaluator = AccuracyEvaluator.from_session(
                self.session, self.card, self.image_set
            )
        return self._evaluator

    def trace_and_select_shapes(self) -> None:
        """Trace the network, keeping the shape buckets unless they fail or lower AP."""
        self.on_status("Tracing the network...")
        if shape_buckets.has_shape_buckets(self.card):
            self._equalize_candidate_counts()
        self._trace_network()
        if self.image_set and shape_buckets.has_shape_buckets(self.card):
            self.on_status("Comparing the shape buckets with the full input shape...")
            self._shape_ap_drop = shape_buckets.measure_shape_ap_drop(self.evaluator)
            if rejection_reason := shape_buckets.get_rejection_reason(self._shape_ap_drop):
                self._drop_shape_buckets(rejection_reason)
                self._trace_network()

    def _equalize_candidate_counts(self) -> None:
        """Lower `top_k` if needed, so that every shape yields equally many candidates."""
        candidate_counts = shape_buckets.count_candidates_per_shape(self.pipeline, self.card)
        if len(candidate_counts) == 1:
            return
        requested_top_k, self.pipeline.top_k = self.pipeline.top_k, min(candidate_counts)
        if len(shape_buckets.count_candidates_per_shape(self.pipeline, self.card)) > 1:
            self.pipeline.top_k = requested_top_k
            self._drop_shape_buckets("they have fewer cells than --top-k")

    def _drop_shape_buckets(self, reason: str) -> None:
        self.on_status(f"The shape buckets for wide and tall images are disabled: {reason}.")
        self._update_card(input=self.card.input.list_variants()[0])
        self._evaluator = None

    def _trace_network(self) -> None:
        try:
            self.model = trace_pipeline(self.pipeline, self.card.input)
        except torch.onnx.OnnxExporterError as error:
            if not self.card.input.smaller:
                cause = str(error.__cause__ or error)[:400]
                raise ModelError(f"PyTorch cannot trace this network: {cause}") from error
            self._drop_shape_buckets("PyTorch can trace this network at one size only")
            self._trace_network()
            return
        if not self.card.batchable:
            fix_batch_size(self.model)
        self.session_with_heads = create_model_session(self.model)
        drop_heads(self.model)
        self.session = create_model_session(self.model)
        # A small map has fewer than K cells, and a flipped CornerNet has twice K rows.
        (candidates,) = run_batch(self.session, samples.generate_samples(self.card.input)[:1])
        self._update_card(top_k=len(candidates.scores))

    def check_against_pytorch(self) -> None:
        self.on_status("Checking against PyTorch...")
        images = samples.generate_samples(self.card.input)
        if self.image_set:
            images += samples.load_samples(
                self.image_set.files, self.card.input, MAX_CHECKED_IMAGES
            )
        self._update_card(
            check=check_graph(self.session, self.session_with_heads, self.pipeline, images)
        )
        self._update_check(shape_cost=self._shape_ap_drop)
        del self.session_with_heads

    def evaluate_on_images(self, preview_path: Path | None, reject_broken: bool) -> None:
        self.on_status("Running inference on --images...")
        self._update_card(
            check=diagnostics.report_diagnostics(
                self.evaluator, self._check, self.on_status, preview_path
            )
        )
        network = self.pipeline.network
        keeps_aspect_ratio = isinstance(network, Detr) and network.keeps_aspect_ratio
        if keeps_aspect_ratio and self.card.input.resize.mode == "stretch":
            self.on_status(diagnostics.describe_distortion(self.evaluator))
        if reject_broken:
            diagnostics.validate_accuracy(self.evaluator)
        if self.card.precision != "fp16" and not network.is_quantized:
            self.on_status("Measuring the AP drop of bfloat16...")
            if (ap_drop := measure_bf16_ap_drop(self.model, self.evaluator)) is not None:
                self._update_card(bf16_cost=ap_drop)
        if self.card.precision == "fp32":
            self._record_fp16_ap_drop()

    def _record_fp16_ap_drop(self) -> None:
        self.on_status("Measuring the AP drop of float16...")
        if overflow := find_fp16_overflow(self.model, self.evaluator):
            self.on_status(f"A GPU will run the model in float32: {overflow}.")
            self._update_card(fp16_cost=None)
        elif self.evaluator.confident_box_count >= MIN_CONFIDENT_BOXES:
            self._update_card(fp16_cost=measure_fp16_ap_drop(self.model, self.evaluator))

    def convert_to_fp16(self) -> None:
        self.on_status("Comparing fp16 with float32...")
        validate_has_detections(self.evaluator, "fp16")
        self.model, ap_drop = convert_and_verify_fp16(self.model, self.pipeline, self.evaluator)
        self._record_precision_ap_drop(ap_drop)

    def quantize_to_int8(self) -> None:
        self.on_status("Selecting the layers to quantize to int8...")
        validate_has_detections(self.evaluator, "int8")
        result = quantize_model(self.model, self.evaluator, self.on_status)
        self.model = result.model
        self._record_precision_ap_drop(result.ap_drop)
        self._update_check(int8_share=result.int8_fraction)

    def _record_precision_ap_drop(self, ap_drop: float) -> None:
        self._update_check(precision_cost=ap_drop)
        self._update_card(bf16_cost=None)  # it was measured on the float32 graph

    @property
    def _check(self) -> ExportCheck:
        assert self.card.check is not None
        return self.card.check

    def _update_check(self, **measured: float | None) -> None:
        self._update_card(check=self._check.model_copy(update=measured))

    def _update_card(self, **changes: object) -> None:
        self.card = self.card.model_copy(update=changes)
