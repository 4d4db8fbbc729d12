"""Export options: labels, input size and normalization."""

import cv2
import numpy as np
import pytest
import torch
from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

from peakbox import Client
from peakbox.card import Normalization
from peakbox.errors import BadParameter
from peakbox.label_sets import COCO
from peakbox.store.labels import read_labels
from peakbox_export.loading.loader import LoadedCheckpoint, load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.pipeline import Pipeline
from peakbox_models.registry import ARCHITECTURES
from tests.support.blobs import Blobs, draw_scene
from tests.support.boxes import assert_same_rows, candidates_to_rows, result_to_rows
from tests.support.exported import truncate_classes
from tests.support.server import run_peakbox, run_server
from tests.support.shared import generate_reference_weights, save_checkpoint

NAMES = ("hard hat", "Vest", "gilet à bandes")


@pytest.mark.parametrize(
    "text",
    [
        "hard hat\nVest\ngilet à bandes",
        "\ufeffhard hat \r\n\r\nVest\r\ngilet à bandes\r\n\r\n",
        "hard hat\rVest\rgilet à bandes",
        "hard hat, Vest, gilet à bandes\n",
        '"hard hat";"Vest";"gilet à bandes"\n',
        '"hard hat",,\nVest,,\n,,\ngilet à bandes,,\n',
        "# site classes\n0: hard hat\n2: gilet à bandes\n1: Vest\n",
        "1\thard hat\n2\tVest\n3\tgilet à bandes\n",
        "'hard hat', 'Vest', 'gilet à bandes'",
        '"hard hat", "Vest", "gilet à bandes"',
        "hard hat,0\nVest,1\ngilet à bandes,2",
        "nc: 3\nnames: [hard hat, Vest, gilet à bandes]",
        "names:\n  0: 'hard hat'\n  1: Vest\n  2: gilet à bandes",
        '["hard hat", "Vest", "gilet à bandes"]',
        '{"1": "Vest", "0": "hard hat", "2": "gilet à bandes"}',
    ],
)
def test_common_label_file_formats_are_parsed(text, tmp_path):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_labels(str(tmp_path / "names"), 3) == NAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"Classes\na\nb\nc", "has 4 .*'Classes'.*title"),
        (b"a\nb", "3 classes.* has 2"),
        (b"", "is empty"),
        ("a\nb\nc".encode("utf-16"), "UTF-8"),
        (b"[1, 2, 3]", "list of names"),
    ],
)
def test_ambiguous_label_file_is_rejected(data, message, tmp_path):
    (tmp_path / "names").write_bytes(data)
    with pytest.raises(BadParameter, match=message):
        read_labels(str(tmp_path / "names"), 3)


@pytest.mark.parametrize("names", [("1 euro", "2 euro", "3 euro"), ("zone 1", "zone 2", "zone 3")])
def test_numbers_within_label_names_are_kept(names, tmp_path):
    (tmp_path / "names").write_text("\n".join(names))
    assert read_labels(str(tmp_path / "names"), 3) == names


def build_card(arch="centernet_res_18", classes=3, **options):
    network = Blobs()
    network.num_classes = classes
    loaded = LoadedCheckpoint(network, arch, ARCHITECTURES[arch].defaults, "published", "")
    return build_draft_card(loaded, ExportOptions(**options))


def test_labels_default_to_class_indices():
    assert build_card().labels == ("0", "1", "2")


@pytest.mark.parametrize(
    ("arch", "count", "names", "channels"),
    [
        ("tv_fcos_r50", 4, NAMES, [1, 2, 3]),
        ("tv_fcos_r50", 3, NAMES, []),
        ("tv_fcos_r50", 91, COCO, "ids"),
        ("tv_ssd300", 90, COCO, "ids less one"),
    ],
)
def test_labels_may_skip_background_and_coco_id_gaps(arch, count, names, channels, tmp_path):
    (tmp_path / "names").write_text("\n".join(names), encoding="utf-8")
    if isinstance(channels, str):
        categories = FCOS_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        channels = [categories.index(name) - ("less" in channels) for name in names]
    card = build_card(arch, count, labels=str(tmp_path / "names"))
    assert (card.labels, list(card.class_channels)) == (names, channels)


def test_80_non_coco_labels_are_rejected_for_91_classes(tmp_path):
    (tmp_path / "names").write_text("\n".join(sorted(COCO)))
    with pytest.raises(BadParameter, match="91 classes"):
        build_card("tv_fcos_r50", 91, labels=str(tmp_path / "names"))


