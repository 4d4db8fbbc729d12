import pytest
import torch
from torch import nn

from peakbox.card import InputSpec, Resize
from peakbox_export.export import export_model
from peakbox_models.decoding.peaks import find_peaks
from peakbox_models.heads import Head, HeadOutput
from peakbox_models.network import Candidates, Network
from tests.support.blobs import CARD


class SmallHeatMap(Network):
    """A minimal network with a Winograd-eligible layer, peak picking and a sparse head."""

    num_classes = 3

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 128, 4, 4), nn.Hardsigmoid())
        self.wide = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())
        self.heat = nn.Conv2d(128, 3, 1)
        self.size = Head(128, 8, 2)

    def compute_heads(self, x):
        features = self.wide(self.stem(20 * x - 10))
        return {"heat": HeadOutput(features, self.heat), "size": HeadOutput(features, self.size)}

    def decode(self, maps, frame):
        peaks = find_peaks(10 * maps["heat"].compute_dense(), frame.top_k)
        centers = 4 * torch.stack([peaks.x, peaks.y], 2).float()
        half_sizes = 5 * maps["size"].compute_at(peaks.x, peaks.y).exp()
        boxes = torch.cat([centers - half_sizes, centers + half_sizes], 2)
        return Candidates(boxes, peaks.scores, peaks.classes)


def export_small_model(spec, path):
    torch.manual_seed(0)
    export_model(SmallHeatMap().eval(), CARD.model_copy(update={"input": spec, "top_k": 20}), path)
    return path


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Export a model that is large enough to be autotuned, unlike the blobs model."""
    spec = InputSpec(width=128, height=128, resize=Resize(mode="fit"))
    return export_small_model(spec, tmp_path_factory.mktemp("small") / "small.onnx")


@pytest.fixture(scope="session")
def dynamic_shape_model(tmp_path_factory):
    """Export the same network, with two shape buckets and a dynamic shape."""
    resize = Resize(mode="short-side", anchor="top-left", step=32)
    spec = InputSpec(width=320, height=128, resize=resize, common=((192, 128), (128, 192)))
    return export_small_model(spec, tmp_path_factory.mktemp("free") / "free.onnx")
