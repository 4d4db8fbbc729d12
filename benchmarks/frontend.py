"""Maximum HTTP frontend throughput: COCO images through a 512x512 model of negligible cost.

With several workers, inference runs in an engine process, whose CPU time is included. The clients
share the server's cores, which lowers throughput but not the images per CPU second.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import servers
from benchmarks.data import DATA_DIRECTORY
from benchmarks.load import RequestImage, run_load
from benchmarks.report import format_number, format_table
from peakbox.card import METADATA_KEY, Card, Normalization
from peakbox.files import find_images
from peakbox.system.cores import count_usable_cores
from peakbox_models.registry import ARCHITECTURES

INFERENCE_DEFAULTS = ARCHITECTURES["centernet_res_18"].defaults
# Returns the same ten boxes for every image.
TEN_BOXES = """
<ir_version: 10, opset_import: ["": 19]>
ten_boxes (uint8[batch, height, width, 3] images, int32[batch, 4] regions)
    => (float[batch, 10, 4] boxes, float[batch, 10] scores, int64[batch, 10] classes)
    <int64[1] one = {1}> {
    count = Shape <end = 1> (images)
    rows = Concat <axis = 0> (count, one)
    corners = Concat <axis = 0> (rows, one)
    boxes = Expand(ten_boxes, corners)
    scores = Expand(ten_scores, rows)
    classes = Expand(ten_classes, rows)
}
"""


def save_model(path: Path) -> None:
    model = onnx.parser.parse_model(TEN_BOXES)
    rows = {
        "ten_boxes": (np.arange(10)[:, None] * 20 + [150, 150, 190, 190]).astype(np.float32),
        "ten_scores": np.linspace(0.9, 0.5, 10, dtype=np.float32),
        "ten_classes": np.zeros(10, np.int64),
    }
    for name, values in rows.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    card = Card(
        family="none",
        architecture="none",
        labels=("box",),
        input=INFERENCE_DEFAULTS.input,
        normalisation=Normalization(),
        nms=INFERENCE_DEFAULTS.nms,
        top_k=10,
        checkpoint_sha256="",
    )
    model.metadata_props.add(key=METADATA_KEY, value=card.model_dump_json())
    onnx.save(model, path)


def measure_throughput(
    model: Path, images: list[RequestImage], workers: int, requests: int
) -> list[str]:
    options = ["--device", "cpu", "--no-rewrite", "--workers", str(workers)]
    clients = 8 * count_usable_cores()
    with servers.run_server(
        servers.create_peakbox_launch(model, 0.3, options), images[0]
    ) as server:
        run_load(server.endpoint, images, clients, requests // 10)
        initial_cpu_seconds = server.get_cpu_seconds()
        throughput = run_load(server.endpoint, images, clients, requests).throughput
        images_per_cpu_second = requests / (server.get_cpu_seconds() - initial_cpu_seconds)
    return [str(workers), format_number(throughput), format_number(images_per_cpu_second)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2500)
    parser.add_argument(
        "--workers", type=int, nargs="+", default=[1, max(2, count_usable_cores() // 2)]
    )
    options = parser.parse_args()
    images = [RequestImage.read(path) for path in find_images([DATA_DIRECTORY / "coco/images"])]
    with tempfile.TemporaryDirectory() as directory:
        save_model(model := Path(directory, "nothing.onnx"))
        rows = [
            measure_throughput(model, images, workers, options.requests)
            for workers in options.workers
        ]
    print(format_table(["Workers", "Images/s", "Images per CPU second"], rows))


if __name__ == "__main__":
    main()