def test_unlabeled_classes_are_dropped_and_rest_renumbered():
    image = draw_scene(red=(0, 0, 9, 9), green=(20, 0, 29, 9), blue=(40, 0, 49, 9))
    pipeline = Pipeline(Blobs(), Normalization(), 3, class_channels=(1, 2))
    rows, _ = pipeline(torch.tensor(np.array(image))[None], torch.tensor([[0, 0, 256, 192]]))
    assert candidates_to_rows(rows)[:, [0, 5]].tolist() == [[20, 0], [40, 1]]


@pytest.mark.parametrize(
    ("options", "applies"),
    [
        ({}, True),
        ({"width": 320, "min_score": 0.5}, True),
        ({"width": 416}, False),
        ({"channels": "rgb"}, False),
    ],
)
def test_published_ap_drops_apply_only_to_measured_settings(options, applies):
    defaults = ARCHITECTURES["nanodet_m"].defaults
    published = "33b130575c416e147a06508d470a52fda1882dae65d10944e8318f814b3abeb4"
    for sha256, expected in ((published, applies), ("fine-tuned", False)):
        loaded = LoadedCheckpoint(Blobs(), "nanodet_m", defaults, "published", sha256)
        assert build_draft_card(loaded, ExportOptions(**options)).allows_bf16 == expected


def test_mean_and_std_accept_0_to_255_range():
    normalization = build_card(mean=(51, 102, 153), std=(1, 1, 255)).normalisation
    assert normalization.mean == pytest.approx((0.2, 0.4, 0.6))
    assert normalization.std == pytest.approx((1 / 255, 1 / 255, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 500}, "480 or 512"),
        ({"arch": "cornernet", "height": 480}, "383 or 511"),
        ({"mean": (104, 117, 123)}, "both --mean and --std"),
        ({"mean": (104, 117, 123), "std": (0.2, 0.2, 0.2)}, "both --mean and --std"),
        ({"std": (0, 1, 1)}, "above 0"),
        ({"labels": "coco"}, "3 classes.* has 80"),
        ({"precision": "fp16"}, "needs --images"),
        ({"resize": "crop"}, "letterbox"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(BadParameter, match=message):
        build_card(**options)


@pytest.mark.slow
@torch.no_grad()
def test_fine_tuned_centernet_is_served_with_custom_labels_size_and_mean(tmp_path):
    tensors = truncate_classes(generate_reference_weights("centernet_res_18"), 3)
    checkpoint = save_checkpoint("centernet_res_18", tmp_path / "site.pth", tensors)
    (tmp_path / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    bgr = np.random.default_rng(0).integers(0, 256, (640, 960, 3), np.uint8)

    process = run_peakbox(
        *("export", checkpoint, "-o", tmp_path / "site.onnx", "--labels", tmp_path / "names.txt"),
        *("--width", 480, "--height", 320, "--mean", 0.3, 0.5, 0.7, "--std", "0.2,0.25,0.3"),
        *("--top-k", 100),
    )
    assert process.returncode == 0, process.stderr
    with run_server(tmp_path / "site.onnx") as server, Client(server.url) as client:
        result = client.detect(cv2.imencode(".png", bgr)[1].tobytes(), min_score=0, iou=1)

    # Reference computation. At half size, CenterNet's warp samples every second pixel.
    x = (bgr[::2, ::2] / 255 - (0.3, 0.5, 0.7)) / (0.2, 0.25, 0.3)
    heads = load_checkpoint(checkpoint).network(torch.tensor(x).float().permute(2, 0, 1)[None])
    heat, size, offset = heads["hm"][0].sigmoid(), heads["wh"][0], heads["reg"][0]
    scores, cells = (heat * (heat == torch.max_pool2d(heat, 3, 1, 1))).flatten().topk(100)
    classes, ys, xs = torch.unravel_index(cells, heat.shape)
    centers, halves = (torch.stack([xs, ys]) + offset[:, ys, xs]).T, size[:, ys, xs].T / 2
    boxes = (torch.cat([centers - halves, centers + halves], 1) * 8).numpy().clip(0, (960, 640) * 2)
    expected = np.column_stack([boxes, scores, classes])[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    assert_same_rows(result_to_rows(result), expected)
    assert all(d.label == NAMES[d.class_id] for d in result.detections)
    for line in (
        "480 wide, 320 high  (option)",
        "bgr  (published)",
        "maximum difference from PyTorch",
        "No real image was run",
        "may run in bfloat16",
        "wide images can skip their padding",
    ):
        assert line in process.stderr
