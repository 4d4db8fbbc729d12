"""Hot reload under load. Each response must match the revision that it reports."""

import itertools
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.compare import compute_expected_response, to_candidates, verify_close
from benchmarks.gpu_check.http import serve_model, to_request_image
from benchmarks.gpu_check.setup import RELOAD_MODELS, Checks, Setup
from benchmarks.load import Endpoint
from peakbox import Result
from peakbox.boxes.postprocess import Candidates
from peakbox.store.model_file import read_model_file

_CLIENT_COUNT = 4
_RESPONSES_PER_REVISION = 12
_REVISION_TIMEOUT_SECONDS = 120


def list_checks(_: str, setup: Setup) -> Checks:
    yield "under load", partial(check_reload, setup)


def check_reload(setup: Setup) -> str:
    first_path, second_path = (setup.get_model_path(model, "tf32") for model in RELOAD_MODELS)
    clients = _Clients(setup)
    with tempfile.TemporaryDirectory() as directory:
        served, next_file = Path(directory, "model.onnx"), Path(directory, ".next")
        shutil.copyfile(first_path, served)
        with (
            serve_model(Path(directory), clients.test_images[0], setup) as server,
            ThreadPoolExecutor(_CLIENT_COUNT) as executor,
        ):
            futures = [
                executor.submit(clients.send_requests, server.endpoint, n)
                for n in range(_CLIENT_COUNT)
            ]
            try:
                for path in (second_path, first_path):
                    clients.wait_for_revision(read_model_file(served).revision)
                    shutil.copyfile(path, next_file)
                    next_file.replace(served)
                clients.wait_for_revision(read_model_file(served).revision)
            finally:
                clients.done.set()
            max_latency = max(client.result() for client in futures)
    response_count = clients.response_counts.total()
    return f"{response_count} responses over 2 reloads; max latency {max_latency:.2f} s"


class _Clients:
    def __init__(self, setup: Setup) -> None:
        self.done = threading.Event()
        self.response_counts: Counter[str] = Counter()  # by revision
        self._expected: dict[tuple[str, bytes], Candidates] = {}
        for model in RELOAD_MODELS:
            file = read_model_file(setup.get_model_path(model, "tf32"))
            for test_image in setup.load_test_images(model):
                self._expected[file.revision, test_image.data] = compute_expected_response(
                    test_image, file.card
                )
        # Only the test images that have an expected output for both models.
        files = Counter(file for _, file in self._expected)
        self.test_images = [
            test_image
            for test_image in setup.load_test_images(RELOAD_MODELS[0])
            if files[test_image.data] == 2
        ]

    def send_requests(self, endpoint: Endpoint, start_index: int) -> float:
        """Send requests until `done` is set, and return the maximum latency."""
        connection, max_latency = endpoint.connect(), 0.0
        try:
            for test_image in itertools.islice(
                itertools.cycle(self.test_images), start_index, None
            ):
                if self.done.is_set():
                    break
                send_time = time.perf_counter()
                result = Result.model_validate_json(
                    endpoint.post(connection, to_request_image(test_image))
                )
                max_latency = max(max_latency, time.perf_counter() - send_time)
                expected = self._expected[result.revision, test_image.data]
                verify_close(to_candidates(result.detections), expected)
                self.response_counts[result.revision] += 1
        finally:
            self.done.set()  # after a failure, the others stop too
            connection.close()
        return max_latency

    def wait_for_revision(self, revision: str) -> None:
        target_count = self.response_counts[revision] + _RESPONSES_PER_REVISION
        deadline = time.monotonic() + _REVISION_TIMEOUT_SECONDS
        while self.response_counts[revision] < target_count and not self.done.wait(0.05):
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out waiting for responses from revision {revision}")
