"""Small random networks with other toolkits' output layouts, and their ONNX export."""

import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEIGHT, CLASSES = 96, 64, 3
STRIDES = (8, 16, 32)


class Pyramid(nn.Module):
    """A backbone with each op type into which an exporter bakes the batch size."""

    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 8, 4, 4)
        self.downs = nn.ModuleList(nn.Conv2d(8, 8, 3, 2, 1) for _ in STRIDES)
        self.out = nn.Conv2d(8, outputs, 1)
        for layer in (self.stem, *self.downs, self.out):
            nn.init.kaiming_normal_(layer.weight)
        self.eval()

    def compute_levels(self, x):
        x = F.silu(self.stem(x - 0.5))
        n, c, h, w = x.shape
        x = x.reshape(n * c // 2, 2, h * w).permute(1, 0, 2).reshape(2, -1, c // 2, h, w)
        x, maps = torch.cat([x[0], x[1]], 1), []
        for down in self.downs:
            x = F.silu(down(x))
            maps.append(x)
        maps[0] = maps[0] + F.interpolate(maps[1], size=maps[0].shape[2:])
        return [self.out(x) for x in maps]


def build_cell_grid(level):
    ys, xs = torch.meshgrid(*map(torch.arange, level.shape[2:]), indexing="ij")
    return torch.stack([xs, ys], 2).float()


class YoloV5(Pyramid):
    def __init__(self, anchors=3, with_maps=False):
        super().__init__(anchors * (5 + CLASSES))
        self.anchors, self.with_maps = anchors, with_maps

    def forward(self, x):
        tables, maps = [], []
        for level, stride in zip(self.compute_levels(x), STRIDES, strict=True):
            n, _, h, w = level.shape
            maps.append(level.view(n, self.anchors, -1, h, w).permute(0, 1, 3, 4, 2))
            xy, wh, scores = maps[-1].sigmoid().split([2, 2, 1 + CLASSES], 4)
            xy, wh = (2 * xy - 0.5 + build_cell_grid(level)) * stride, (2 * wh) ** 2 * 2 * stride
            tables.append(torch.cat([xy, wh, scores], 4).view(n, -1, 5 + CLASSES))
        return (torch.cat(tables, 1), *maps) if self.with_maps else torch.cat(tables, 1)


class YoloV8(Pyramid):
    def __init__(self, corners=False, transposed=False):
        super().__init__(16 + CLASSES)
        self.corners, self.transposed = corners, transposed

    def forward(self, x):
        tables = []
        for level, stride in zip(self.compute_levels(x), STRIDES, strict=True):
            bins, logits = level.view(level.shape[0], 16 + CLASSES, -1).split([16, CLASSES], 1)
            bins = bins.view(level.shape[0], 4, 4, -1).transpose(1, 2).softmax(1)
            before, after = F.conv2d(bins, torch.arange(4.0).view(1, 4, 1, 1))[:, 0].chunk(2, 1)
            points = build_cell_grid(level).view(-1, 2).T + 0.5
            start, end = (points - before) * stride, (points + after) * stride
            box = [start, end] if self.corners else [(start + end) / 2, end - start]
            tables.append(torch.cat([*box, logits.sigmoid()], 1))
        return torch.cat(tables, 2).transpose(1, 2) if self.transposed else torch.cat(tables, 2)


class CenterNet(Pyramid):
    """A CenterNet with stride 8."""

    def __init__(self, order=("hm", "wh", "reg"), sigmoid=False):
        super().__init__(CLASSES + 4)
        self.order, self.sigmoid = order, sigmoid

    def forward(self, x):
        hm, wh, reg = self.compute_levels(x)[0].split([CLASSES, 2, 2], 1)
        heads = {"hm": hm.sigmoid() if self.sigmoid else hm, "wh": wh.abs() + 1, "reg": reg}
        return {name: heads[name] for name in self.order}


def save_onnx(network, path, batch=1, opset=12, metadata=None, example=None, **options):
    """Export with the TorchScript exporter, as those toolkits do."""
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(batch, 3, HEIGHT, WIDTH) if example is None else example,)
        torch.onnx.export(
            network, example, path, input_names=["images"], opset_version=opset, dynamo=False,
            **options,
        )  # fmt: skip
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(v) for key, v in (metadata or {}).items()})
    onnx.save(model, path)
    return path
