"""Training runs: resuming, distributed training, overwrite protection, stored checkpoints."""

import csv
import hashlib
import json
import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from benchmarks.ports import find_free_port
from peakbox.boxes.postprocess import Candidates
from peakbox.cli import app
from peakbox.datasets import Box, Dataset, Sample, read_dataset
from peakbox.errors import PeakboxError
from peakbox_export.loading.loader import load_checkpoint
from peakbox_export.options import ExportOptions, build_draft_card
from peakbox_models.families import small
from peakbox_train.history import find_best_epoch
from peakbox_train.holdout import split_by_file_name
from peakbox_train.loop import Trainer
from peakbox_train.run_directory import RunDirectory
from peakbox_train.validation import evaluate_pipeline
from tests.support import blobs, shapes
from tests.support.server import PEAKBOX, run_peakbox, wait_until
from tests.support.shared import REPOSITORY

STORED = REPOSITORY / "tests/stored"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return shapes.save_yolo(tmp_path_factory.mktemp("data"), {"train": range(16), "val": [16, 17]})


def build_arguments(data, output, *extra, epochs=2):
    start = ("train", data, "--arch", "yolo_small", "-o", output, "--epochs", epochs)
    return [*map(str, (*start, "--device", "cpu", *shapes.TINY_MODEL_OPTIONS, *extra))]


