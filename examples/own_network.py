"""Train a small network of your own with CenterNet's heads, export it, and run the model file.

Usage: python examples/own_network.py squares.onnx
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from peakbox import Detector
from peakbox_export import export_network

LABELS = ["red", "green", "blue"]
SIDE, STRIDE = 64, 4


class SquareFinder(nn.Module):
    """Any module works, if it returns the heads of a supported layout."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, stride in [(3, 2), (16, 2), (16, 1), (16, 1), (16, 1)]:
            layers += [nn.Conv2d(in_channels, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.hm = nn.Conv2d(16, len(LABELS), 1)
        self.wh = nn.Conv2d(16, 2, 1)
        self.reg = nn.Conv2d(16, 2, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.body(images)
        return {"hm": self.hm(features), "wh": self.wh(features), "reg": self.reg(features)}


def generate_image(label: int, left: int, top: int, side: int) -> Tensor:
    """Return a colored square on noise: RGB, from 0 to 1."""
    image = torch.rand(3, SIDE, SIDE) / 4
    image[label, top : top + side, left : left + side] = 1
    return image


def train_network(network: SquareFinder, steps: int = 300, batch_size: int = 16) -> None:
    optimizer = torch.optim.Adam(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=steps)
    rows = torch.arange(batch_size)
    for _ in range(steps):
        labels = torch.randint(3, [batch_size])
        corners, sides = torch.randint(44, [batch_size, 2]), torch.randint(10, 20, [batch_size, 1])
        squares = torch.column_stack([labels, corners, sides]).tolist()
        heads = network(torch.stack([generate_image(*square) for square in squares]))

        centers = (corners + sides / 2) / STRIDE
        x, y = centers.long().T
        heatmaps = torch.zeros_like(heads["hm"])
        heatmaps[rows, labels, y, x] = 1
        loss = (
            F.binary_cross_entropy_with_logits(heads["hm"], heatmaps, 100 + 500 * heatmaps)
            + F.l1_loss(heads["wh"][rows, :, y, x], sides.expand(-1, 2) / STRIDE)
            + F.l1_loss(heads["reg"][rows, :, y, x], centers % 1)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def main(output: str) -> None:
    torch.manual_seed(0)
    network = SquareFinder()
    train_network(network)

    export_network(
        network,
        output,
        layout="centernet",
        labels=LABELS,
        width=SIDE,
        height=SIDE,
        resize="stretch",
        mean=(0, 0, 0),
        std=(1, 1, 1),
    )

    pixels = (generate_image(1, left=30, top=10, side=16) * 255).byte().permute(1, 2, 0).numpy()
    with Detector(output) as detector:
        print(detector.detect(pixels).model_dump_json())


if __name__ == "__main__":
    main(sys.argv[1])
