"""Draw docs/maps.jpg: the output maps of the networks that `benchmarks.cells` trains."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from benchmarks.cases import BCCD_DIRECTORY
from benchmarks.cell_runs import get_or_train_run
from benchmarks.smear import draw_smear
from peakbox import Detector
from peakbox.imaging.decode import DecodedImage
from peakbox.imaging.resize import preprocess_image
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.verify.check import Heads, run_network
from peakbox_models.pipeline import Pipeline

_COLORS = {"WBC": "tab:blue", "RBC": "tab:red", "Platelets": "tab:green"}
_ANCHOR_COUNT = 3

MapReader = Callable[[Heads], Tensor]


def _create_score_reader(name: str) -> MapReader:
    return lambda heads: heads[name][0].sigmoid().amax(0)


def _create_foreground_reader(name: str) -> MapReader:
    return lambda heads: (
        1 - heads[name][0].unflatten(0, (_ANCHOR_COUNT, -1)).softmax(1)[:, 0].amin(0)
    )


def _create_objectness_reader(name: str) -> MapReader:
    return lambda heads: heads[name][0].unflatten(0, (_ANCHOR_COUNT, -1))[:, 4].sigmoid().amax(0)


PANELS: dict[str, tuple[str, dict[str, MapReader]]] = {
    "cells-centernet": (
        "CenterNet",
        {"center heat": _create_score_reader("hm"), "width": lambda heads: heads["wh"][0, 0]},
    ),
    "cells-cornernet": (
        "CornerNet",
        {
            "top-left heat": _create_score_reader("tl_heat"),
            "bottom-right heat": _create_score_reader("br_heat"),
        },
    ),
    "fcos": (
        "FCOS",
        {
            "class, stride 8": _create_score_reader("cls3"),
            "centerness, stride 8": _create_score_reader("ctr3"),
        },
    ),
    "ssd": (
        "SSD",
        {f"best prior, stride {8 << i}": _create_foreground_reader(f"conf{i}") for i in (0, 2)},
    ),
    "yolo": (
        "YOLO",
        {f"objectness, stride {8 << i}": _create_objectness_reader(f"pred{i}") for i in (0, 2)},
    ),
}


@torch.no_grad()
def draw_row(row: list[Axes], name: str, directory: Path) -> None:
    run = get_or_train_run(name, BCCD_DIRECTORY, directory)
    pixels = draw_smear()
    family, panels = PANELS[name]
    with Detector(run.model, rewrite=False) as detector:
        card, detections = detector.card, detector.detect(pixels).detections
    image = preprocess_image(DecodedImage.from_pixels(pixels), card.input)
    pipeline = Pipeline(
        load_checkpoint(run.best_checkpoint).network, card.normalisation, card.top_k
    )
    heads, (x1, y1, x2, y2) = run_network(pipeline, image), image.transform.region
    for axes, (title, read) in zip(row, panels.items(), strict=False):
        values, extent = read(heads), (0, card.input.width, card.input.height, 0)
        axes.imshow(values, "magma", vmin=0, vmax=max(1, float(values.max())), extent=extent)
        axes.set(title=title, xlim=(x1, x2), ylim=(y2, y1))
    row[0].set_ylabel(family, fontsize=13)
    row[-1].set_title("boxes")
    row[-1].imshow(pixels)
    for detection in detections:
        left, top, right, bottom = detection.box
        color = _COLORS[detection.label]
        row[-1].add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, ec=color))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-directory", type=Path, default=Path("build/runs"))
    directory = parser.parse_args().output_directory
    figure = Figure(figsize=(9, 12.3), dpi=90, layout="constrained")
    rows = figure.subplots(len(PANELS), 3, subplot_kw={"xticks": [], "yticks": []})
    for name, row in zip(PANELS, rows, strict=True):
        draw_row(list(row), name, directory)
    figure.savefig("docs/maps.jpg", pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main()
