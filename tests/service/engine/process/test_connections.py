"""Workers' connections to an engine server, with both ends in this process."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peakbox.boxes.postprocess import Candidates
from peakbox.card import InputSpec, Resize
from peakbox.config import EngineConfig
from peakbox.engine import runner
from peakbox.engine.process.remote_runner import RemoteRunner
from peakbox.engine.process.server import EngineServer
from peakbox.engine.process.shared_memory import SharedMemorySlots, create_memory_file
from peakbox.engine.runner import LocalRunner
from peakbox.engine.session import Engine
from peakbox.errors import ModelError, NotReady
from peakbox.imaging.resize import create_dummy_input, select_input_shape
from peakbox.loaded_model import LoadedModel, SharedResources
from peakbox.pipeline.task import ImageTask
from peakbox.results import Options
from peakbox.store.model_file import read_model_file
from tests.support.blobs import CARD, replace_card_fields
from tests.support.server import wait_until

STORED = Path(__file__).parents[3] / "stored/format-2.onnx"


class EchoDevice:
    """A device whose score for an image is that image's gray level. It fails on white."""

    max_batch = 8

    def __init__(self):
        self.batches, self.load_count, self.close_count = [], 0, 0
        self.unblocked = threading.Event()
        self.unblocked.set()

    def start(self, *_):
        self.load_count += 1
        return Engine("cpu", [self], [self.close])

    def close(self):
        self.close_count += 1

    def run(self, items):
        levels = [int(item.pixels[-1, -1, -1]) for item in items]
        self.batches.append(levels)
        assert self.unblocked.wait(60)
        if 255 in levels:
            raise ArithmeticError("white")
        box, class_id = np.float32([[0, 0, 99, 99]]), np.zeros(1, int)
        return [Candidates(box, np.float32([level]), class_id) for level in levels]


@pytest.fixture
def device(monkeypatch):
    device = EchoDevice()
    monkeypatch.setattr(runner, "start_engine", device.start)
    return device


@pytest.fixture
def file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(replace_card_fields(STORED, input=CARD.input.model_dump()))
    return read_model_file(tmp_path / "m.onnx")


@pytest.fixture
def engine_server():
    return EngineServer(EngineConfig(threads=1), worker_count=2)


@pytest.fixture
def control_socket(engine_server):
    engine_socket, worker_socket = socket.socketpair()
    with engine_socket, ThreadPoolExecutor(1) as pool:
        server_future = pool.submit(engine_server.accept_connections, engine_socket)
        with worker_socket:
            yield worker_socket
        server_future.result(60)


def run_gray_image(worker, level):
    candidates, batch_size = worker.run(create_dummy_input(CARD.input, level))
    return candidates.scores.item(), batch_size


def test_batch_combines_images_of_several_workers(device, engine_server, control_socket, file):
    with (
        closing(RemoteRunner([control_socket], file)) as first_worker,
        closing(RemoteRunner([control_socket], file)) as second_worker,
        ThreadPoolExecutor(7) as pool,
    ):
        device.unblocked.clear()
        pool.submit(run_gray_image, first_worker, 0)
        wait_until(lambda: device.batches)
        results = [
            pool.submit(run_gray_image, (first_worker, second_worker)[n % 2], n)
            for n in range(1, 7)
        ]
        wait_until(lambda: engine_server._in_flight.count_images() == 7)
        device.unblocked.set()
        assert [result.result() for result in results] == [(n, 6) for n in range(1, 7)]


def test_more_callers_than_slots_get_their_own_results(device, control_socket, file):
    with closing(RemoteRunner([control_socket], file)) as worker, ThreadPoolExecutor(40) as pool:
        assert worker.concurrency < 40
        results = pool.map(lambda level: run_gray_image(worker, level)[0], range(250))
        assert list(results) == list(range(250))


