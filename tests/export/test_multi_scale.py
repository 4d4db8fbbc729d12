"""CornerNet and ExtremeNet, from `--multi-scale --flip` to a Detector's boxes.

The expected boxes come from a scalar reimplementation of the authors' test procedure.
"""

import itertools
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from peakbox import Detector
from peakbox_export.export import export_model
from peakbox_export.load import load_source
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.checkpoint_format import CheckpointInfo
from peakbox_models.families import cornernet, extremenet
from peakbox_models.heads import HeadOutput
from peakbox_models.network import Network
from peakbox_models.registry import ARCHITECTURES
from tests.support.boxes import assert_same_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback

pytestmark = pytest.mark.slow

MEAN = np.array([0.40789654, 0.44719302, 0.47026115])  # of blue, green and red
STD = np.array([0.28863828, 0.27408164, 0.27809835])
MIN_SCORE = 0.15


class EdgeFilterNetwork(Network):
    """Fixed edge filters as heads. The classes are green and red; blue is the embedding."""

    num_classes = 2
    candidate_limit = cornernet.REPORTED_LIMIT

    def __init__(self, get_width):
        super().__init__()
        self.shrink = torch.nn.Conv2d(3, 3, 7, 4, 3, groups=3, bias=False)
        torch.nn.init.constant_(self.shrink.weight, 0.28 / 49)

    def compute_intensities(self, x):
        """Return blue, green and red at stride 4, in a range of about 0 to 1."""
        return self.shrink(x + x.new_tensor((MEAN / STD).tolist()).view(3, 1, 1))

    def compute_heatmap(self, levels, kernel, gain):
        weights = levels.new_tensor([[kernel]] * 2) * gain
        return HeadOutput(F.conv2d(levels[:, 1:], weights, padding=1, groups=2) - 6)


class CornerNetwork(EdgeFilterNetwork):
    def compute_heads(self, x):
        levels = self.compute_intensities(x)
        tags, offsets = (
            HeadOutput(4 * F.max_pool2d(levels[:, :1], 3, 1, 1)),
            HeadOutput(levels[:, 1:]),
        )
        return {
            "tl_heat": self.compute_heatmap(levels, [[-1, 0, -1], [0, 0, 0], [-1, 0, 1]], 11),
            "br_heat": self.compute_heatmap(levels, [[1, 0, -1], [0, 0, 0], [-1, 0, -1]], 11),
            **{"tl_tag": tags, "br_tag": tags, "tl_off": offsets, "br_off": offsets},
        }

    def decode(self, maps, context):
        return cornernet.decode_heads(maps, context, corner_count=100)


class ExtremePointNetwork(EdgeFilterNetwork):
    def compute_heads(self, x):
        levels = self.compute_intensities(x)
        top = np.array([[0, -1, 0], [0, 0, 0], [0, 1, 0]])
        kernels = {"t": top, "b": -top, "l": top.T, "r": -top.T, "ct": np.ones((3, 3)) / 8}
        maps = {
            f"{name}_heat": self.compute_heatmap(levels, k.tolist(), 7.5)
            for name, k in kernels.items()
        }
        return maps | {f"{side}_off": HeadOutput(levels[:, 1:]) for side in "tlbr"}

    def decode(self, maps, context):
        return extremenet.decode_heads(maps, context)


NETWORKS = {"cornernet": CornerNetwork, "extremenet": ExtremePointNetwork}


@pytest.fixture(scope="module", params=NETWORKS)
def model(request, tmp_path_factory):
    """Export the architecture, with edge filters in place of its hourglass."""
    name, directory = request.param, tmp_path_factory.mktemp("multi_scale")
    architecture = replace(ARCHITECTURES[name], build=NETWORKS[name], is_stacked=False)
    defaults, options = architecture.defaults, ExportOptions(multi_scale=True, flip=True)
    info = CheckpointInfo(
        architecture=name,
        settings={},
        labels=("green", "red"),
        input=defaults.input,
        normalisation=defaults.normalization,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, name, architecture)
        torch.save(info.build_checkpoint(NETWORKS[name](None).state_dict()), directory / "edges.pt")
        loaded = load_source(str(directory / "edges.pt"), None, None, options)
    export_model(loaded.network, build_draft_card(loaded, options), directory / f"{name}.onnx")
    return directory / f"{name}.onnx"


