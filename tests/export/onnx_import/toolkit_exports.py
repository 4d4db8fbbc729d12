"""Export random networks with their toolkits, and save each toolkit's predictions.

Run as `toolkit_exports.py DIRECTORY NAME...`, in a separate process, since the toolkits patch
PyTorch and OpenCV. It reads the PNG images in DIRECTORY, and writes NAME.onnx and NAME.npz (box,
score and class rows per image). For a YOLO, NAME-IMAGE.npy has the PyTorch network's output for the
halved, unpadded image.
"""

import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

SIDE, MIN_SCORE = 256, 0.3
NAMES = {0: "bolt", 1: "wing nut", 2: "écrou"}

# Model definition and export options.
ULTRALYTICS = {
    "yolo11": ("yolo11n.yaml", {}),
    "yolo11-dynamic": ("yolo11n.yaml", {"dynamic": True}),
    "yolo12": ("yolo12n.yaml", {"simplify": False}),
    "yolov10": ("yolov10n.yaml", {"nms": False}),
    # The default max_det, 1000, exceeds the cell count of the smaller shapes at this SIDE.
    "yolo26": ("yolo26n.yaml", {"nms": False, "max_det": 300}),
    "yolov8-nms": ("yolov8n.yaml", {"nms": True, "iou": 0.6, "conf": MIN_SCORE}),
    "ultralytics-rtdetr": ("yolov8n-rtdetr.yaml", {}),
}


@torch.no_grad()
def calibrate_batch_norm(network, images):
    """Set BatchNorm statistics from `images`. Without them, the outputs are constant."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            # In their near-linear range, the activations amplify neither noise nor rounding errors.
            layer.weight.fill_(0.5)
            layer.bias.fill_(1)
            layer.train()
    batch = []
    for image in images.values():
        padded = np.full((2 * SIDE, 2 * SIDE, 3), 114, np.uint8)
        padded[: image.shape[0], : image.shape[1]] = image
        batch += [cv2.resize(variant[..., ::-1], (SIDE, SIDE)) for variant in (image, padded)]
    network(torch.tensor(np.stack(batch)).permute(0, 3, 1, 2) / 255)
    network.eval()


@torch.no_grad()
def randomize_output_layer(layer, std, bias):
    """Reinitialize `layer`, whose default weights give zeros or scores below the threshold."""
    layer.weight.normal_(0, std / layer.weight[0].numel() ** 0.5)
    layer.weight -= layer.weight.mean(1, keepdim=True)
    layer.bias.fill_(bias)


def export_with_ultralytics(name, directory, images):
    from ultralytics import RTDETR, YOLO
    from ultralytics.nn.tasks import yaml_model_load
    from ultralytics.utils import YAML

    definition, options = ULTRALYTICS[name]
    settings = yaml_model_load(definition) | {"nc": len(NAMES)}
    is_detr = "rtdetr" in name
    if is_detr:
        settings["head"][-1][-1] = ["nc", 64, 50, 4, 4, 2, 64]  # a narrow decoder of two layers
    YAML.save(directory / definition, settings)
    toolkit = RTDETR if is_detr else YOLO
    model = toolkit(str(directory / definition))
    model.model.names = NAMES
    calibrate_batch_norm(model.model.eval(), images)
    head = model.model.model[-1]
    if is_detr:
        for boxes, scores in zip(head.dec_bbox_head, head.dec_score_head, strict=True):
            randomize_output_layer(boxes.layers[-1], 1, 0)
            randomize_output_layer(scores, 1, -1)
    else:
        for level in (*head.cv3, *getattr(head, "one2one_cv3", ())):
            randomize_output_layer(level[-1], 2, -2.8)
    Path(model.export(format="onnx", imgsz=SIDE, **options)).replace(directory / f"{name}.onnx")

    if not is_detr:
        head.xyxy, model.model.end2end = bool(options.get("nms")), options.get("nms") is False
        for key, image in images.items():
            halved = torch.tensor(cv2.resize(image, None, fx=0.5, fy=0.5)).permute(2, 0, 1)
            with torch.no_grad():
                np.save(directory / f"{name}-{key}.npy", model.model(halved[None] / 255)[0])

    # Ultralytics runs the file itself, with its own resizing and NMS.
    exported = toolkit(str(directory / f"{name}.onnx"))
    return {
        key: exported.predict(image, conf=MIN_SCORE, imgsz=SIDE, rect=False)[0]
        .boxes.data.numpy()
        .copy()
        for key, image in images.items()
    }


def export_with_rfdetr(name, directory, images):
    from rfdetr import RFDETRNano

    model = RFDETRNano(
        pretrain_weights=None,
        num_classes=len(NAMES),
        resolution=128,
        num_queries=30,
        num_select=120,
        out_feature_indexes=[1, 2],
        device="cpu",
    )
    model.model.class_names = list(NAMES.values())
    model.means, model.stds = [0.4, 0.5, 0.6], [0.3, 0.2, 0.25]  # not the defaults
    network = model.model.model
    network.backbone[0].encoder.encoder.encoder.layer = network.backbone[
        0
    ].encoder.encoder.encoder.layer[:2]
    randomize_output_layer(network.class_embed, 1, -1)
    randomize_output_layer(network.bbox_embed.layers[-1], 1, 0)
    Path(model.export(output_dir=str(directory), verbose=False)).replace(directory / f"{name}.onnx")
    results = {}
    for key, image in images.items():
        prediction = model.predict(image[..., ::-1].copy(), threshold=MIN_SCORE)
        results[key] = np.column_stack(
            [prediction.xyxy, prediction.confidence, prediction.class_id]
        )
    return results


class RtDetrExportWrapper(nn.Module):
    """Adds the postprocessing of the official RT-DETR and D-FINE exports to a network."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, sizes):
        prediction = self.network(pixel_values=images)
        centers, sides = prediction.pred_boxes.split(2, 2)
        boxes = torch.cat([centers - sides / 2, centers + sides / 2], 2)
        boxes = boxes * sizes.repeat(1, 2).unsqueeze(1)
        scores, pairs = prediction.logits.sigmoid().flatten(1).topk(prediction.logits.shape[1])
        queries = pairs // len(NAMES)
        boxes = boxes.gather(1, queries.unsqueeze(2).repeat(1, 1, 4))
        return pairs - queries * len(NAMES), boxes, scores


