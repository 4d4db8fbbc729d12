"""Initial weights: a pretrained backbone, or any checkpoint with new classes."""

import pytest
import timm
import torch

from benchmarks.weights import create_random_checkpoint
from peakbox.errors import PeakboxError
from peakbox.label_sets import COCO
from peakbox_export.loading.checkpoint import read_checkpoint
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.architecture import IMAGENET
from peakbox_models.trainable import GroundTruthBatch
from peakbox_train.augment import AugmentedDataset, collate_examples
from peakbox_train.initialization import InitializationOptions, build_initial_weights
from peakbox_train.loop import LossModule
from peakbox_train.validation import detect_images
from tests.support import shapes
from tests.support.exported import RESNET_18, get_checkpoint
from tests.support.shapes import load_splits
from tests.support.shared import generate_reference_weights, get_test_data_path, save_checkpoint


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    return load_splits(shapes.save_yolo(tmp_path_factory.mktemp("data"), {"": range(8)}))


def initialize_checkpoint(splits, directory, **options):
    """Save and reload the initial weights, as a run does."""
    initial = build_initial_weights(InitializationOptions(**options), splits)
    torch.save(initial.record.build_checkpoint(initial.state_dict), directory / "start.pt")
    checkpoint = load_checkpoint(directory / "start.pt", all_stacks=True)
    return checkpoint, build_draft_card(checkpoint, ExportOptions(aspect=False))


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mark_heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        mark_slow("centernet_res_18", 64),
        mark_slow("mmdet_centernet_r18_dcn", 64),
        mark_heavy("centernet_dla_34", 64),
        mark_heavy("centernet_hourglass", 256),
        # At 127, the innermost map is 1x1, and batch norm over two values makes gradients explode.
        mark_heavy("cornernet_squeeze", 255),
        mark_heavy("cornernet_2018", 255),
        mark_heavy("mmdet_cornernet_hg104", 255),
        mark_slow("fcos_r18", 64),
        mark_heavy("fcos_imprv_r50", 64),
        mark_heavy("mmdet_fcos_r50", 64),
        mark_heavy("tv_fcos_r18", 64),
        mark_slow("nanodet_m", 64),
        mark_heavy("mmdet_fovea_r18", 64),
        mark_slow("tv_retinanet_r18", 64),
        mark_heavy("ssd300", None),
        mark_heavy("mmdet_ssd300", None),
        mark_heavy("tv_ssdlite320", None),
        mark_slow("ultraface_rfb", 64),
        mark_heavy("mmdet_yolov3_d53", 64),
        ("v2", None),
        ("v3", None),
        ("v4", None),
    ],
)
def test_checkpoint_accepts_new_classes_and_all_parameters_get_gradients(
    name, size, splits, tmp_path
):
    weights, arch = get_checkpoint(name, tmp_path), name if "fcos" in name else None
    checkpoint, card = initialize_checkpoint(
        splits, tmp_path, weights=weights, arch=arch, width=size, height=size
    )
    assert card.labels == shapes.CLASSES

    old = load_checkpoint(weights, arch).network.state_dict()
    new = checkpoint.network.state_dict()
    changed = {
        key.rpartition(".")[0]
        for key, tensor in old.items()
        if tensor.is_floating_point() and not tensor.equal(new[key])
    }
    layers = {layer.conv for layer in checkpoint.network.get_class_layers()}
    assert changed == {
        key for key, item in checkpoint.network.named_modules() if item in layers
    } - {key.rpartition(".")[0] for key in new.keys() - old.keys()}

    torch.manual_seed(0)
    examples, loss_module = (
        AugmentedDataset(splits.train.samples, card.input, "none"),
        LossModule(checkpoint.network, card),
    )
    batch = collate_examples([examples[0], examples[1]])
    empty = batch._replace(targets=GroundTruthBatch.from_rows([torch.zeros(0, 5)] * 2))
    with torch.autocast("cpu", enabled=size is not None):
        totals = [sum(loss_module.train()(item).values()) for item in (batch, empty)]
    assert all(total.dtype == torch.float32 and 0 < total < torch.inf for total in totals)
    sum(totals).backward()
    assert all(tensor.grad.abs().max() < 1e9 for tensor in loss_module.parameters())