@pytest.fixture(scope="module")
def detector(model):
    with Detector(model, device="cpu", rewrite=False) as detector:
        yield detector


def create_image(width, height, boxes):
    """Return a BGR image of colored boxes, with noise that prevents score ties."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for (x1, y1, x2, y2), color in boxes:
        pixels[y1:y2, x1:x2] = color
    return pixels + np.random.default_rng(0).integers(0, 24, pixels.shape, np.uint8)


def find_peaks(heat, count):
    """Return (score, class, x, y) of the top `count` 3x3 local maxima."""
    heat = heat * (heat == F.max_pool2d(heat, 3, 1, 1))
    scores, indices = heat.flatten().topk(count)
    classes, ys, xs = (part.tolist() for part in torch.unravel_index(indices, heat.shape))
    return list(zip(scores.tolist(), classes, xs, ys, strict=True))


def pair_corners(heads):
    def find_corners(name):
        offsets, tags = heads[f"{name}_off"].tolist(), heads[f"{name}_tag"].tolist()
        return [
            (score, label, x + offsets[0][y][x], y + offsets[1][y][x], tags[0][y][x])
            for score, label, x, y in find_peaks(heads[f"{name}_heat"].sigmoid(), 100)
        ]

    for first, second in itertools.product(find_corners("tl"), find_corners("br")):
        (score_1, label_1, x1, y1, tag_1), (score_2, label_2, x2, y2, tag_2) = first, second
        if label_1 == label_2 and abs(tag_1 - tag_2) <= 0.5 and x1 <= x2 and y1 <= y2:
            yield [x1, y1, x2, y2, (score_1 + score_2) / 2, label_1]


def aggregate_edges(heat, axis):
    """Add to each cell 0.1 of the monotonically decreasing cells along `axis`, both ways."""
    lines = heat.movedim(axis, 0)
    from_before, from_after = lines.clone(), lines.clone()
    for i in range(1, len(lines)):
        from_before[i] += from_before[i - 1] * (lines[i] >= lines[i - 1])
        from_after[-1 - i] += from_after[-i] * (lines[-1 - i] >= lines[-i])
    return (lines + 0.1 * (from_before + from_after - 2 * lines)).movedim(0, axis)


def group_extreme_points(heads):
    def find_points(side, axis):
        peaks_found = find_peaks(aggregate_edges(heads[f"{side}_heat"].sigmoid(), axis), 40)
        return [point for point in peaks_found if point[0] >= 0.1]

    centers = heads["ct_heat"].sigmoid().tolist()
    offsets = {side: heads[f"{side}_off"].tolist() for side in "tlbr"}
    for group in itertools.product(
        find_points("t", 2), find_points("l", 1), find_points("b", 2), find_points("r", 1)
    ):
        scores, labels, xs, ys = zip(*group, strict=True)
        (tx, lx, bx, rx), (ty, ly, by, ry) = xs, ys
        center = centers[labels[0]][(ty + by) // 2][(lx + rx) // 2]
        in_order = (lx, ty, rx, by) == (min(xs), min(ys), max(xs), max(ys))
        if len(set(labels)) == 1 and in_order and center >= 0.1:
            x1, x2 = lx + offsets["l"][0][ly][lx], rx + offsets["r"][0][ry][rx]
            y1, y2 = ty + offsets["t"][1][ty][tx], by + offsets["b"][1][by][bx]
            total = sum(min(score, 1) for score in scores) + 2 * center
            yield [x1, y1, x2, y2, total / 6, labels[0]]


@torch.no_grad()
def detect_at_scale(network, decode, image, scale):
    """Yield the detections of the image and its flipped copy, in image pixels."""
    height, width = int(image.shape[0] * scale), int(image.shape[1] * scale)
    canvas = np.zeros((height | 127, width | 127, 3))
    top, left = len(canvas) // 2 - height // 2, canvas.shape[1] // 2 - width // 2
    canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
    x = torch.tensor((canvas / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
    cells = (np.array(canvas.shape[1::-1]) + 1) // 4

    for mirrored in (False, True):
        heads = {name: head[0] for name, head in network(x.flip(3) if mirrored else x).items()}
        best = sorted(decode(heads), key=lambda row: -row[4])[:1000]
        for x1, y1, x2, y2, score, label in best:
            start, end = (cells[0] - x2, cells[0] - x1) if mirrored else (x1, x2)
            corners = np.array([(start, y1), (end, y2)]) / cells * canvas.shape[1::-1] - (left, top)
            yield [*(corners.clip(0, (width, height)) / scale).flatten(), score, label]


def apply_soft_nms(rows, merge_power):
    """Apply Gaussian soft NMS to one class, merging by box score, not corner scores."""
    pending = [[row[4], row] for row in rows]  # each with its decayed score
    while pending:
        pending.sort(key=lambda entry: entry[0])
        score, best = pending.pop()
        if score < MIN_SCORE:
            return
        boxes, weights = [best[:4]], [best[4]]
        for entry in pending:
            row = entry[1]
            width = min(best[2], row[2]) - max(best[0], row[0]) + 1
            height = min(best[3], row[3]) - max(best[1], row[1]) + 1
            if width > 0 and height > 0:
                areas = sum((x2 - x1 + 1) * (y2 - y1 + 1) for x1, y1, x2, y2, *_ in (best, row))
                factor = math.exp(-((width * height / (areas - width * height)) ** 2) / 0.5)
                entry[0] *= factor
                if merge_power:
                    boxes.append(row[:4])
                    weights.append(row[4] * (1 - factor) ** merge_power)
        pending = [entry for entry in pending if entry[0] >= 0.001]
        yield [*np.average(boxes, 0, weights), score, best[5]]


def test_detections_match_reference_procedure(detector):
    name = detector.info.name
    boxes = [
        ((14, 12, 42, 38), (80, 200, 0)),
        ((50, 44, 78, 72), (150, 215, 0)),
        ((88, 14, 126, 50), (220, 0, 210)),
    ]
    image = create_image(140, 88, boxes)
    decode, merge_power = (pair_corners, 10) if name == "cornernet" else (group_extreme_points, 0)
    rows = [
        row
        for scale in (0.5, 0.75, 1, 1.25, 1.5)
        for row in detect_at_scale(NETWORKS[name](None), decode, image, scale)
    ]
    expected = [
        row
        for label in (0, 1)
        for row in apply_soft_nms([row for row in rows if row[5] == label], merge_power)
    ]

    result = detector.detect(image[..., ::-1].copy(), min_score=MIN_SCORE)

    assert_same_rows(result_to_rows(result), np.array(expected), px=0.05, score=1e-3)
    for box, _ in boxes:
        assert np.abs(result_to_rows(result)[:, :4] - box).max(1).min() < 8
    assert not result.notes


def test_exceeding_candidate_limit_adds_note(detector):
    starts = itertools.product(range(8, 368, 18), repeat=2)
    image = create_image(376, 376, [((x, y, x + 10, y + 10), (0, 230, 0)) for x, y in starts])
    (note,) = detector.detect(image[..., ::-1].copy(), min_score=0.3).notes
    assert "boxes may be missing" in note


def test_every_node_has_a_cuda_kernel(model, mock_cuda):
    assert_no_cpu_fallback(mock_cuda, model)
