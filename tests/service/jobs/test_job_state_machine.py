"""What cannot be recomputed is never deleted or replaced: seeded sequences of operations."""

import json
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from PIL import Image

from peakbox.errors import NotReady
from peakbox.jobs.resume import crash_guard
from tests.support.fake_jobs import (
    KILLED_STATUS,
    FakeCameras,
    FakeTarget,
    get_record_number,
    run_camera_job,
    run_file_job,
    run_in_child,
    save_numbered_image,
    touch_file,
)
from tests.support.jobs import read_csv_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

STEP_COUNT = 40
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 12))]


@pytest.fixture(autouse=True)
def _skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # a kill loses no written data
    monkeypatch.setattr(crash_guard, "MAX_CRASH_COUNT", STEP_COUNT)  # no input causes these kills


def read_lines(*paths):
    records = []
    for line in (line for path in paths if path.exists() for line in path.read_text().split("\n")):
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def run_or_kill(function, rng):
    """Run `function` to its end, or kill it at a random file operation. Return if it ended."""
    if rng.random() < 0.5:
        function()
        return True
    status = run_in_child(function, kill_after=rng.randrange(70))
    assert status in (0, KILLED_STATUS)
    return status == 0


class FileJobMachine:
    """Each image content has a unique number, which is also the x2 of its box."""

    def __init__(self, directory, format, is_watching, seed):
        self.directory, self.format, self.is_watching = directory, format, is_watching
        self.rng = random.Random(seed)
        self.output, self.state = directory / "out", directory / "out.peakbox"
        self.journal = self.output if format == "jsonl" else self.state / "journal.jsonl"
        self.inputs = {"anchor.png": 1}  # never changed, so that the job recognizes its inputs
        self.next_number = 2
        self.detected, self.edited, self.removed = set(), set(), set()
        save_numbered_image(directory / "in/anchor.png", 1)

    def save_input(self):
        name = self.rng.choice(["a.png", "a.bmp", "b.png", "day/a.png"])
        save_numbered_image(self.directory / "in" / name, self.next_number)
        self.inputs[name] = self.next_number
        self.next_number += 1

    def touch_input(self):
        touch_file(self.directory / "in" / self.rng.choice(sorted(self.inputs)))

    def delete_input(self):
        if names := sorted(self.inputs.keys() - {"anchor.png"}):
            name = self.rng.choice(names)
            (self.directory / "in" / name).unlink()
            del self.inputs[name]

    def edit_output(self):
        if self.format == "jsonl" and (records := read_lines(self.output)):
            record = self.rng.choice(records)
            record["detections"][0]["label"] = "corrected"
            self.edited.add(get_record_number(record))
            self.output.write_text("\n".join(map(json.dumps, records)))  # with no last newline
        elif self.format == "ultralytics" and (labels := self.list_labels()):
            path, number = self.rng.choice(labels)
            path.write_text("2" + path.read_text()[1:])
            self.edited.add(number)

    def remove_output(self):
        if self.format == "ultralytics" and (labels := self.list_labels()):
            path, number = self.rng.choice(labels)
            if images := self.list_images(path):
                for file in (path, *images):
                    file.unlink()
                self.removed.add(number)
        elif self.format == "csv" and self.output.exists():
            self.output.rename(self.directory / f"rotated-{self.rng.random()}")

    def run_job(self, can_kill=True):
        steps = () if self.is_watching else None
        job = partial(run_file_job, self.directory, "out", self.format, steps=steps)
        if run_or_kill(job, self.rng) if can_kill else job():
            self.check_complete_run()
        self.detected |= set(map(get_record_number, read_lines(self.journal)))

    def list_labels(self):
        paths = sorted(self.output.glob("labels/**/*.txt"))
        return [(path, round(float(path.read_text().split()[3]) * 250)) for path in paths]

    def list_images(self, label_path):
        path = self.output / "images" / label_path.relative_to(self.output / "labels")
        return [file for suffix in (".png", ".bmp") if (file := path.with_suffix(suffix)).exists()]

    def count_output_numbers(self):
        if self.format == "jsonl":
            return Counter(map(get_record_number, read_lines(self.output)))
        if self.format == "csv":
            return Counter(int(float(row["x2"])) for row in read_csv_rows(self.output))
        return Counter(number for _, number in self.list_labels())

    def check_nothing_is_lost(self):
        stored = read_lines(self.journal, *self.state.glob("archive/**/*.jsonl"))
        assert self.detected <= set(map(get_record_number, stored))
        if self.format == "jsonl":
            records = read_lines(self.output)
            corrected = [item for item in records if item["detections"][0]["label"] != "red"]
            assert set(map(get_record_number, corrected)) == self.edited
        elif self.format == "ultralytics":
            labels = self.list_labels()
            corrected = {number for path, number in labels if path.read_text()[0] == "2"}
            assert corrected == self.edited - self.removed
            assert not self.removed & {number for _, number in labels}
            for path, number in labels:
                for image_path in self.list_images(path):
                    with Image.open(image_path) as image:
                        assert image.getpixel((0, 0))[0] == number

    def check_complete_run(self):
        counts = self.count_output_numbers()
        assert set(counts.values()) <= {1}
        expected = set(self.inputs.values())
        if self.is_watching:
            expected |= self.detected
        if self.format == "csv" and self.is_watching:
            for path in self.directory.glob("rotated-*"):
                expected -= {int(float(row["x2"])) for row in read_csv_rows(path)}
        if self.is_watching or not (self.edited or self.removed):  # which may outlive an input
            assert expected - self.removed <= counts.keys()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_watching", [False, True])
