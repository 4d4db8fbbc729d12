"""The usual script for a bucket: boto3 and ONNX Runtime on eight threads.

Usage: python boto3_job.py MODEL BUCKET PREFIX. It omits NMS, which favors it.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import cv2
import numpy as np
import onnxruntime

model, bucket, prefix = sys.argv[1:]
client = boto3.client("s3")
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options)
_, height, width, _ = session.get_inputs()[0].shape


def detect_object(key):
    data = client.get_object(Bucket=bucket, Key=key)["Body"].read()
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    boxes, scores, classes = session.run(
        ["boxes", "scores", "classes"],
        {
            "images": cv2.resize(image, (width, height))[None],
            "regions": np.array([[0, 0, width, height]], np.int32),
        },
    )
    is_kept = scores[0] >= 0.3
    scale = np.tile([image.shape[1] / width, image.shape[0] / height], 2)
    return {
        "file": key,
        "boxes": (boxes[0, is_kept] * scale).tolist(),
        "scores": scores[0, is_kept].tolist(),
        "classes": classes[0, is_kept].tolist(),
    }


pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
keys = [item["Key"] for page in pages for item in page["Contents"]]
with ThreadPoolExecutor(8) as pool:
    for record in pool.map(detect_object, keys):
        print(json.dumps(record), flush=True)
