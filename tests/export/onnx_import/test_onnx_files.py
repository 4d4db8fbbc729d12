"""Importing ONNX files that other tools exported."""

import json

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert, nms

from peakbox import Client
from peakbox.errors import PeakboxError
from peakbox.label_sets import COCO, COCO_IDS
from peakbox.store.model_file import read_model_file
from peakbox_export.export import export_model
from peakbox_export.onnx_import.onnx_runner import OnnxFunction
from tests.export.onnx_import.helpers import (
    assert_openvino_runs,
    decode_rows,
    detect_image,
    export_source,
    load_network_and_card,
    load_with_options,
)
from tests.support.boxes import assert_same_rows, result_to_rows
from tests.support.mock_cuda import assert_no_cpu_fallback
from tests.support.other_toolkits import HEIGHT, WIDTH, CenterNet, YoloV5, YoloV8, save_onnx
from tests.support.server import run_peakbox, run_server
from tests.support.shared import REPOSITORY, get_test_data_path

NAMES = {0: "hard hat", 1: "worker's vest", 2: "gilet à bandes"}
DYNAMIC_AXES = {"dynamic_axes": {"images": {0: "batch", 2: "height", 3: "width"}}}
IMAGE = np.random.default_rng(0).integers(0, 256, (96, 192, 3), np.uint8)


@torch.no_grad()
def compute_expected_yolo_rows(network, iou):
    """Return reference detections for IMAGE, halved and padded with 8 gray rows per side."""
    padded = np.pad(cv2.resize(IMAGE, (96, 48)), [(8, 8), (0, 0), (0, 0)], constant_values=114)
    output = network(torch.tensor(padded).permute(2, 0, 1)[None] / 255)
    if isinstance(network, YoloV8):
        table = output[0].T
        scores, classes = table[:, 4:].max(1)
    else:
        table = output[0][0]
        scores, classes = (table[:, 5:] * table[:, 4:5]).max(1)
    boxes = (box_convert(table[:, :4], "cxcywh", "xyxy") - torch.tensor([0, 8, 0, 8])) * 2
    clipped = boxes.numpy().clip(0, (192, 96) * 2)
    visible = torch.tensor((clipped[:, 2:] > clipped[:, :2]).all(1))
    kept = batched_nms(boxes, scores * visible, classes, iou)
    rows = np.column_stack([clipped, scores * visible, classes])[kept]
    return rows[rows[:, 4] >= 0.3]


@pytest.mark.parametrize(
    ("network", "iou", "save_options"),
    [
        (YoloV5(with_maps=True), 0.45, {"batch": 3, "output_names": ["boxes", "scores"]}),
        pytest.param(YoloV8(), 0.7, {"opset": 20}, marks=pytest.mark.slow),
        pytest.param(YoloV8(), 0.7, {"opset": 17, **DYNAMIC_AXES}, marks=pytest.mark.slow),
    ],
    ids=["yolov5 with a batch of 3", "yolov8", "yolov8 of any size"],
)
def test_ultralytics_layouts_return_expected_boxes_and_labels(
    network, iou, save_options, tmp_path, mock_cuda
):
    metadata = {"task": "detect", "imgsz": [HEIGHT, WIDTH], "names": NAMES}
    source = save_onnx(network, tmp_path / "best.onnx", metadata=metadata, **save_options)
    # PyTorch's dynamo exporter stores the weights as external data.
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="best.onnx.data")

    model = export_source(source, tmp_path / "site.onnx")
    (tmp_path / "best.onnx.data").unlink()

    result = detect_image(model, IMAGE)
    assert_same_rows(result_to_rows(result), compute_expected_yolo_rows(network, iou), px=0.02)
    assert all(detection.label == NAMES[detection.class_id] for detection in result.detections)
    onnx.checker.check_model(model, full_check=True)
    assert str(REPOSITORY).encode() not in model.read_bytes()
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, read_model_file(model).card)


