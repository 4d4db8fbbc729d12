"""Parity check of the graph in ONNX Runtime against PyTorch with dense heads."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from peakbox.boxes.compare import CandidateDifferences, compare_candidates
from peakbox.boxes.postprocess import Candidates
from peakbox.card import ExportCheck
from peakbox.engine.session import OUTPUTS, run_batch, stack_inputs
from peakbox.errors import ModelError
from peakbox.imaging.resize import PreprocessedImage
from peakbox_models.heads import HeadOutput
from peakbox_models.pipeline import Pipeline

BATCH_SIZES = (1, 2, 3)
MAX_CHECKED_IMAGES = 12
# Both are fractions of a head's maximum. Float32 implementations agree within the second.
HEAD_TOLERANCE = 1e-3
_ROUNDING_ERROR = 2e-5

Heads = dict[str, Tensor]


@torch.no_grad()
def check_graph(
    session: ort.InferenceSession,
    session_with_heads: ort.InferenceSession,
    pipeline: Pipeline,
    samples: Sequence[PreprocessedImage],
) -> ExportCheck:
    """Compare the boxes of `session` and the heads of `session_with_heads` with PyTorch's."""
    head_errors: list[float] = []
    box_differences: list[CandidateDifferences] = []
    unordered = pipeline.network.selects_top_queries
    # Query selection may break ties differently.
    allowed_mismatches = len(samples) // 3 if unordered else 0
    batch_sizes = BATCH_SIZES if pipeline.network.is_batchable else (1,)
    for batch in _iterate_batches(samples, batch_sizes):
        for sample, actual in zip(batch, run_batch(session, batch), strict=True):
            heads = run_network(pipeline, sample)
            try:
                head_error = _compare_heads(heads, session_with_heads, sample, unordered)
                box_differences.append(
                    validate_candidates(actual, *find_stable_candidates(pipeline, heads, sample))
                )
                head_errors.append(head_error)
            except ModelError as error:
                if (allowed_mismatches := allowed_mismatches - 1) >= 0:
                    continue
                raise ModelError(
                    f"The check failed on image {len(box_differences) + 1} of {len(samples)}, "
                    f"in a batch of {len(batch)}: {error}. The model was not written."
                ) from None
    return ExportCheck(
        images=len(box_differences),
        batch_sizes=batch_sizes,
        worst_head=_round_to_two_digits(max(head_errors)),
        boxes=sum(len(differences.box_errors) for differences in box_differences),
        worst_box_px=_round_to_two_digits(
            max(differences.box_errors.max(initial=0) for differences in box_differences)
        ),
        worst_score=_round_to_two_digits(
            max(differences.score_errors.max(initial=0) for differences in box_differences)
        ),
    )


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _iterate_batches(
    samples: Sequence[PreprocessedImage], batch_sizes: Sequence[int]
) -> Iterator[Sequence[PreprocessedImage]]:
    sizes = cycle(batch_sizes)
    for shape in dict.fromkeys(sample.shape for sample in samples):
        remaining = [sample for sample in samples if sample.shape == shape]
        while remaining:
            size = next(sizes)
            yield remaining[:size]
            remaining = remaining[size:]


def run_network(pipeline: Pipeline, sample: PreprocessedImage) -> Heads:
    heads: Heads = pipeline.network(pipeline.normalize_images(*pipeline.create_inputs(sample)))
    return heads


def _compare_heads(
    heads: Heads,
    session_with_heads: ort.InferenceSession,
    sample: PreprocessedImage,
    unordered: bool,
) -> float:
    max_error = 0.0
    outputs = session_with_heads.run(None, stack_inputs([sample]))[len(OUTPUTS) :]
    for (name, head), output in zip(heads.items(), outputs, strict=True):
        if not head.isfinite().all():
            raise ModelError(f"in PyTorch itself, the head {name} is NaN or infinite")
        if unordered:
            head, output = head.sort(1).values, np.sort(output, 1)
        error = float(np.abs(output - head.numpy()).max()) / max(float(head.abs().max()), 1e-6)
        if not error <= HEAD_TOLERANCE:
            raise ModelError(f"the head {name} differs from PyTorch's by {error:.2g} of its range")
        max_error = max(max_error, error)
    return max_error


def validate_candidates(
    actual: Candidates, expected: Candidates, min_score: float
) -> CandidateDifferences:
    """Raise ModelError unless every candidate over `min_score` has a match, both ways."""
    differences = compare_candidates(expected, actual, min_score)
    for side in (differences, compare_candidates(actual, expected, min_score)):
        if not side.is_matched.all():
            raise ModelError(
                f"{(~side.is_matched).sum()} of {len(side.is_matched)} boxes differ from "
                f"PyTorch's, by up to {side.box_errors.max():.3g} px and "
                f"{side.score_errors.max():.3g} in score"
            )
    return differences


def find_stable_candidates(
    pipeline: Pipeline, heads: Heads, sample: PreprocessedImage
) -> tuple[Candidates, float]:
    """Return PyTorch's candidates, and the score above which perturbation keeps them.

    On a heatmap plateau, or at rank K, rounding decides which candidates are selected.
    """
    inputs = pipeline.create_inputs(sample)

    def decode_perturbed(perturbations: Heads, sign: int) -> Candidates:
        maps = {
            name: HeadOutput(head + sign * perturbations.get(name, 0))
            for name, head in heads.items()
        }
        return Candidates(*(part[0].numpy() for part in pipeline.decode(maps, *inputs)))

    baseline = decode_perturbed({}, 0)
    cap = pipeline.network.candidate_limit
    # With a reported limit, the last row is not a box.
    last_row = -2 if cap and cap.kind == "reported" else -1
    max_unstable_score = float(baseline.scores[last_row])
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        perturbations = {
            name: torch.empty_like(head).uniform_(-1, 1, generator=generator)
            * (_ROUNDING_ERROR * head.abs().max())
            for name, head in heads.items()
        }
        for perturbed in (decode_perturbed(perturbations, 1), decode_perturbed(perturbations, -1)):
            for side in (
                compare_candidates(baseline, perturbed, max_unstable_score),
                compare_candidates(perturbed, baseline, max_unstable_score),
            ):
                max_unstable_score = float(
                    side.scores[~side.is_matched].max(initial=max_unstable_score)
                )
    return baseline, max_unstable_score * 1.001 + 1e-6
