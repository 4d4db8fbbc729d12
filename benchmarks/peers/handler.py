"""Optimized pre- and postprocessing around a baseline ONNX export, shared by all peer servers.

It may run in a peer's own environment, so it does not import Peakbox.
"""

import json
import os

import cv2
import numpy as np
from runtimes import load_onnxruntime, load_openvino

SETTINGS = json.loads(os.environ["PEER_SETTINGS"])
PORT, WORKERS = SETTINGS["port"], SETTINGS["workers"]

_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}


def apply_nms(boxes, scores, classes, rule, size):
    """Return the indices to keep, by descending score. Soft NMS lowers `scores` in place."""
    sizes = boxes[:, 2:] - boxes[:, :2] + rule["plus_one"]
    if rule["kind"] == "hard" and rule["distance_power"] is None:
        corner_and_size = np.hstack([boxes[:, :2], sizes])
        return cv2.dnn.NMSBoxesBatched(
            corner_and_size, scores, classes.astype(np.int32), 0, rule["iou"]
        )
    # OpenCV has neither soft NMS by class nor Darknet's distance term.
    remaining, kept = np.arange(len(boxes)), []
    min_score = rule["floor"] if rule["ghosts"] else SETTINGS["min_score"]
    while len(remaining):
        best = remaining[scores[remaining].argmax()]
        kept.append(best)
        remaining = remaining[remaining != best]
        same_class = remaining[classes[remaining] == classes[best]]
        low = np.minimum(boxes[same_class], boxes[best])
        high = np.maximum(boxes[same_class], boxes[best])
        intersection = (low[:, 2:] - high[:, :2] + rule["plus_one"]).clip(0).prod(1)
        iou = intersection / (sizes[same_class].prod(1) + sizes[best].prod() - intersection + 1e-12)
        if rule["distance_power"] is not None:
            center_offset = (boxes[same_class] - boxes[best]).reshape(-1, 2, 2).mean(1) / size
            enclosing_size = (high[:, 2:] - low[:, :2]) / size
            iou -= ((center_offset**2).sum(1) / (enclosing_size**2).sum(1)) ** rule[
                "distance_power"
            ]
        soft = rule["kind"] == "gaussian"
        scores[same_class] *= np.exp(-(iou**2) / rule["sigma"]) if soft else iou <= rule["iou"]
        remaining = remaining[scores[remaining] >= min_score]
    for i in kept if rule["ghosts"] else ():
        inside = (boxes[kept, :2] >= boxes[i, :2]) & (boxes[kept, 2:] <= boxes[i, 2:])
        total = scores[kept][inside.all(1) & (classes[kept] == classes[i])].sum()
        if 0.2 < scores[i] < total / 3:
            scores[i] /= 2
    return sorted(kept, key=lambda i: -scores[i])


def report_ready():
    """Print the line that benchmarks.servers counts."""
    print("handler ready", flush=True)


class Codec:
    """Converts a JPEG to the graph's inputs, and the graph's outputs to JSON."""

    def __init__(self):
        cv2.setNumThreads(1)
        self.card = SETTINGS["card"]
        self.size = (self.card["input"]["width"], self.card["input"]["height"])
        normalization = self.card["normalisation"]
        self.mean = np.float32(normalization["mean"]).reshape(3, 1, 1) * 255
        self.scale = 1 / (np.float32(normalization["std"]).reshape(3, 1, 1) * 255)
        self.order = slice(None, None, 1 if normalization["channels"] == "bgr" else -1)

    def decode_request(self, jpeg):
        reduction = SETTINGS["reduction"]
        image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), _REDUCED[reduction])
        height, width = image.shape[0] * reduction, image.shape[1] * reduction
        return *self.preprocess(image), (width, height)

    def encode_response(self, outputs, region, size):
        detections = self.select_detections(outputs, region, size)
        return json.dumps({"width": size[0], "height": size[1], "detections": detections}).encode()

    def select_detections(self, outputs, region, size):
        (boxes, scores, classes), (width, height) = outputs, size
        rule = self.card["nms"]
        rows = (scores > 0) if rule["ghosts"] else (scores >= SETTINGS["min_score"])
        in_input, scores, classes = boxes[rows], scores[rows], classes[rows]
        start, extent = np.array(region[:2]), np.subtract(region[2:], region[:2])
        boxes = (in_input - np.tile(start, 2)) * np.tile((width, height) / extent, 2)
        kept = apply_nms(
            in_input if rule["in_input"] else boxes, scores, classes, rule, (width, height)
        )
        boxes = boxes.clip(0, (width, height) * 2)
        return [
            {
                "label": self.card["labels"][classes[i]],
                "class_id": int(classes[i]),
                "score": float(scores[i]),
                "box": boxes[i].tolist(),
            }
            for i in kept
            if scores[i] >= SETTINGS["min_score"]
        ]

    def preprocess(self, image):
        resized, region = self.resize(image)
        if SETTINGS.get("uint8_input"):  # the graph normalizes RGB pixels itself
            pixels = cv2.cvtColor(resized, cv2.COLOR_BGR2RGB)
            return {"images": pixels[None], "regions": np.int32([np.round(region)])}, region
        x = np.ascontiguousarray(resized.transpose(2, 0, 1)[self.order], np.float32)
        if self.mean.any():
            x -= self.mean
        x *= self.scale
        if self.card["normalisation"]["zero_padding"]:
            x[:, region[3] :] = x[:, :, region[2] :] = 0
        return {"x": x[None], "regions": np.int32([region])}, region

    def resize(self, image):
        rule = self.card["input"]["resize"]
        size = np.array(image.shape[1::-1])
        if rule["mode"] == "stretch" and rule["filter"] == "corners":
            matrix = np.eye(2, 3) * (np.subtract(self.size, 1) / (size - 1))[:, None]
            return cv2.warpAffine(image, matrix, self.size), (0, 0, *self.size)
        if rule["mode"] == "stretch":
            return cv2.resize(image, self.size), (0, 0, *self.size)
        if rule["mode"] == "short-side":
            scale = min(min(self.size) / size.min(), max(self.size) / size.max())
            width, height = (
                scale * size + (0.5 if rule["rounding"] == "nearest" else 1e-9)
            ).astype(int)
            resized = cv2.resize(image, (width, height))
            borders = (0, -height % rule["step"], 0, -width % rule["step"])
            return cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT), (0, 0, width, height)
        scale = (self.size / size).min()
        if rule["filter"] == "warp":
            left, top = (self.size - scale * size) / 2
            warped = cv2.warpAffine(image, np.array([[scale, 0, left], [0, scale, top]]), self.size)
            return warped, (left, top, self.size[0] - left, self.size[1] - top)
        width, height = (scale * size + (0.5 if rule["rounding"] == "nearest" else 1e-9)).astype(
            int
        )
        left, top = (self.size[0] - width) // 2, (self.size[1] - height) // 2
        if rule["anchor"] == "top-left":
            left = top = 0
        canvas = np.full((*self.size[::-1], 3), rule["fill"][0], np.uint8)  # always gray
        canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        return canvas, (left, top, left + width, top + height)


class Handler(Codec):
    def __init__(self):
        super().__init__()
        self.run = (load_openvino if SETTINGS["runtime"] == "openvino" else load_onnxruntime)(
            SETTINGS
        )
        report_ready()

    def __call__(self, jpeg):
        inputs, region, size = self.decode_request(jpeg)
        return self.encode_response([output[0] for output in self.run(inputs)], region, size)