@pytest.mark.parametrize(
    ("order", "sigmoid", "names", "arch"),
    [
        (("reg", "hm", "wh"), False, ["offset", "Heatmap", "wh"], None),
        pytest.param(
            ("hm", "reg", "wh"), True, None, "centernet_reg_first", marks=pytest.mark.slow
        ),
    ],
)
@torch.no_grad()
def test_raw_centernet_heads_are_decoded(order, sigmoid, names, arch, tmp_path, mock_cuda):
    source = save_onnx(CenterNet(order, sigmoid), tmp_path / "c.onnx", opset=11, output_names=names)
    pixels = IMAGE[:HEIGHT, :WIDTH]

    options = {"mean": (0, 0, 0), "std": (1, 1, 1), "top_k": 10, "outputs": "sizes=plain"}
    model = export_source(source, tmp_path / "m.onnx", arch, **options)

    bgr = torch.tensor(pixels).flip(2).permute(2, 0, 1)[None] / 255
    heatmap, size, offset = (head[0] for head in CenterNet(sigmoid=True)(bgr).values())
    scores, cells = (heatmap * (heatmap == torch.max_pool2d(heatmap, 3, 1, 1))).flatten().topk(10)
    classes, ys, xs = torch.unravel_index(cells, heatmap.shape)
    centers, half_sizes = (torch.stack([xs, ys]) + offset[:, ys, xs]).T, size[:, ys, xs].T / 2
    boxes = (
        (torch.cat([centers - half_sizes, centers + half_sizes], 1) * 8)
        .numpy()
        .clip(0, (96, 64) * 2)
    )
    expected = np.column_stack([boxes, scores, classes])[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    assert_same_rows(result_to_rows(detect_image(model, pixels, min_score=0, iou=1)), expected)
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, read_model_file(model).card)


class AmbiguousCenterNet(CenterNet):
    """Either two-channel output could be the sizes."""

    def forward(self, x):
        hm, wh, reg = super().forward(x).values()
        return hm, 9 * wh, 9 * reg


@pytest.mark.parametrize(
    ("network", "choices"),
    [
        (YoloV5(anchors=1), {"yolox_decoded": 3, "yolov5": 3, "yolov8": 4}),
        (YoloV8(transposed=True), {"yolox_decoded": 2, "yolov5": 2, "yolov8": 3}),
        (AmbiguousCenterNet(), {"centernet": 3, "centernet_reg_first": 3}),
    ],
)
def test_ambiguous_layout_requires_arch(network, choices, tmp_path):
    source = save_onnx(network, tmp_path / "m.onnx")
    with pytest.raises(PeakboxError, match="(?s)--arch.*" + ":.*".join(choices)):
        load_network_and_card(source)
    assert {arch: len(load_network_and_card(source, arch)[1].labels) for arch in choices} == choices


