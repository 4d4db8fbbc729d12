"""The time that each case's arithmetic and decoding alone would take, beside the measured time.

It reads the results of `benchmarks.bench`. int8 cases are omitted.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.cases import CASES, export_model_files
from benchmarks.report import CaseResult, format_number, format_table, read_rows
from peakbox.config import EngineConfig
from peakbox.engine.cpu.graphs import GraphVariants
from peakbox.engine.openvino_library import get_core, import_openvino
from peakbox.imaging.inputs import load_image
from peakbox.imaging.resize import compute_min_decode_size
from peakbox.onnx_utils.network import WEIGHT_LAYERS
from peakbox.onnx_utils.passes import infer_shapes
from peakbox.onnx_utils.values import get_static_shape
from peakbox.store.model_file import ModelFile, read_model_file
from peakbox.system.cores import count_usable_cores

_REPEAT_COUNT = 5
_IMAGE_COUNT = 32


def measure_min_seconds(run: Callable[[], object], repeat_count: int = _REPEAT_COUNT) -> float:
    durations = []
    for _ in range(repeat_count):
        start = time.process_time()
        run()
        durations.append(time.process_time() - start)
    return min(durations)


@cache
def measure_peak_mac_rate(precision: str) -> float:
    """Return one core's multiply-accumulates (MACs) per second, in a wide 3x3 convolution."""
    openvino, shape = import_openvino(), (1, 256, 50, 50)
    weights = np.random.default_rng(0).normal(size=(256, 256, 3, 3)).astype(np.float32)
    maps = source = openvino.opset13.parameter(shape, np.float32)
    for _ in range(8):  # so that the layout conversions at both ends are negligible
        maps = openvino.opset13.convolution(maps, weights, [1, 1], [1, 1], [1, 1], [1, 1])
    properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
    compiled = get_core().compile_model(openvino.Model(maps, [source]), "CPU", properties)
    seconds = measure_min_seconds(partial(compiled, np.zeros(shape, np.float32)), 20)
    return 8 * weights.size * math.prod(shape[2:]) / seconds


def count_macs(file: ModelFile, is_rewritten: bool) -> int:
    with tempfile.TemporaryDirectory() as directory:
        variants = GraphVariants(file.path, file.card.input, Path(directory))
        model = ir.load(((is_rewritten and variants.rewritten) or variants.baseline).path)
        infer_shapes(model)
    return sum(_count_layer_macs(node) for node in model.graph if node.op_type in WEIGHT_LAYERS)


def _count_layer_macs(node: ir.Node) -> int:
    source, weights, output = map(get_static_shape, (*node.inputs[:2], node.outputs[0]))
    if node.op_type in ("MatMul", "Gemm"):
        return math.prod(output) * source[-1]
    return math.prod(source if node.op_type == "ConvTranspose" else output) * math.prod(weights[1:])


def format_row(row: CaseResult, directory: Path) -> list[str]:
    case = CASES[row.case]
    file = read_model_file(export_model_files(case, directory)[0])
    images = [path.read_bytes() for path in case.list_images()[:_IMAGE_COUNT]]
    get_min_size = partial(compute_min_decode_size, spec=file.card.input)
    decode = partial(load_image, max_pixels=EngineConfig.max_pixels, get_min_size=get_min_size)
    decoding = sum(measure_min_seconds(partial(decode, image)) for image in images) / len(images)
    mac_count = count_macs(file.list_variants()[0], row.graph.startswith("rewritten"))
    arithmetic = mac_count / measure_peak_mac_rate("bf16" if "bfloat16" in row.graph else "f32")
    load = row.under_load
    measured = [
        count_usable_cores() / metrics.throughput
        for metrics in (load.peakbox_metrics, load.peer_metrics)
    ]
    times = [format_number(1000 * seconds) for seconds in (arithmetic, decoding, *measured)]
    return [row.case, format_number(mac_count / 1e9), *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-directory", type=Path, default=Path("build/bench"))
    directory = parser.parse_args().output_directory
    rows = [
        format_row(row, directory)
        for row in read_rows(directory / "results.json")
        if CASES[row.case].precision == "fp32"
    ]
    print("Core milliseconds for each image:\n")
    print(format_table(["Case", "GMAC", "Arithmetic", "Decoding", "Peakbox", "Peer"], rows))


if __name__ == "__main__":
    main()
