"""Option parsing of `peakbox export`."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from peakbox.card import InputSpec, Resize
from peakbox.cli import app
from peakbox.cli.output import describe_card
from peakbox.errors import BadParameter
from peakbox_export import load
from peakbox_export.loading.loader import LoadedCheckpoint
from peakbox_export.options import build_draft_card
from peakbox_models.registry import ARCHITECTURES
from tests.export.labeled_images import create_labeled_dataset
from tests.support.blobs import CARD, Blobs


def parse_options(monkeypatch, *arguments):
    captured, command = [], import_module("peakbox.cli.export")
    monkeypatch.setattr(load, "load_source", lambda *_: SimpleNamespace(sha256=""))
    monkeypatch.setattr(command, "run_export", lambda _, options, __: captured.append(options))
    CliRunner().invoke(app, ["export", "a.pth", "-o", "a.onnx", *arguments], catch_exceptions=False)
    return captured[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--size 320", (320, 320, False)),
        ("--size Native", (None, None, True)),
        ("--size native --width 2560 --height 1440", (2560, 1440, True)),
    ],
)
def test_size_accepts_number_or_native(arguments, expected, monkeypatch):
    options = parse_options(monkeypatch, *arguments.split())
    assert (options.width, options.height, options.native) == expected


@pytest.mark.parametrize("arguments", ["640x480", "8", "5000", "320 --width 640"])
def test_invalid_size_is_rejected(arguments, monkeypatch):
    with pytest.raises(BadParameter, match="--width and --height"):
        parse_options(monkeypatch, "--size", *arguments.split())


def test_thresholds_and_annotations_are_passed_to_export(monkeypatch, tmp_path):
    create_labeled_dataset(tmp_path, 2)
    arguments = "--min-score", "0.45", "--iou", "0.7", "--annotations", str(tmp_path)
    options = parse_options(monkeypatch, *arguments)
    assert [len(sample.boxes) for sample in options.images.samples] == [3, 3]
    card = build_draft_card(
        LoadedCheckpoint(Blobs(), "", ARCHITECTURES["cornernet"].defaults, "", ""), options
    )
    assert (card.min_score, card.nms.iou, card.nms.kind) == (0.45, 0.7, "gaussian")


@pytest.mark.parametrize("mode", ["native", "short-side"])
def test_summary_lists_scales(mode):
    spec = InputSpec(width=512, height=512, resize=Resize(mode=mode), scales=(0.5, 1, 1.5))
    size = describe_card(CARD.model_copy(update={"input": spec}))["size"]
    assert size.endswith("; run at scales 0.5, 1, 1.5")