@pytest.mark.slow
def test_hourglass_restores_intermediate_stack_heads(splits, tmp_path):
    saved = generate_reference_weights("cornernet_squeeze")
    weights = save_checkpoint("cornernet_squeeze", tmp_path / "squeeze.pth", saved)
    network = initialize_checkpoint(splits, tmp_path, weights=weights)[0].network

    assert network.early.br.tag.out.weight.equal(saved["module.br_tags.0.1.weight"])
    assert network.br.tag.out.weight.equal(saved["module.br_tags.1.1.weight"])
    assert load_checkpoint(tmp_path / "start.pt").network.early is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "label"),
    [("nanodet/nanodet_m.pth", "dog"), ("ultraface-ssd/version-RFB-320.pth", "face")],
)
def test_pretrained_class_is_still_detected(weights, label, tmp_path):
    tensors = read_checkpoint(get_test_data_path(f"data/weights/{weights}")).tensors
    names = COCO if label == "dog" else [label]
    torch.save({"state_dict": tensors, "classes": names}, tmp_path / "a.pth")
    data = shapes.save_yolo(tmp_path / "data", {"": range(4)}, ["new", label.title()])
    images = sorted(get_test_data_path("data/coco/images").iterdir())[:12]
    images.append(get_test_data_path("data/images/formats/reference/dog.jpg"))

    def detect_boxes(checkpoint, name):
        card = build_draft_card(checkpoint, ExportOptions())
        results = detect_images(LossModule(checkpoint.network, card).pipeline, card, images)
        return [
            d.box for item in results for d in item.detections if d.label == name and d.score > 0.4
        ]

    before = detect_boxes(load_checkpoint(tmp_path / "a.pth"), label)
    after = detect_boxes(
        initialize_checkpoint(load_splits(data), tmp_path, weights=tmp_path / "a.pth")[0],
        label.title(),
    )
    assert before
    assert len(set(before) & set(after)) >= 0.9 * len(before)


@pytest.mark.parametrize("name", ["v2", "v3"])
def test_darknet_anchors_are_fitted_to_dataset(name, splits, tmp_path):
    network = initialize_checkpoint(splits, tmp_path, weights=get_checkpoint(name, tmp_path))[
        0
    ].network
    maps = network(torch.zeros(1, 3, 96, 96))
    sizes = torch.cat(
        [head.get_anchor_sizes(maps[key], 96, 96) for key, head in network.decoders.items()]
    )
    image_sizes = sizes * torch.tensor(shapes.SIZE) / 96
    assert image_sizes.min() > 31.5
    assert image_sizes.max() < 63.5


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["yolo_small", "centernet_res_18", "fcos_r18"])
def test_architecture_loads_pretrained_timm_resnet(arch, splits, tmp_path):
    checkpoint, card = initialize_checkpoint(splits, tmp_path, arch=arch)
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    x = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))

    with torch.no_grad():
        actual = checkpoint.network.backbone.trunk(x)[-1]
        torch.testing.assert_close(actual, expected.forward_features(x), atol=1e-3, rtol=1e-3)
    assert card.normalisation.model_dump(exclude={"zero_padding"}).items() <= dict(IMAGENET).items()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "centernet_small, cornernet_small"),
        ({"arch": "centernet_smal"}, "Did you mean centernet_small"),
        ({"arch": "yolo_small", "backbone": "resnet19"}, "timm has no model resnet19"),
        ({"arch": "yolo_small", "backbone": "hf-hub:a/resnet18"}, "timm has no model"),
        ({"arch": "yolo_small", "backbone": "test_vit"}, "needs feature maps at strides"),
        ({"arch": "yolo_small", "backbone": "resnet18.no_such_tag"}, "Cannot download the weights"),
        ({"arch": "darknet"}, "requires --weights and --cfg"),
        ({"arch": "ultraface_slim", "backbone": "resnet18"}, "Remove --backbone"),
        ({"arch": "ultraface_slim", "width": 100}, "Try 96 or 104"),
    ],
)
def test_invalid_initialization_options_are_rejected(options, expected_message, splits):
    with pytest.raises(PeakboxError, match=expected_message):
        build_initial_weights(InitializationOptions(**options), splits)


def test_untrainable_checkpoints_are_rejected(splits, tmp_path):
    with pytest.raises(PeakboxError, match="YOLOv1"):
        build_initial_weights(InitializationOptions(weights=get_checkpoint("v1", tmp_path)), splits)
    weights = create_random_checkpoint("centernet_res_18", tmp_path, RESNET_18)
    with pytest.raises(PeakboxError, match="comes from `peakbox train`"):
        build_initial_weights(InitializationOptions("centernet_small", weights), splits)
