"""JPEG decoding time for a 512x512 model, compared with OpenCV on the same files."""

import statistics
import time
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from benchmarks.data import DATA_DIRECTORY
from benchmarks.report import format_number, format_table
from peakbox.config import EngineConfig
from peakbox.imaging.decode import decode_image
from peakbox.system.tuning import tune_process

ROUND_COUNT = 5
# Each set's directory, and the OpenCV flag that decodes at the scale that Peakbox chooses.
IMAGE_SETS = {
    "COCO, about 640x480": ("coco/images", cv2.IMREAD_COLOR),
    "8 to 12 megapixels": ("images/photos", cv2.IMREAD_REDUCED_COLOR_4),
}


def measure_mean_ms(read: Callable[[bytes], object], files: Sequence[bytes]) -> float:
    start = time.perf_counter()
    for file in files:
        read(file)
    return (time.perf_counter() - start) / len(files) * 1000


def measure_image_set(directory: str, flag: int) -> list[str]:
    files = [path.read_bytes() for path in sorted((DATA_DIRECTORY / directory).glob("*.jp*g"))]

    def decode_with_peakbox(file: bytes) -> object:
        return decode_image(file, EngineConfig.max_pixels, lambda _: (512, 512))

    def decode_with_opencv(file: bytes) -> object:
        return cv2.imdecode(np.frombuffer(file, np.uint8), flag)

    peakbox_ms, opencv_ms = [], []
    for _ in range(ROUND_COUNT):
        peakbox_ms.append(measure_mean_ms(decode_with_peakbox, files))
        opencv_ms.append(measure_mean_ms(decode_with_opencv, files))
    return [
        format_number(statistics.median(peakbox_ms)),
        format_number(statistics.median(opencv_ms)),
    ]


def main() -> None:
    tune_process()
    rows = [
        [name, *measure_image_set(directory, flag)]
        for name, (directory, flag) in IMAGE_SETS.items()
    ]
    print(format_table(["Images", "Peakbox, ms", "OpenCV, ms"], rows))


if __name__ == "__main__":
    main()
