"""One short run of `peakbox train` on drawn shapes, in mixed precision, ending with its export."""

import re
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.gpu_check.compare import MismatchError
from benchmarks.gpu_check.setup import Checks, Setup
from peakbox_train.run_directory import RunDirectory

_SPLITS = {"train": range(64), "val": range(64, 72)}
_EPOCH_COUNT = 14
_MIN_AP50 = 70


def list_checks(architecture: str, setup: Setup) -> Checks:
    yield "drawn shapes", partial(check_training, architecture, setup)


def check_training(architecture: str, setup: Setup) -> str:
    shapes = import_module("tests.support.shapes")  # not a static import, since tests are untyped
    with tempfile.TemporaryDirectory() as directory:
        dataset = shapes.save_yolo(Path(directory, "data"), _SPLITS)
        run = RunDirectory(Path(directory, "run"))
        arguments = [dataset, "-o", run.path, "--arch", architecture, "--device", setup.device]
        arguments += [
            "--epochs",
            _EPOCH_COUNT,
            "--learning-rate",
            0.005,
            *shapes.TINY_MODEL_OPTIONS,
        ]
        completed = subprocess.run(
            [sys.executable, "-m", "peakbox", "train", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        print(completed.stdout, file=sys.stderr)
        if completed.returncode:
            raise RuntimeError(f"exit status {completed.returncode}: {completed.stdout[-300:]}")
        history = run.load_state().history
    ap50 = max(epoch.ap50 or 0 for epoch in history)
    device_lines = re.findall(r"Training on [^.]*", completed.stdout)
    detail = (
        f"{' '.join(device_lines)}; {len(history)} epochs in "
        f"{sum(epoch.seconds for epoch in history):.0f} s; "
        f"loss {history[0].loss:.2f} to {history[-1].loss:.2f}; AP50 {ap50:.1f}"
    )
    if ap50 < _MIN_AP50:
        raise MismatchError(f"AP50 is below {_MIN_AP50}: {detail}")
    return detail
