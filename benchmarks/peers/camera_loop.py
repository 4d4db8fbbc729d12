"""The baseline for one camera: OpenCV's capture, ONNX Runtime, ByteTrack and line counters.

Usage: camera_loop.py MODEL URL EVERY INPUT_WIDTH INPUT_HEIGHT LINE_X...
It prints one line for each detected frame.
"""

import itertools
import sys

import cv2
import numpy as np
import onnxruntime
import supervision
from trackers import ByteTrackTracker

model, url, every = sys.argv[1], sys.argv[2], int(sys.argv[3])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1  # the cameras already outnumber the cores
cv2.setNumThreads(1)
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
input_size = tuple(map(int, sys.argv[4:6]))
regions = np.array([[0, 0, *input_size]], np.int32)
capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
tracker = ByteTrackTracker(frame_rate=5, track_activation_threshold=0.3)
lines = [
    supervision.LineZone(supervision.Point(x, 0), supervision.Point(x, 10_000))
    for x in map(int, sys.argv[6:])
]

for index in itertools.count():
    if not capture.grab():
        sys.exit("The stream ended.")
    if index % every:
        continue
    frame = capture.retrieve()[1]
    pixels = cv2.cvtColor(cv2.resize(frame, input_size), cv2.COLOR_BGR2RGB)
    boxes, scores, classes = session.run(None, {"images": pixels[None], "regions": regions})
    selected = scores[0] > 0.1
    scale = np.tile(np.divide(frame.shape[1::-1], input_size), 2)
    detections = supervision.Detections(
        boxes[0, selected] * scale, confidence=scores[0, selected], class_id=classes[0, selected]
    )
    tracked = tracker.update(detections.with_nms(0.45))
    tracked = tracked[tracked.tracker_id >= 0]
    for line in lines:
        line.trigger(tracked)
    print(index, len(tracked), [(line.in_count, line.out_count) for line in lines], flush=True)