def export_with_transformers(name, directory, images):
    import transformers as t

    small = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1], "embedding_size": 16}
    settings = {
        "backbone_config": t.RTDetrResNetConfig(**small, out_indices=[2, 3, 4]),
        "encoder_in_channels": [32, 48, 64],
        "decoder_in_channels": [32, 32, 32],
        **dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **{"d_model": 32, "decoder_layers": 2, "num_queries": 30, "num_labels": len(NAMES)},
        "freeze_backbone_batch_norms": False,
    }
    config = t.DFineConfig(**settings) if name == "d-fine" else t.RTDetrConfig(**settings)
    network = t.AutoModelForObjectDetection.from_config(config, attn_implementation="eager").eval()
    calibrate_batch_norm(network, images)
    for layer in network.model.decoder.class_embed:
        randomize_output_layer(layer, 1, -1)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            RtDetrExportWrapper(network).eval(),
            (torch.rand(2, 3, SIDE, SIDE), torch.tensor([[SIDE, SIDE]])),
            directory / f"{name}.onnx",
            input_names=["images", "orig_target_sizes"],
            output_names=["labels", "boxes", "scores"],
            dynamic_axes={"images": {0: "N"}, "orig_target_sizes": {0: "N"}},
            opset_version=16,
            dynamo=False,
        )

    processor = t.RTDetrImageProcessorPil(size={"height": SIDE, "width": SIDE})
    results = {}
    for key, image in images.items():
        with torch.no_grad():
            outputs = network(**processor(image[..., ::-1].copy(), return_tensors="pt"))
        (prediction,) = processor.post_process_object_detection(
            outputs, MIN_SCORE, [image.shape[:2]]
        )
        results[key] = np.column_stack(
            [prediction["boxes"], prediction["scores"], prediction["labels"]]
        )
    return results


def main(directory, names):
    images = {path.stem: cv2.imread(path) for path in sorted(directory.glob("*.png"))}
    exporters = {
        "rf-detr": export_with_rfdetr,
        "rt-detr": export_with_transformers,
        "d-fine": export_with_transformers,
    }
    for name in names:
        torch.manual_seed(0)
        results = exporters.get(name, export_with_ultralytics)(name, directory, images)
        np.savez(directory / f"{name}.npz", **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