@pytest.mark.parametrize("format", ["jsonl", "csv", "ultralytics"])
def test_file_job_loses_nothing(tmp_path, format, is_watching, seed):
    machine = FileJobMachine(tmp_path, format, is_watching, seed)
    weights = {
        machine.run_job: 5,
        machine.save_input: 4,
        machine.touch_input: 2,
        machine.delete_input: 1,
        machine.edit_output: 1,
        machine.remove_output: 1,
    }
    for operation in machine.rng.choices(list(weights), list(weights.values()), k=STEP_COUNT):
        operation()
        machine.check_nothing_is_lost()
    machine.run_job(can_kill=False)
    machine.check_nothing_is_lost()
    assert len(machine.detected) > 3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_camera_job_delivers_every_frame_to_an_output(tmp_path, format, seed):
    rng, output = random.Random(seed), tmp_path / f"door.{format}"
    journal = output if format == "jsonl" else tmp_path / "door.csv.peakbox/journal.jsonl"
    appended_log = tmp_path / "appended"
    appended_log.touch()

    def rotate_output():
        if output.exists():
            output.rename(tmp_path / f"door-{len(list(tmp_path.iterdir()))}.{format}")

    def on_frame(frame):
        with appended_log.open("a") as file:
            file.write(f"{frame}\n")
        if rng.random() < 0.05:
            rotate_output()

    def run_job(frame_count):
        target = FakeTarget(revision=rng.choice(["first", "second"]))
        with suppress(NotReady):
            run_camera_job(output, format, FakeCameras(frame_count, on_frame), target)

    for _ in range(STEP_COUNT // 2):
        if rng.random() < 0.25:
            rotate_output()
        elif format == "csv" and output.exists() and rng.random() < 0.15:
            output.write_bytes(output.read_bytes() + b"\r\n")
        else:
            run_or_kill(partial(run_job, rng.randrange(5)), rng)
    if journal.exists():
        run_job(0)

    read_output = read_csv_rows if format == "csv" else read_lines
    outputs = tmp_path.glob(f"door*.{format}")
    frames = Counter(int(record["frame"]) for path in outputs for record in read_output(path))
    expected = Counter(map(int, appended_log.read_text().split()))
    assert expected.total() > 5
    assert expected <= frames
