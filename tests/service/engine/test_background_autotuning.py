"""The default model serves on the baseline graph, and switches when autotuning ends."""

import io
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from peakbox.config import EngineConfig
from peakbox.engine import runner
from peakbox.engine.cpu import cache, engine
from peakbox.engine.cpu.config import BASELINE
from peakbox.engine.in_flight import InFlightCounter
from peakbox.engine.session import Engine
from peakbox.engine.status import EngineStatus
from peakbox.loaded_model import LoadedModel, SharedResources
from peakbox.pipeline.task import ImageTask
from peakbox.results import Options
from peakbox.store.locate import get_pulled_model_path
from peakbox.store.model_file import read_model_file
from peakbox.store.zoo import DEFAULT_MODEL
from tests.support.server import parse_result, run_server, wait_until

PIXELS = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
AUTOTUNING = "as exported for ONNX Runtime, while autotuning"


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path))


@pytest.fixture
def autotuner(monkeypatch):
    """Mock autotuning that ends when `may_finish` is set, and record started and closed engines."""

    class Autotuner:
        def __init__(self):
            self.may_finish, self.error = threading.Event(), None
            self.started, self.closed = [], []

        def get_result(self):
            assert self.may_finish.wait(30)
            if self.error:
                raise self.error

        def start_engine(self, entry, core_count, in_flight, target_latency):
            started = engine._start_as_exported(entry.file, core_count, in_flight)
            started.status = EngineStatus("autotuned")
            started.close_callbacks.append(lambda: self.closed.append(started))
            self.started.append(started)
            return started

    autotuner = Autotuner()
    monkeypatch.setattr(engine, "CACHE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(cache.CacheEntry, "get_result", autotuner.get_result)
    monkeypatch.setattr(engine, "_start_autotuned", autotuner.start_engine)
    yield autotuner
    autotuner.may_finish.set()


def load_model(path):
    config = EngineConfig(device="cpu", threads=2, background_autotune_model=path.stem)
    return closing(LoadedModel(path, config, SharedResources()))


def submit_image(model):
    return model.submit(ImageTask(PIXELS, model.resolve_options(Options())))


def test_image_in_flight_finishes_on_baseline_graph(small_model, autotuner, monkeypatch):
    is_running, may_continue, slots = threading.Event(), threading.Event(), []
    run_slot = engine.CpuExecutor.run

    def run_with_first_blocked(slot, items):
        slots.append(slot)
        if len(slots) == 1:
            is_running.set()
            assert may_continue.wait(30)
        return run_slot(slot, items)

    monkeypatch.setattr(engine.CpuExecutor, "run", run_with_first_blocked)
    with load_model(small_model) as model:
        in_flight = submit_image(model)
        assert is_running.wait(30)
        assert model.info.graph == AUTOTUNING
        autotuner.may_finish.set()
        wait_until(lambda: model.info.graph == "autotuned")
        expected = submit_image(model).result().detections
        may_continue.set()
        assert len(in_flight.result().detections) == len(expected) > 5
    assert [slot is autotuner.started[0].execution_slots[0] for slot in slots] == [False, True]
    assert autotuner.closed == autotuner.started


def test_shapes_are_listed_while_only_some_are_autotuned(small_model, monkeypatch):
    finals = [Future(), Future()]
    engines = [
        Engine("cpu", [Mock(max_batch=1)], status=EngineStatus("baseline"), final_status=final)
        for final in finals
    ]
    monkeypatch.setattr(runner, "start_engine", Mock(side_effect=engines))
    file = read_model_file(small_model)
    spec = file.card.input.model_copy(update={"smaller": ((128, 96),)})
    file = replace(file, card=file.card.model_copy(update={"input": spec}))

    with closing(runner.LocalRunner(file, EngineConfig(), 1, InFlightCounter())) as model_runner:
        graphs = [model_runner.status.graph]
        model_runner.add_status_callback(lambda: graphs.append(model_runner.status.graph))
        for final in finals:
            final.set_result(EngineStatus("autotuned"))

    assert graphs == ["baseline", "128x128: autotuned; 128x96: baseline", "autotuned"]


def test_autotuning_failure_keeps_and_reports_baseline_graph(small_model, autotuner):
    autotuner.error = InterruptedError("autotuning was interrupted")
    with load_model(small_model) as model:
        autotuner.may_finish.set()
        wait_until(lambda: model.info.graph == str(BASELINE))
        assert submit_image(model).result().detections
    assert autotuner.started == []


def test_closing_does_not_wait_for_autotuning_and_cancels_the_switch(small_model, autotuner):
    with load_model(small_model):
        threads = [thread for thread in threading.enumerate() if thread.name == "peakbox-autotune"]
    assert any(thread.is_alive() for thread in threads)
    autotuner.may_finish.set()
    for thread in threads:
        thread.join()
    assert autotuner.started == []


def test_cached_result_skips_baseline_engine(small_model, autotuner, monkeypatch):
    monkeypatch.setattr(engine, "CACHE_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(engine, "SwitchingSlot", pytest.fail)
    autotuner.may_finish.set()
    with load_model(small_model) as model:
        assert model.info.graph == "autotuned"


@pytest.mark.slow
def test_workers_serve_every_request_and_report_switch(small_model, tmp_path):
    get_pulled_model_path(DEFAULT_MODEL).parent.mkdir()
    shutil.copyfile(small_model, get_pulled_model_path(DEFAULT_MODEL))
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), "PNG")
    lock = FileLock(tmp_path / "rewritten/lock")  # autotuning waits for it

    with lock, run_server("--workers", 2, "--no-bf16") as server, ThreadPoolExecutor(4) as pool:

        def get_graph(_=None):
            return server.http.get("/v1/models").json()["models"][0]["graph"]

        def get_scores():
            return [
                detection.score
                for detection in parse_result(server.detect(buffer.getvalue())).detections
            ]

        def is_switched():
            assert get_scores() == pytest.approx(expected_scores, abs=1e-3)
            return get_graph() != AUTOTUNING

        expected_scores = get_scores()
        assert get_graph() == AUTOTUNING
        lock.release()
        wait_until(is_switched, 120)
        wait_until(lambda: AUTOTUNING not in set(pool.map(get_graph, range(16))))
        assert get_graph() != str(BASELINE)  # which is what a failure leaves
        assert get_scores() == pytest.approx(expected_scores, abs=1e-3)