def test_one_thread_keeps_every_slot_in_flight_and_close_waits_for_them(
    device, engine_server, control_socket, file
):
    worker, outcomes = RemoteRunner([control_socket], file), {}
    device.unblocked.clear()
    for level in range(worker.concurrency):
        worker.submit(create_dummy_input(CARD.input, level), partial(outcomes.__setitem__, level))
    assert not outcomes
    device.unblocked.set()
    worker.close()
    scores = {level: candidates.scores.item() for level, (candidates, _) in outcomes.items()}
    assert scores == {level: level for level in range(worker.concurrency)}


@pytest.mark.parametrize("is_remote", [False, True])
def test_loaded_model_gives_same_result_with_local_and_remote_runner(
    device, control_socket, file, is_remote
):
    height, width = CARD.input.height, CARD.input.width
    jpeg = cv2.imencode(".jpg", np.full((height, width, 3), 77, np.uint8))[1].tobytes()
    open_runner = (
        (lambda file, *_: RemoteRunner([control_socket], file)) if is_remote else LocalRunner
    )
    config = EngineConfig(threads=1)
    with closing(LoadedModel(file.path, config, SharedResources(open_runner=open_runner))) as model:
        result = model.submit(ImageTask(jpeg, model.resolve_options(Options()))).result(60)
    assert device.batches == [[77]]
    assert result.scores.tolist() == [77]


def test_model_is_loaded_once_and_closed_with_last_connection(device, control_socket, file):
    first_worker, second_worker = (
        RemoteRunner([control_socket], file),
        RemoteRunner([control_socket], file),
    )
    first_worker.close()
    assert run_gray_image(second_worker, 9) == (9, 1)
    assert (device.load_count, device.close_count) == (1, 0)
    second_worker.close()
    wait_until(lambda: device.close_count == 1)


def test_inference_error_is_raised_in_worker_and_connection_survives(device, control_socket, file):
    with closing(RemoteRunner([control_socket], file)) as worker:
        with pytest.raises(RuntimeError, match="ArithmeticError: white"):
            run_gray_image(worker, 255)
        assert run_gray_image(worker, 3) == (3, 1)


def test_file_modified_after_card_was_read_is_rejected(device, control_socket, file):
    file.path.write_bytes(replace_card_fields(file.path, min_score=0.77))
    with pytest.raises(ModelError, match="has changed"):
        RemoteRunner([control_socket], file)


def test_connecting_to_exited_engine_fails_immediately(file):
    engine_socket, worker_socket = socket.socketpair()
    engine_socket.close()
    with worker_socket, pytest.raises(NotReady, match="has exited"):
        RemoteRunner([worker_socket], file)


def test_load_interrupted_by_engine_exit_is_retried(device, engine_server, file):
    engine_socket, worker_socket = socket.socketpair()
    with engine_socket, ThreadPoolExecutor(2) as pool, worker_socket:
        runner_future = pool.submit(RemoteRunner, [worker_socket], file)
        for descriptor in socket.recv_fds(engine_socket, 1, 2)[1]:
            os.close(descriptor)
        pool.submit(engine_server.accept_connections, engine_socket)
        with closing(runner_future.result()) as worker:
            assert run_gray_image(worker, 4) == (4, 1)


@given(
    st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
    st.sampled_from(["short-side", "native"]),
    st.sampled_from(["nearest", "floor", "short-first", "short-nearest"]),
    st.sampled_from([1, 32, 128]),
    st.sampled_from([0.5, 1, 1.5, 2]),
)
def test_slot_holds_any_dynamic_input_shape(size, mode, rounding, step, scale):
    resize = Resize(mode=mode, rounding=rounding, step=step)
    spec = InputSpec(width=333, height=200, resize=resize, scales=(scale,))
    with create_memory_file() as memory:
        slots = SharedMemorySlots(memory.fileno(), CARD.model_copy(update={"input": spec}), 2)
    width, height = select_input_shape(size, spec, scale)
    assert slots.get_image_view(1, (width, height)).shape == (height, width, 3)
