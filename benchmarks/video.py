"""`peakbox detect --draw OUT.mp4` against a baseline loop, and each job at ten times its size.

The baseline is OpenCV's capture, ONNX Runtime, supervision's annotators and OpenCV's writer, on the
same model file. It uses Peakbox's resizing and NMS, and writes MPEG-4 part 2, since OpenCV's wheels
have no H.264 encoder.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import cv2
import numpy as np

from peakbox.files import find_images

FRAME_RATE = 25
IMAGE_COUNT, FRAME_COUNT, CAMERA_SECONDS = 100, 100, 3  # at --scale 1


def save_clip(
    path: Path, image_paths: Sequence[Path], frame_count: int, size: tuple[int, int]
) -> Path:
    """Write a video that pans across each image for one second."""
    width, height = size
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(frame_count):
            second, step = divmod(index, FRAME_RATE)
            if step == 0:
                image: Any = cv2.imread(str(image_paths[second % len(image_paths)]))
                wide = cv2.resize(image, (width + 4 * FRAME_RATE, height))
            view: Any = np.ascontiguousarray(wide[:, 4 * step : 4 * step + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "bgr24")))
        container.mux(stream.encode())
    return path


def run_baseline_loop(model: Path, clip: Path, output: Path) -> None:
    import onnxruntime
    import supervision

    from peakbox.boxes.postprocess import Candidates, PostprocessConfig, select_detections
    from peakbox.imaging.decode import DecodedImage
    from peakbox.imaging.resize import preprocess_image
    from peakbox.results import Options, Result
    from peakbox.store.model_file import read_model_file

    card = read_model_file(model).card
    config = PostprocessConfig.from_options(card, Options())
    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    box_annotator, label_annotator = supervision.BoxAnnotator(), supervision.LabelAnnotator()
    capture = cv2.VideoCapture(str(clip))
    width, height = (
        int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
    )
    writer = cv2.VideoWriter(
        str(output), cv2.VideoWriter.fourcc(*"mp4v"), FRAME_RATE, (width, height)
    )
    frame: Any
    while (frame := capture.read()[1]) is not None:
        rgb: Any = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        preprocessed = preprocess_image(DecodedImage.from_pixels(rgb), card.input)
        regions = np.array([preprocessed.transform.region], np.int32)
        outputs = session.run(None, {"images": preprocessed.pixels[None], "regions": regions})
        selected = select_detections(
            Candidates(*(item[0] for item in outputs)), preprocessed.transform, config
        )
        result = Result(model="", revision="", width=width, height=height, detections=selected)
        detections = result.to_supervision()
        labels = [f"{item.label} {item.score:.2f}" for item in selected]
        box_annotator.annotate(frame, detections)
        writer.write(label_annotator.annotate(frame, detections, labels))
    writer.release()


def measure_command(
    command: Sequence[object], directory: Path, until: Any = None
) -> tuple[float, float]:
    """Return a command's seconds and peak memory in MB. Send SIGTERM when `until` returns."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        arguments = [sys.executable, "-m", *map(str, command)]
        process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL, stderr=log)
        try:
            if until is not None:
                until()
                process.send_signal(signal.SIGTERM)
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            process.kill()
        if status:
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def compare_drawing(
    model: Path, clips: Sequence[Path], extra_frame_count: int, rounds: int
) -> None:
    """Compare frame rates, from the time difference between two clips, which excludes startup."""
    ratios = []
    for _ in range(rounds):
        peakbox_seconds, baseline_seconds = [], []
        for clip in clips:
            with tempfile.TemporaryDirectory() as directory:
                detect = ["peakbox", "detect", clip, "--model", model, "--draw", "out.mp4"]
                peakbox_seconds.append(measure_command(detect, Path(directory))[0])
                loop = [
                    "benchmarks.video",
                    clip,
                    "--model",
                    model,
                    "--loop",
                    f"{directory}/loop.mp4",
                ]
                baseline_seconds.append(measure_command(loop, Path(__file__).parents[1])[0])
        peakbox_fps, baseline_fps = (
            extra_frame_count / (long - short)
            for short, long in (peakbox_seconds, baseline_seconds)
        )
        ratios.append(peakbox_fps / baseline_fps)
        print(f"Peakbox {peakbox_fps:.1f} and the baseline {baseline_fps:.1f} frames/s")
    print(f"{median(ratios):.2f} times the baseline ({min(ratios):.2f} to {max(ratios):.2f})")


