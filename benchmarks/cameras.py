"""Many RTSP cameras in one job, against a process for each: CPU, memory and event latency.

MediaMTX serves 720p H.264 at 25 fps on loopback, and every fifth frame is detected. The scene is a
photo with sensor noise that pans back and forth, either always or for one second in five. The
baseline is peers/camera_loop.py. Memory is the proportional set size, so shared libraries count
once. It needs Linux, mediamtx, supervision and: pip install --no-deps trackers
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import psutil

from benchmarks.ports import find_free_port
from peakbox.store.model_file import read_model_file

WIDTH, HEIGHT, FRAME_RATE, EVERY = 1280, 720, 25, 5
PAN_PIXELS = 120
CYCLE_SECONDS = 5
SCENES = {"still 80% of the time": 1, "always in motion": CYCLE_SECONDS}  # seconds of motion
LINE_POSITIONS = range(80, WIDTH, 160)
BASELINE = "A process each"


def save_clip(path: Path, image: Path) -> None:
    """Write two groups of pictures of one second each: a pan and its return, then a still scene."""
    source: Any = cv2.imread(str(image))
    wide = cv2.resize(source, (WIDTH + PAN_PIXELS, HEIGHT))
    noise = np.random.default_rng(0).integers(0, 5, (HEIGHT + 2 * FRAME_RATE, WIDTH, 3), np.uint8)
    options = {"preset": "veryfast", "tune": "zerolatency", "x264-params": "keyint=25:scenecut=0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options)
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        stream.codec_context.thread_count = 1  # one slice per frame, as cameras send
        for index in range(2 * FRAME_RATE):
            x = round(PAN_PIXELS * np.sin(np.pi * min(index / FRAME_RATE, 1)) ** 2)
            pixels: Any = cv2.add(wide[:, x : x + WIDTH], noise[index : index + HEIGHT])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode())


class Publisher(threading.Thread):
    """Sends the clip's packets to one URL in real time, with no encoding."""

    def __init__(self, clip: Path, url: str, offset_seconds: float) -> None:
        super().__init__(daemon=True)
        self._clip, self._url, self._offset_seconds = clip, url, offset_seconds
        self.motion_seconds = CYCLE_SECONDS

    def run(self) -> None:
        with (
            suppress(av.FFmpegError),  # the RTSP server has exited
            av.open(str(self._clip)) as source,
            av.open(self._url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output,
        ):
            template = source.streams.video[0]
            stream = output.add_stream_from_template(template)
            payloads = [bytes(packet) for packet in source.demux(template) if packet.size]
            start = time.monotonic() + self._offset_seconds % 1
            for index in count():
                second, step = divmod(index, FRAME_RATE)
                if step == 0:
                    phase = (second + int(self._offset_seconds)) % CYCLE_SECONDS
                    first_index = 0 if phase < self.motion_seconds else FRAME_RATE
                packet = av.Packet(payloads[first_index + step])
                packet.stream, packet.time_base = stream, 1 / template.average_rate
                packet.pts = packet.dts = index
                packet.is_keyframe = step == 0
                time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
                output.mux(packet)


@contextmanager
def start_process(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("A process did not become ready within 300 s.")
        time.sleep(0.2)


@contextmanager
def serve_rtsp(directory: Path) -> Iterator[str]:
    port = find_free_port()
    settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "paths": {"all_others": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(settings))
    program = shutil.which("mediamtx") or Path(__file__).parents[1] / "build/tools/bin/mediamtx"

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with start_process([program, "mediamtx.yml"], cwd=directory, stdout=subprocess.DEVNULL):
        wait_until(is_listening)
        yield f"rtsp://127.0.0.1:{port}"


@contextmanager
def serve_webhook(latencies: list[float]) -> Iterator[str]:
    """Append the seconds from the arrival of each event's frame to the event's delivery."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            latency = datetime.now(UTC) - datetime.fromisoformat(event["timestamp"])
            latencies.append(latency.total_seconds())
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@dataclass(frozen=True)
class Measurement:
    result_rate: float  # per second and camera
    cores: float
    megabytes: float
    latencies: list[float]


@dataclass(frozen=True)
class Site:
    """The cameras and the model, which every job uses in turn."""

    model: Path
    urls: Sequence[str]
    publishers: Sequence[Publisher]
    seconds: float  # of each measurement


def measure_scenes(
    site: Site, pids: Sequence[int], outputs: Sequence[Path], latencies: list[float]
) -> list[Measurement]:
    def count_results() -> int:
        return sum(output.read_bytes().count(b"\n") for output in outputs)

    def get_cpu_seconds() -> float:
        return float(sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in pids))

    measurements = []
    for motion_seconds in SCENES.values():
        for publisher in site.publishers:
            publisher.motion_seconds = motion_seconds
        time.sleep(1.5)  # the scene changes at the next key frame
        latencies.clear()
        start, start_cpu, start_count = time.monotonic(), get_cpu_seconds(), count_results()
        time.sleep(site.seconds)
        elapsed = time.monotonic() - start
        cores = (get_cpu_seconds() - start_cpu) / elapsed
        rate = (count_results() - start_count) / elapsed / len(site.urls)
        megabytes = sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6
        measurements.append(Measurement(rate, cores, megabytes, latencies.copy()))
    return measurements


def measure_peakbox(site: Site, directory: Path, every: int = EVERY) -> list[Measurement]:
    cameras = {f"camera-{index}": url for index, url in enumerate(site.urls)}
    (directory / "cameras.yaml").write_text(json.dumps({"cameras": cameras}))
    output, latencies = directory / "out.jsonl", list[float]()
    output_options = ["--every", every, "--skip-still", "-o", output]
    lines = [f"--line={x},0,{x},{HEIGHT}" for x in LINE_POSITIONS]
    command = [sys.executable, "-m", "peakbox", "detect", "--cameras", directory / "cameras.yaml"]
    with (
        serve_webhook(latencies) as webhook,
        start_process(
            [*command, "--model", site.model, *output_options, *lines, "--events", webhook]
        ) as job,
    ):
        wait_until(
            lambda: output.exists() and all(f'"{name}"' in output.read_text() for name in cameras)
        )
        return measure_scenes(site, [job.pid], [output], latencies)


def measure_baseline(site: Site, directory: Path) -> list[Measurement]:
    spec = read_model_file(site.model).card.input
    outputs = [directory / f"baseline-{index}.txt" for index in range(len(site.urls))]
    script = [sys.executable, Path(__file__).parent / "peers/camera_loop.py", site.model]
    with ExitStack() as stack:
        pids = []
        for url, output in zip(site.urls, outputs, strict=True):
            command = [*script, url, EVERY, spec.width, spec.height, *LINE_POSITIONS]
            file = stack.enter_context(output.open("w"))
            pids.append(stack.enter_context(start_process(command, stdout=file)).pid)
        # By then each has decoded the frames that it buffered while opening the stream.
        wait_until(lambda: all(output.read_text().count("\n") > 20 for output in outputs))
        return measure_scenes(site, pids, outputs, [])


JOBS: dict[str, Callable[[Site, Path], list[Measurement]]] = {
    "Peakbox": measure_peakbox,
    BASELINE: measure_baseline,
    "Decoding alone": partial(measure_peakbox, every=10**9),
}


def print_table(rounds_by_job: dict[str, list[list[Measurement]]]) -> None:
    """Print medians over the rounds. A ratio is to the baseline of the same round."""
    columns = "Scene | Job | Results/s | CPU cores | Ratio (range) | MB | Ratio | p99 ms (events)"
    print(f"| {columns} |\n" + "| --- " * 8 + "|")
    for index, scene in enumerate(SCENES):
        values_by_job = {
            job: np.array([astuple(scenes[index])[:3] for scenes in rounds])
            for job, rounds in rounds_by_job.items()
        }
        for job, values in values_by_job.items():
            rate, cores, megabytes = np.median(values, 0)
            _, cpu_ratios, memory_ratios = (values / values_by_job[BASELINE]).T
            latencies = [item for scenes in rounds_by_job[job] for item in scenes[index].latencies]
            cells = [
                f"{scene} | {job} | {rate:.1f} | {cores:.2f}",
                f"{np.median(cpu_ratios):.2f} ({cpu_ratios.min():.2f} to {cpu_ratios.max():.2f})",
                f"{megabytes:.0f} | {np.median(memory_ratios):.3f}",
                f"{1000 * np.percentile(latencies, 99):.0f} ({len(latencies)})"
                if latencies
                else "",
            ]
            print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a photo of objects that the model detects")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=CYCLE_SECONDS, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ |= {
        "no_proxy": "127.0.0.1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "OPENCV_FFMPEG_CAPTURE_OPTIONS": "rtsp_transport;tcp",
    }
    autotune = [sys.executable, "-m", "peakbox", "detect", options.image, "--model", options.model]
    subprocess.run(autotune, check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as name, serve_rtsp(directory := Path(name)) as server:
        save_clip(directory / "clip.mp4", options.image)
        urls = [f"{server}/camera{index}" for index in range(options.cameras)]
        publishers = [
            Publisher(directory / "clip.mp4", url, CYCLE_SECONDS * index / len(urls))
            for index, url in enumerate(urls)
        ]
        for publisher in publishers:
            publisher.start()
        site = Site(options.model, urls, publishers, options.seconds)
        rounds_by_job: dict[str, list[list[Measurement]]] = {job: [] for job in JOBS}
        for _ in range(options.rounds):  # interleaved, since a shared host's speed drifts
            for job, measure_job in JOBS.items():
                rounds_by_job[job].append(measure_job(site, Path(tempfile.mkdtemp(dir=name))))
    print_table(rounds_by_job)


if __name__ == "__main__":
    main()