@pytest.fixture
def train(monkeypatch):
    """Return a function that trains in this process and skips the slow export."""
    monkeypatch.setattr(sys.modules["peakbox.cli.train"], "run_export", lambda *_: None)
    monkeypatch.setattr("peakbox.system.tuning.tune_training", lambda: None)
    return lambda arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def load_weights(path):
    return torch.load(path)["state_dict"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(data, train, tmp_path):
    run, uninterrupted = RunDirectory(tmp_path / "killed"), RunDirectory(tmp_path / "unbroken")
    arguments = build_arguments(data, run.path, epochs=12)
    with subprocess.Popen([*PEAKBOX, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until(run.best_checkpoint.exists, 300)
        process.kill()
    completed_count = len(run.load_state().history)
    assert 0 < completed_count < 12

    assert f"Resuming after epoch {completed_count}," in train(arguments).stderr
    train(build_arguments(data, uninterrupted.path, epochs=12))

    assert not list(run.path.glob(".peakbox-*"))
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(
            load_weights(run.path / name), load_weights(uninterrupted.path / name)
        )
    with run.history_csv.open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["epoch"]) for row in rows] == [*range(1, 13)]
    assert (
        max(float(row["ap"] or 0) for row in rows) == find_best_epoch(run.load_state().history).ap
    )
    assert "best: epoch" in run.history_plot.read_text()


def test_best_checkpoint_is_kept_and_restored_on_resume(data, train, tmp_path, monkeypatch):
    scores = iter([10, 50, 20])
    monkeypatch.setattr(
        Trainer, "_validate_epoch", lambda _: {"ap": next(scores), "ap50": 0, "min_score": 0.9}
    )
    run = RunDirectory(tmp_path)
    train(build_arguments(data, tmp_path))
    second = load_weights(run.last_checkpoint)
    run.best_checkpoint.unlink()

    stderr = train(build_arguments(data, tmp_path, epochs=3)).stderr

    assert "The best is epoch 2, AP 50.00" in stderr
    assert "Its threshold is 0.9," in stderr
    torch.testing.assert_close(load_weights(run.best_checkpoint), second)
    assert not load_weights(run.last_checkpoint)["pred.0.1.weight"].equal(second["pred.0.1.weight"])
    assert build_draft_card(load_checkpoint(run.best_checkpoint), ExportOptions()).min_score == 0.9


@pytest.mark.slow
def test_distributed_training_shards_data_and_reduces_gradients(data, train, tmp_path):
    port = find_free_port()
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2")
    command = (*torchrun, "--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "peakbox")
    run = RunDirectory(tmp_path / "two")

    result = run_peakbox(
        *build_arguments(data, run.path, "--batch-size", 4),
        command=command,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in 2 processes") == result.stderr.count("Epoch 2 of 2") == 1
    steps = {int(item["step"]) for item in run.load_state().states["optimiser"]["state"].values()}
    assert steps == {2 * 16 // (2 * 4)}
    assert run.model.exists()
    single_process = train(build_arguments(data, run.path, "--batch-size", 4, epochs=3))
    assert "Resuming after epoch 2" in single_process.stderr


def test_other_runs_and_foreign_files_are_not_overwritten(data, train, tmp_path):
    run = RunDirectory(tmp_path / "run")
    train(build_arguments(data, run.path))
    before = read_files(run.path)
    changed = shutil.copytree(data, tmp_path / "changed")
    (changed / "labels/train/0.txt").write_text("")

    with pytest.raises(PeakboxError, match=r"differs in --seed\."):
        train(build_arguments(data, run.path, "--seed", 1))
    with pytest.raises(PeakboxError, match="differs in its images or labels"):
        train(build_arguments(changed, run.path))
    with run.acquire_lock(), pytest.raises(PeakboxError, match="Another run is training"):
        train(build_arguments(data, run.path))
    assert read_files(run.path) == before

    for name in ("last.pt", "best.pt", "history.csv", "label-faults.log", "mine.onnx"):
        directory = tmp_path / name / "mine"
        directory.mkdir(parents=True)
        torch.save({"model": {}}, directory / name)
        before = read_files(directory)
        with pytest.raises(PeakboxError, match="would be overwritten"):
            train(build_arguments(data, directory))
        assert read_files(directory) == before


@pytest.mark.slow
def test_run_inside_dataset_resumes_and_removes_only_own_temporary_files(train, tmp_path):
    shapes.save_yolo(tmp_path, {"": range(8)})
    for file in [*tmp_path.glob("*/*")]:
        file.rename(tmp_path / file.name)
    for directory in ("images", "labels"):
        (tmp_path / directory).rmdir()
    train(build_arguments(tmp_path, tmp_path / "run", epochs=1))
    for name in (".peakbox-last.pt-abc", ".peakbox-other.onnx-abc"):
        (tmp_path / "run" / name).mkdir()
    run = RunDirectory(tmp_path / "run")
    run.model.touch()
    blobs.draw_scene().save(run.check_image)

    assert "Resuming after epoch 1" in train(build_arguments(tmp_path, tmp_path / "run")).stderr
    assert [item.name for item in tmp_path.glob("run/.peakbox-*")] == [".peakbox-other.onnx-abc"]


@pytest.mark.slow
def test_full_disk_preserves_previous_checkpoint(data, train, tmp_path):
    train(build_arguments(data, tmp_path, epochs=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((tmp_path / "last.pt").stat().st_size - 9, limits[1])
    )
    try:
        with pytest.raises(OSError, match="too large"):
            train(build_arguments(data, tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(RunDirectory(tmp_path).load_state().history) == 1


@pytest.mark.slow
def test_diverged_epoch_is_not_saved(data, train, tmp_path, monkeypatch):
    train(build_arguments(data, tmp_path))
    before = load_weights(tmp_path / "last.pt")
    losses = small.SmallYolo.compute_losses
    monkeypatch.setattr(
        small.SmallYolo, "compute_losses", lambda *args: {"box": losses(*args)["box"] * torch.nan}
    )
    with pytest.raises(PeakboxError, match="diverged in epoch 3"):
        train(build_arguments(data, tmp_path, epochs=3))
    torch.testing.assert_close(load_weights(tmp_path / "last.pt"), before)


def test_all_issues_are_logged_with_control_characters_escaped(train, tmp_path):
    data = shapes.save_yolo(tmp_path / "data", {"": range(16)}, ["\x1b[2Jbox", "disc"])
    for seed in range(12):
        with (data / f"labels/{seed}.txt").open("a") as file:
            file.write("\n0 0.5 0.5 0 0.1")

    stderr = train(build_arguments(data, tmp_path / "run", epochs=1)).stderr

    listed = RunDirectory(tmp_path / "run").issue_log.read_text()
    assert "and 2 more" in stderr
    assert listed.count("has no area") == 12
    assert "\x1b" not in stderr + listed


def test_dense_dataset_increases_top_k(train, tmp_path):
    data = shapes.save_yolo(tmp_path / "data", {"train": range(4), "val": [4]})
    cells = [f"0 {x / 25} {y / 15} 0.04 0.05" for x in range(1, 25) for y in range(1, 15)]
    (data / "labels/val/4.txt").write_text("\n".join(cells))
    run = RunDirectory(tmp_path / "run")
    train(build_arguments(data, run.path, epochs=1))
    card = build_draft_card(load_checkpoint(run.best_checkpoint), ExportOptions())
    assert card.top_k == 3400  # for 336 objects


def test_validation_counts_every_detection(tmp_path):
    """Rank the only true positive after 150 false positives, so that a limit gives AP 0."""
    blobs.draw_scene().save(tmp_path / "a.png")
    boxes = np.array([(x, 0, x + 1, 9) for x in range(150)] + [(50, 50, 90, 90)], np.float32)
    rows = Candidates(boxes, np.linspace(0.9, 0.5, 151, dtype=np.float32), np.zeros(151, int))
    network = SimpleNamespace(eval=lambda: None, run=lambda preprocessed: rows)
    dataset = Dataset(["red"], [Sample(tmp_path / "a.png", None, [Box(0, 50, 50, 90, 90)])])
    assert evaluate_pipeline(network, blobs.CARD, dataset).ap50 == round(100 / 151, 2)


def test_newer_checkpoint_format_is_rejected(tmp_path):
    saved = torch.load(STORED / "run-1/last.pt")
    saved["peakbox"]["format"] = 2
    torch.save(saved, tmp_path / "last.pt")
    for read in (lambda: load_checkpoint(tmp_path / "last.pt"), RunDirectory(tmp_path).load_state):
        with pytest.raises(PeakboxError, match=r"format 2.*Upgrade"):
            read()


def test_stored_format_1_run_resumes(data, train, tmp_path):
    """Resume a run from an earlier release. Never regenerate these files."""
    run = RunDirectory(shutil.copytree(STORED / "run-1", tmp_path / "run"))
    (first,) = run.load_state().history
    options = ("--weights", run.path / "tiny.weights", "--device", "cpu")

    train([*map(str, ("train", data, "-o", run.path, "--epochs", 2, *options))])

    history, states = run.load_state().history, run.load_state().states["optimiser"]["state"]
    assert (history[0], len(history), int(states[0]["step"])) == (first, 2, 4)
    assert load_checkpoint(run.best_checkpoint).labels == shapes.CLASSES


def test_run_with_holdout_of_0_3_0_keeps_it(train, tmp_path, monkeypatch):
    data = shapes.save_yolo(
        tmp_path / "data", {f"clip{n}": range(4 * n, 4 * n + 4) for n in range(4)}
    )
    run = RunDirectory(tmp_path / "run")
    arguments = ["train", data, "-o", run.path, "--weights", STORED / "run-1/tiny.weights"]
    with monkeypatch.context() as patch:
        patch.setattr("peakbox_train.splits.split_by_source", split_by_file_name)
        train([*map(str, arguments), "--device", "cpu", "--epochs", "1"])
    run.val_split.unlink()

    result = train([*map(str, arguments), "--device", "cpu", "--epochs", "2"])

    assert "Resuming after epoch 1" in result.stderr
    # The two names with the lowest SHA-256, where a new run holds out a clip of four.
    names = sorted(f"{seed}.png" for seed in range(16))
    expected = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())[:2]
    assert [sample.image.name for sample in read_dataset(run.val_split).samples] == expected


def test_run_on_zero_based_voc_of_0_3_0_resumes(train, tmp_path, monkeypatch):
    data = shapes.save_voc(tmp_path / "data", {"train": range(4), "val": [4, 5]})
    arguments = ["train", data, "-o", tmp_path / "run", "--weights", STORED / "run-1/tiny.weights"]
    with monkeypatch.context() as patch:
        patch.setattr("peakbox.datasets.voc._get_index_base", lambda _: 0)
        train([*map(str, arguments), "--device", "cpu", "--epochs", "1"])
    result = train([*map(str, arguments), "--device", "cpu", "--epochs", "2"])
    assert "Resuming after epoch 1" in result.stderr


def assert_contains_fields(actual, expected):
    """Compare recursively, allowing `actual` to have keys that later releases added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains_fields(actual[key], value)
    else:
        assert actual == expected


def test_stored_0_3_0_run_resumes_with_every_field(data, train, tmp_path):
    """Resume 20 epochs that 0.3.0 trained with these options. Never regenerate the files."""
    run = RunDirectory(shutil.copytree(STORED / "run-1-0.3.0", tmp_path / "run"))
    stored = torch.load(run.last_checkpoint)
    stored_csv = run.history_csv.read_text()
    assert run.load_state().record.top_k == 2000
    card = build_draft_card(load_checkpoint(run.best_checkpoint), ExportOptions())
    assert (card.labels, card.min_score, card.top_k) == (shapes.CLASSES, 0.42, 2000)
    assert (card.input.width, card.input.height) == (64, 32)

    options = (
        *("--weights", STORED / "run-1/tiny.weights", "--cfg", STORED / "run-1/tiny.cfg"),
        *("--width", 64, "--height", 32, "--batch-size", 4, "--learning-rate", 0.05),
        *("--flips", "both", "--seed", 7, "--device", "cpu", "--epochs", 21),
    )
    train([*map(str, ("train", data, "-o", run.path, *options))])

    resumed = torch.load(run.last_checkpoint)
    assert_contains_fields(resumed["peakbox"], stored["peakbox"])
    assert resumed["state_dict"].keys() == stored["state_dict"].keys()
    before, after = stored["training"], resumed["training"]
    assert_contains_fields(after["identity"], before["identity"])
    for actual, expected in zip(after["history"][:-1], before["history"], strict=True):
        assert_contains_fields(actual, expected)
    optimizer_states = after["states"]["optimiser"]["state"].values()
    assert {int(state["step"]) for state in optimizer_states} == {21 * 16 // 4}
    assert run.history_csv.read_text().startswith(stored_csv)


@pytest.mark.parametrize("architecture", small.ARCHITECTURES, ids=lambda item: item.name)
def test_small_architectures_keep_stored_tensor_layout(architecture):
    """Pin tensor names, shapes and order (the optimizer's). A change needs a migration."""
    tensors = architecture.build({}.get).state_dict()
    listing = repr(
        [(architecture.to_checkpoint_key(key), *item.shape) for key, item in tensors.items()]
    )
    expected = json.loads((STORED / "small-tensors.json").read_text())[architecture.name]
    assert hashlib.sha256(listing.encode()).hexdigest() == expected