class OutputTransform(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.network, self.function = YoloV8(), function

    def forward(self, x):
        return self.function(self.network(x))


class InputTransform(OutputTransform):
    def forward(self, x):
        return self.network(self.function(x))


@pytest.mark.parametrize(
    ("network", "save_options", "options", "expected_error"),
    [
        (YoloV8(corners=True), {}, {}, r"(?s)--outputs.*images: float32 \[1, 3, 64, 96\].*126\]"),
        (OutputTransform(lambda table: table / WIDTH), {}, {}, "fit no layout"),
        (OutputTransform(lambda table: (table, table * 2)), {}, {}, "fit no layout"),
        (
            OutputTransform(lambda table: torch.cat([table, table[:, :2]], 1)),
            {},
            {},
            "fit no layout",
        ),
        (OutputTransform(lambda table: table / 0), {}, {}, "NaN or infinite"),
        (
            OutputTransform(lambda table: table + (table - table.mean(0)).abs()),
            {"batch": 2},
            {},
            "at batch size 2 only",
        ),
        (
            OutputTransform(lambda table: table[0]),
            {},
            {},
            "No output has the batch as its first axis",
        ),
        (YoloV8(), {}, {"arch": "yolox"}, "They fit yolov8"),
        (YoloV8(), {}, {"arch": "yolo11"}, "The layouts are .*yolov8"),
        (YoloV8(), {}, {"width": 128}, "96"),
        (YoloV8(), DYNAMIC_AXES, {}, "--size"),
        (YoloV8(), DYNAMIC_AXES, {"width": 2, "height": 2}, "cannot run on an input of 2x2"),
        (YoloV8(), {"metadata": {"task": "obb"}}, {}, "task 'obb'"),
        (YoloV8(), {"metadata": {"names": ["a", "b"]}}, {}, "3 classes.*--labels"),
        (YoloV8(), {"metadata": {"names": "print('run')"}}, {}, "not a list.*--labels"),
    ],
)
def test_unsupported_file_is_rejected_with_cause(
    network, save_options, options, expected_error, tmp_path
):
    with pytest.raises(PeakboxError, match=expected_error):
        load_network_and_card(save_onnx(network, tmp_path / "m.onnx", **save_options), **options)


@pytest.mark.parametrize(
    "names", [NAMES, list(NAMES.values()), json.dumps(dict(reversed(NAMES.items())))]
)
def test_names_metadata_is_parsed_in_each_format(names, tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx", metadata={"names": names})
    assert load_network_and_card(source)[1].labels == tuple(NAMES.values())


def test_invalid_files_and_inputs_are_rejected(tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx")
    source.write_bytes(source.read_bytes()[:500])
    with pytest.raises(PeakboxError, match="truncated"):
        load_network_and_card(source)
    with pytest.raises(PeakboxError, match="Peakbox model already"):
        load_network_and_card(REPOSITORY / "tests/stored/format-1.onnx")
    with pytest.raises(PeakboxError, match=r"(?s)must be float32.*images: float64"):
        load_network_and_card(
            save_onnx(
                InputTransform(lambda x: x.float()),
                source,
                example=torch.zeros(1, 3, 64, 96).double(),
            )
        )
    with pytest.raises(PeakboxError, match="takes 4 channels"):
        load_network_and_card(
            save_onnx(InputTransform(lambda x: x[:, :3]), source, example=torch.zeros(1, 4, 64, 96))
        )


@pytest.mark.parametrize("channels", ["rgb", pytest.param("bgr", marks=pytest.mark.slow)])
def test_single_channel_graph_receives_grayscale(channels, tmp_path):
    network = InputTransform(lambda x: x.expand(-1, 3, -1, -1))
    source = save_onnx(network, tmp_path / "m.onnx", example=torch.zeros(1, 1, HEIGHT, WIDTH))
    model = export_source(source, tmp_path / "gray.onnx", channels=channels)

    # OpenCV rounds grayscale to integers, so these colors have integer luma.
    palette = np.array([[255, 0, 191], [0, 255, 196], [40, 10, 255], [77, 77, 77]], np.uint8)
    colors = palette[IMAGE[:HEIGHT, :WIDTH, 0] % 4]
    gray = cv2.cvtColor(colors, cv2.COLOR_RGB2GRAY)
    with torch.no_grad():
        scores = network(torch.tensor(gray)[None, None] / 255)[0, 4:]
    detection = detect_image(model, colors).detections[0]
    assert detection.score == pytest.approx(float(scores.max()), abs=1e-3)


@pytest.mark.slow
def test_uint8_nhwc_graph_receives_raw_pixels(tmp_path):
    network = InputTransform(lambda x: x.permute(0, 3, 1, 2) / 255)
    example = torch.zeros(1, HEIGHT, WIDTH, 3, dtype=torch.uint8)
    model = export_source(
        save_onnx(network, tmp_path / "m.onnx", example=example), tmp_path / "b.onnx"
    )
    assert_same_rows(
        result_to_rows(detect_image(model, IMAGE)),
        compute_expected_yolo_rows(YoloV8(), 0.7),
        px=0.02,
    )


@pytest.mark.parametrize(("metadata", "score_factor"), [({}, 1), ({"stride": 32}, 0.5)])
def test_single_class_yolov7_score_is_objectness(metadata, score_factor, tmp_path):
    class OneClass(YoloV5):
        def forward(self, x):
            table = super().forward(x)
            return torch.cat([table[..., :5], table[..., 5:6] * 0 + 0.5], 2)

    loaded = load_with_options(save_onnx(OneClass(), tmp_path / "m.onnx", metadata=metadata))
    x = torch.rand(1, 3, HEIGHT, WIDTH)
    objectness = OneClass()(x)[0, :, 4].detach().topk(20).values
    assert decode_rows(loaded.network, x)[:, 4] == pytest.approx(
        objectness * score_factor, abs=1e-5
    )
    assert any("YOLOv7 has it" in assumption for assumption in loaded.assumptions) == (
        score_factor == 1
    )


def test_ultraface_raw_offsets_match_decoded_file(tmp_path):
    source = get_test_data_path("data/weights/ultraface-ssd/version-slim-320.onnx")
    raw = ir.load(source)
    # Find the Concat of the four levels' deltas, before they are applied to the priors.
    offsets = [n.outputs[0] for n in raw.graph if n.op_type == "Concat" and len(n.inputs) == 4]
    (joined,) = (value for value in offsets if value.consumers()[0].op_type == "Slice")
    raw.graph.outputs[1].name = "decoded"
    joined.name, joined.type = "boxes", raw.graph.outputs[1].type
    raw.graph.outputs[1] = joined
    ir.save(raw, tmp_path / "raw.onnx")
    x = torch.rand(1, 3, 240, 320, generator=torch.Generator().manual_seed(0))

    rows = decode_rows(load_network_and_card(tmp_path / "raw.onnx")[0], x, top_k=500)

    assert_same_rows(rows, decode_rows(load_network_and_card(source)[0], x, top_k=500), px=0.02)


def test_offsets_from_unknown_priors_are_rejected(tmp_path):
    network = OutputTransform(
        lambda t: (t[:, 4:].transpose(1, 2).softmax(2), t[:, :4].transpose(1, 2).sin())
    )
    with pytest.raises(PeakboxError, match=r"fit no layout.*--outputs"):
        load_network_and_card(
            save_onnx(network, tmp_path / "m.onnx", output_names=["scores", "boxes"])
        )


@pytest.mark.parametrize("across_classes", [False, True])
def test_embedded_nms_is_removed_and_its_settings_are_kept(across_classes, tmp_path):
    def apply_nms(table):
        scores, classes = table[0, 4:].max(0)
        confident = scores > 0.35
        boxes = box_convert(table[0, :4].T, "cxcywh", "xyxy")[confident]
        offset_boxes = boxes if across_classes else boxes + 1000 * classes[confident][:, None]
        return boxes[nms(offset_boxes, scores[confident], 0.55)]

    network, card = load_network_and_card(
        save_onnx(OutputTransform(apply_nms), tmp_path / "m.onnx")
    )

    assert (card.min_score, card.nms.iou, card.nms.across_classes) == (0.35, 0.55, across_classes)
    x = torch.rand(1, 3, HEIGHT, WIDTH)
    baseline, _ = load_network_and_card(save_onnx(YoloV8(), tmp_path / "plain.onnx"))
    assert_same_rows(decode_rows(network, x), decode_rows(baseline, x))


@pytest.mark.parametrize(("spacing", "across_classes"), [(640, False), (0, True)])
def test_yolov7_end_to_end_nms_is_removed(spacing, across_classes, tmp_path):
    class EndToEnd(YoloV5):
        def forward(self, x):
            table = super().forward(x)[0]
            boxes = box_convert(table[:, :4], "cxcywh", "xyxy")
            scores, classes = (table[:, 5:] * table[:, 4:5]).max(1, keepdim=True)
            return boxes[nms(boxes + classes.float() * spacing, scores[:, 0], 0.65)]

    _, card = load_network_and_card(save_onnx(EndToEnd(), tmp_path / "m.onnx"))

    assert (card.architecture, card.nms.iou) == ("yolov5", 0.65)
    assert card.nms.across_classes == across_classes


@pytest.mark.parametrize("arch", ["yolox", "yolox_decoded"])
def test_yolox_reports_only_best_class(arch, tmp_path):
    class Raw(YoloV5):
        def forward(self, x):
            rows = torch.cat([level.flatten(2) for level in self.compute_levels(x)], 2).transpose(
                1, 2
            )
            return torch.cat([rows[..., :4], rows[..., 4:].sigmoid()], 2)

    network = (Raw if arch == "yolox" else YoloV5)(anchors=1)
    imported, _ = load_network_and_card(save_onnx(network, tmp_path / "m.onnx"), arch)

    x = torch.rand(1, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
    table = network(x)[0].detach()
    best, classes = table[:, 5:].max(1)
    scores, order = (table[:, 4] * best).sort(descending=True)
    expected = np.column_stack([scores, classes[order]])
    np.testing.assert_allclose(decode_rows(imported, x, 999)[:, 4:], expected, atol=1e-5)


def test_rtdetr_category_ids_can_start_at_1(tmp_path):
    def to_rtdetr_outputs(table):
        scores, pairs = table[:, 4:].transpose(1, 2).flatten(1).topk(100)
        rows, boxes = pairs // 3, box_convert(table[:, :4].transpose(1, 2), "cxcywh", "xyxy")
        return pairs - rows * 3, boxes.gather(1, rows[..., None].repeat(1, 1, 4)), scores

    names = ["labels", "boxes", "scores"]
    source = save_onnx(
        OutputTransform(to_rtdetr_outputs), tmp_path / "m.onnx", opset=16, output_names=names
    )
    assert 'add --outputs "background=first"' in load_with_options(source).assumptions[0]
    (tmp_path / "names.txt").write_text("bolt\nnut", "utf-8")

    network, card = load_network_and_card(
        source, labels=str(tmp_path / "names.txt"), outputs="background=first"
    )

    x = torch.rand(1, 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
    ids, boxes, scores = (part[0].detach() for part in OutputTransform(to_rtdetr_outputs)(x))
    rows = decode_rows(network, x, 100)
    assert_same_rows(rows[rows[:, 4] > 0], np.column_stack([boxes, scores, ids - 1])[ids > 0])
    assert (card.labels, card.cap.kind) == (("bolt", "nut"), "queries")


def test_older_ultralytics_rtdetr_is_recognized_by_metadata(tmp_path):
    queries = OutputTransform(
        lambda table: torch.cat([table[:, :4] / 200, table[:, 4:]], 1).transpose(1, 2).abs()
    )
    metadata = {"author": "Ultralytics", "names": NAMES}
    network, card = load_network_and_card(
        save_onnx(queries, tmp_path / "m.onnx", metadata=metadata)
    )

    x = torch.rand(1, 3, HEIGHT, WIDTH)
    rows = queries(x)[0].detach()
    boxes = box_convert(rows[:, :4], "cxcywh", "xyxy") * torch.tensor([WIDTH, HEIGHT] * 2)
    assert_same_rows(decode_rows(network, x, 999), np.column_stack([boxes, *rows[:, 4:].max(1)]))
    assert (card.architecture, card.input.resize.mode) == ("ultralytics_rtdetr", "stretch")


def save_rfdetr(path, channel_count, **metadata_fields):
    def to_rfdetr_outputs(table):
        rows = table.transpose(1, 2)
        return rows[..., :4].sigmoid(), rows[..., :1].repeat(1, 1, channel_count)

    defaults = {"task": "detect", "means": [0.1, 0.2, 0.3], "stds": [0.4, 0.5, 0.6]}
    defaults |= {"num_classes": channel_count - 1, "class_id_to_name": {0: "a"}}
    metadata = (
        {"rfdetr_inference": json.dumps(defaults | metadata_fields)} if metadata_fields else None
    )
    return save_onnx(
        OutputTransform(to_rfdetr_outputs), path, output_names=["dets", "labels"], metadata=metadata
    )


@pytest.mark.parametrize(("labels", "count", "first"), [(None, 91, ()), ("coco", 80, (1, 2))])
def test_rfdetr_91_channels_map_to_coco_ids(labels, count, first, tmp_path):
    card = load_network_and_card(save_rfdetr(tmp_path / "m.onnx", 91), labels=labels)[1]
    assert (len(card.labels), card.class_channels[:2]) == (count, first)


@pytest.mark.parametrize(
    ("channel_count", "names", "expected_labels", "expected_channels"),
    [
        (3, {0: "a", 1: "b"}, ("a", "b"), ()),
        (3, {0: "a", 1: "b", 2: "c"}, ("a", "b", "c"), ()),
        (3, dict(enumerate(COCO)), ("0", "1"), ()),
        (91, {0: "a"}, ("a", *map(str, range(1, 90))), ()),
        (91, dict(zip(COCO_IDS, COCO, strict=True)), COCO, COCO_IDS),
    ],
)
def test_rfdetr_metadata_sets_labels(
    channel_count, names, expected_labels, expected_channels, tmp_path
):
    card = load_network_and_card(
        save_rfdetr(tmp_path / "m.onnx", channel_count, class_id_to_name=names)
    )[1]
    assert (card.labels, card.class_channels) == (tuple(expected_labels), tuple(expected_channels))


def test_rfdetr_without_metadata_requires_background_position(tmp_path):
    source, labels = save_rfdetr(tmp_path / "m.onnx", 3), tmp_path / "names.txt"
    labels.write_text("cat\ndog\n")
    with pytest.raises(PeakboxError, match=r"background=last.*background=first"):
        load_network_and_card(source, labels=str(labels))
    network, card = load_network_and_card(source, labels=str(labels), outputs="background=first")
    assert (card.labels, network.decoder.spec.background) == (("cat", "dog"), "first")


def test_rfdetr_metadata_sets_preprocessing(tmp_path):
    loaded = load_with_options(save_rfdetr(tmp_path / "m.onnx", 2, resize_antialias=True))
    normalization = loaded.defaults.normalization
    assert (normalization.mean, normalization.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    assert loaded.defaults.input.resize.filter == "antialias"
    assert "--mean" not in " ".join(loaded.assumptions)


@pytest.mark.parametrize(
    ("metadata_fields", "expected_error"),
    [({"task": "segment"}, "'segment'"), ({"stds": [0]}, "invalid: stds")],
)
def test_invalid_rfdetr_metadata_is_rejected(metadata_fields, expected_error, tmp_path):
    with pytest.raises(PeakboxError, match=expected_error):
        load_with_options(save_rfdetr(tmp_path / "m.onnx", 2, **metadata_fields))


@pytest.mark.parametrize(
    ("version", "expected_iou"), [("8.4.190", 0.7), ("8.4.255", 0.5), ("8.10.0", 0.5), ("x", 0.7)]
)
def test_nms_iou_follows_the_ultralytics_version(version, expected_iou, tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx", metadata={"version": version})
    assert load_with_options(source).defaults.nms.iou == expected_iou


def test_assumptions_name_overriding_options(tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx", output_names=["table"])
    assumptions = " ".join(load_with_options(source, resize="stretch").assumptions)
    assert '"boxes=table[0:4] scores=table[4:] axes=channels-first form=center' in assumptions
    assert "those of Ultralytics. If yours differ, give --channels, --mean, --std." in assumptions


@pytest.mark.slow
def test_verification_compares_with_original_file(tmp_path):
    network, card = load_network_and_card(
        save_onnx(YoloV8(), tmp_path / "m.onnx", output_names=["table"])
    )
    export_model(network, card, tmp_path / "same.onnx")  # must not break a second export
    other = OutputTransform(lambda table: table * 0.99)
    network.module.original = OnnxFunction(
        onnx.load(save_onnx(other, tmp_path / "o.onnx", output_names=["table"]))
    )
    with pytest.raises(PeakboxError, match="The check failed"):
        export_model(network, card, tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.slow
def test_fp16_is_rejected_on_intermediate_overflow(tmp_path):
    source = save_onnx(
        OutputTransform(lambda table: (table * 1e4).abs() / 1e4), tmp_path / "m.onnx"
    )
    cv2.imwrite(tmp_path / "image.png", IMAGE)
    with pytest.raises(PeakboxError, match="overflows float16"):
        export_source(source, tmp_path / "half.onnx", precision="fp16", images=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "FLOAT16"), ("int8", "INT8")])
def test_imported_weights_are_converted_to_precision(precision, dtype, tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx")
    cv2.imwrite(tmp_path / "image.png", IMAGE)
    model = export_source(source, tmp_path / "reduced.onnx", precision=precision, images=tmp_path)
    weights = ir.load(model).graph.initializers.values()
    assert {value.dtype.name for value in weights if value.shape == (8, 8, 3, 3)} == {dtype}


def test_source_file_is_never_overwritten(tmp_path):
    source = save_onnx(YoloV8(), tmp_path / "m.onnx")
    original_bytes = source.read_bytes()
    assert "another path" in run_peakbox("export", source, "-o", "m.onnx", cwd=tmp_path).stderr
    assert source.read_bytes() == original_bytes


@pytest.mark.slow
def test_yolox_reaches_its_reference_ap_over_http(tmp_path, mock_cuda):
    source, model = (
        get_test_data_path("data/weights/yolox/yolox_nano.onnx"),
        tmp_path / "yolox.onnx",
    )
    process = run_peakbox("export", source, "-o", model, "--labels", "coco", "--no-aspect")
    assert process.returncode == 0, process.stderr
    assert_no_cpu_fallback(mock_cuda, model)
    assert_openvino_runs(model, read_model_file(model).card)
    coco = get_test_data_path("data/coco")

    with run_server(model, "--no-rewrite", "--no-bf16") as server, Client(server.url) as client:
        result = client.detect(
            get_test_data_path("data/images/formats/reference/dog.jpg"), min_score=0.7
        )
        evaluated = run_peakbox(
            *("eval", "--annotations", coco / "instances.json", "--images", coco / "images"),
            *("--url", server.url, "--json", "--min-score", 0.01),
        )

    scores = {detection.label: round(detection.score, 2) for detection in result.detections}
    assert scores == {"dog": 0.86, "bicycle": 0.80, "car": 0.80}
    # From pycocotools, on clipped boxes decoded as in YOLOX's `postprocess`.
    assert json.loads(evaluated.stdout)["ap"] == pytest.approx(26.56, abs=0.15)


@pytest.mark.heavy
def test_yolox_fp16_passes_verification_and_has_cuda_kernels(tmp_path, mock_cuda):
    source, image_path = "weights/yolox/yolox_nano.onnx", "images/formats/reference/dog.jpg"
    options = {"precision": "fp16", "images": get_test_data_path(f"data/{image_path}")}
    model = export_source(get_test_data_path(f"data/{source}"), tmp_path / "half.onnx", **options)
    convolutions = [node for node in ir.load(model).graph if node.op_type == "Conv"]
    assert {node.outputs[0].dtype for node in convolutions} == {ir.DataType.FLOAT16}
    assert_no_cpu_fallback(mock_cuda, model)
