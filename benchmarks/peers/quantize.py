"""Quantize a baseline export with NNCF. Arguments: the output path, then calibration images."""

import sys
from importlib import import_module

import cv2
from handler import SETTINGS, Handler
from runtimes import read_single_image_model

# Imported after `runtimes` has disabled their telemetry.
nncf, openvino = import_module("nncf"), import_module("openvino")

output, *image_paths = sys.argv[1:]
handler = Handler()
samples = nncf.Dataset([handler.preprocess(cv2.imread(path))[0] for path in image_paths])
kind = nncf.ModelType.TRANSFORMER if SETTINGS["card"]["family"] == "detr" else None
model = nncf.quantize(
    read_single_image_model(openvino.Core(), SETTINGS["model"]),
    samples,
    preset=nncf.QuantizationPreset.MIXED,
    model_type=kind,
    subset_size=len(image_paths),
)
openvino.save_model(model, output, compress_to_fp16=False)