@contextmanager
def serve_camera(image: Path, size: tuple[int, int]) -> Iterator[str]:
    """Serve an MJPEG stream on loopback, and yield its URL."""
    pixels: Any = cv2.imread(str(image))
    jpeg = cv2.imencode(".jpg", cv2.resize(pixels, size))[1].tobytes()
    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):  # the job has ended
                while True:
                    self.wfile.write(head.encode() + jpeg + b"\r\n")
                    time.sleep(1 / FRAME_RATE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def time_job(
    name: str, arguments: Sequence[object], model: Path, result_count: int, run_seconds: float
) -> None:
    """Time a job. Stop a live one `run_seconds` after it has written `result_count` results."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "out")

        def wait_for_results() -> None:
            deadline = time.monotonic() + 600
            while not output_path.exists() or output_path.read_bytes().count(b"\n") < result_count:
                if time.monotonic() > deadline:
                    raise TimeoutError(name)
                time.sleep(0.2)
            time.sleep(run_seconds)

        command = ["peakbox", "detect", *arguments, "--model", model, "-o", "out"]
        seconds, megabytes = measure_command(
            command, Path(directory), wait_for_results if result_count else None
        )
    print(f"| {name} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


def time_jobs(
    model: Path, image_paths: Sequence[Path], clip: Path, url: str, frame_count: int, scale: float
) -> None:
    count, seconds = round(IMAGE_COUNT * scale), CAMERA_SECONDS * scale
    links = clip.with_suffix("")
    links.mkdir()
    for index, image in enumerate(islice(cycle(image_paths), count)):
        (links / f"{index:06d}{image.suffix}").symlink_to(image)

    for format in ("parquet", "coco", "ultralytics", "label-studio", "cvat"):
        time_job(f"{count:,} images to {format}", [links, "--format", format], model, 0, 0)
    time_job(f"{count:,} images, watched", [links, "--watch"], model, count, 0)
    regions = ["--line", "300,0,300,999", "--zone", "0,0,300,300"]
    time_job(f"{frame_count:,} frames, tracked and counted", [clip, *regions], model, 0, 0)
    time_job(f"{frame_count:,} frames, drawn", [clip, "--draw", "out.mp4"], model, 0, 0)
    time_job(f"A camera for {seconds:g} s, tracked", [url, "--track"], model, 1, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="an image directory")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--size", type=int, nargs=2, default=[1280, 720])
    parser.add_argument("--rounds", type=int, default=3, help="of the comparison")
    parser.add_argument("--jobs", action="store_true", help="time each job, and do not compare")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the input sizes")
    parser.add_argument("--loop", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    model = options.model.resolve()
    if options.loop:
        run_baseline_loop(model, options.images, options.loop)
        return

    os.environ["no_proxy"] = "127.0.0.1"
    image_paths, size = find_images([options.images.resolve()]), tuple(options.size)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # Autotunes the model.
        measure_command(["peakbox", "detect", image_paths[0], "--model", model], directory)
        frame_count = round(FRAME_COUNT * options.scale)
        counts = (
            (frame_count, 10 * frame_count)
            if options.jobs
            else (frame_count // 4, frame_count // 4 + 3 * frame_count)
        )
        clips = [
            save_clip(directory / f"{count}.mp4", image_paths, count, size) for count in counts
        ]
        if not options.jobs:
            compare_drawing(model, clips, 3 * frame_count, options.rounds)
            return
        print("| Job | Seconds, its start included | Peak MB |\n| --- | --- | --- |")
        with serve_camera(image_paths[0], size) as url:
            for multiplier, clip in zip((1, 10), clips, strict=True):
                time_jobs(
                    model,
                    image_paths,
                    clip,
                    url,
                    multiplier * frame_count,
                    multiplier * options.scale,
                )


if __name__ == "__main__":
    main()
