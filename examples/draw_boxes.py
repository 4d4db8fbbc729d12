"""Print and draw an image's detections: python examples/draw_boxes.py image.jpg boxes.jpg"""

import os
import sys

from peakbox import Client

image_path, output_path = sys.argv[1:]

# For in-process inference, replace the Client with Detector("model.onnx").
with Client(os.environ.get("PEAKBOX_URL", "http://127.0.0.1:8000")) as client:
    result = client.detect(image_path, min_score=0.5)

for detection in result.detections:
    print(detection.label, round(detection.score, 2), detection.box)
result.draw(image_path).save(output_path)
