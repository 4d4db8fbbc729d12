"""The scripts in examples/, run with their documented commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from peakbox import Result
from tests.support.blobs import assert_detections
from tests.support.jobs import make_image_names, save_images
from tests.support.namespaces import build_loopback_prefix
from tests.support.shared import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def boxes(tmp_path):
    return save_images(tmp_path, make_image_names(3))


@pytest.fixture
def run_command(server, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PEAKBOX_URL": server.url, "PATH": path, "no_proxy": "127.0.0.1"}
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=env, text=True)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(run_command, boxes):
    response = run_command(EXAMPLES / "curl.sh", "photos/001.png")
    assert_detections(Result.model_validate_json(response), red=boxes["photos/001.png"])


@pytest.mark.slow
def test_draw_boxes(run_command, boxes, tmp_path):
    stdout = run_command(sys.executable, EXAMPLES / "draw_boxes.py", "photos/001.png", "boxes.png")
    assert stdout == "red 0.9 (1.0, 0.0, 111.0, 60.0)\n"
    assert Image.open(tmp_path / "boxes.png").getpixel((50, 59)) != (255, 0, 0)


@pytest.mark.slow
def test_count_async(run_command, boxes):
    assert (
        run_command(sys.executable, EXAMPLES / "count_async.py", *boxes, "absent.png") == "3 red\n"
    )


@pytest.mark.slow
def test_folder_job(run_command, boxes, tmp_path):
    run_command(EXAMPLES / "folder_job.sh", "photos/", "results/")
    assert (tmp_path / "results/boxes.csv").read_text().count('"red"') == 3
    assert len(list(tmp_path.glob("results/drawn/*.jpg"))) == 3


@pytest.mark.heavy
def test_ray_job(blobs_model, boxes, tmp_path):
    import pyarrow.parquet

    (tmp_path / "photos/text.png").write_text("not an image")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    command = [sys.executable, EXAMPLES / "ray_job.py", blobs_model, "photos", "results"]

    subprocess.run(
        [*build_loopback_prefix(), *command],
        cwd=tmp_path,
        env=os.environ | env,
        timeout=900,
        check=True,
    )

    rows = pyarrow.parquet.read_table(tmp_path / "results").to_pylist()
    *good, bad = sorted(rows, key=lambda row: row["path"])
    for row, (name, box) in zip(good, boxes.items(), strict=True):
        assert (row["path"], row["error"]) == (str(tmp_path / name), "")
        assert_detections(Result.model_validate_json(row["result"]), red=box)
    assert "not an image" in bad["error"]
