"""Training runs on the BCCD blood cell dataset, started when a benchmark first needs them."""

import subprocess
import sys
from pathlib import Path

from peakbox_train.run_directory import RunDirectory

_SHIPPED_BACKBONE = "--backbone mobilenetv3_small_100.lamb_in1k"
RUNS = {
    "cells-centernet": f"--arch centernet_small {_SHIPPED_BACKBONE}",
    "cells-cornernet": f"--arch cornernet_small {_SHIPPED_BACKBONE}",
    "centernet": "--arch centernet_small --epochs 30",
    "fcos": "--arch fcos_small --epochs 30",
    "ssd": "--arch ssd_small --epochs 30",
    "yolo": "--arch yolo_small --epochs 30",
}
# Long enough that int8 quantization can cause a measurable AP drop.
SHORT_RUNS = {"centernet-brief": "--arch centernet_small --epochs 6"}


def get_or_train_run(name: str, dataset_directory: Path, directory: Path) -> RunDirectory:
    run = RunDirectory(directory / name)
    if not run.model.is_file():
        options = (RUNS | SHORT_RUNS)[name].split()
        arguments = ["train", dataset_directory, "-o", run.path, "--flips", "both", *options]
        subprocess.run([sys.executable, "-m", "peakbox", *map(str, arguments)], check=True)
    return run
