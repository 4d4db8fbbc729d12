"""Export replaces only an export of the same checkpoint, unless `--overwrite` is given."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

from peakbox.cli import app
from peakbox.errors import BadParameter
from peakbox.store.model_file import read_model_file
from peakbox_export import export_network
from tests.support.project import REPOSITORY

STORED = REPOSITORY / "tests/stored"
WEIGHTS = STORED / "run-1/tiny.weights"


def run_export(*arguments):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("existing", ["format-1.onnx", "format-3.onnx", "run-1/tiny.cfg"])
@pytest.mark.parametrize("source", [[WEIGHTS], ["cells-centernet", "--min-score", 0.5]])
def test_different_file_is_not_replaced(source, existing, tmp_path):
    output = shutil.copyfile(STORED / existing, tmp_path / "model.onnx")
    with pytest.raises(BadParameter, match="--overwrite"):
        run_export(*source, "-o", output)
    assert output.read_bytes() == (STORED / existing).read_bytes()


def test_python_api_does_not_replace_different_model(tmp_path):
    output = shutil.copyfile(STORED / "format-3.onnx", tmp_path / "model.onnx")
    with pytest.raises(BadParameter, match="overwrite=True"):
        export_network(
            torch.nn.Conv2d(3, 5, 8, 8),
            output,
            outputs="heat=output[0] size=output[1:3] sizes=log activation=sigmoid",
            **{"width": 32, "height": 32, "resize": "fit", "mean": (0, 0, 0), "std": (1, 1, 1)},
        )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_settings_of_stored_model_are_renewed(version, tmp_path):
    source = STORED / f"format-{version}.onnx"
    output = shutil.copyfile(source, tmp_path / "model.onnx")
    run_export(source, "-o", output, "--min-score", 0.75)
    assert read_model_file(output).card.min_score == 0.75
    run_export("cells-centernet", "-o", output, "--min-score", 0.5, "--overwrite")
    assert read_model_file(output).card.family == "centernet"


@pytest.mark.slow
def test_overwritten_model_is_renewed_from_its_checkpoint(tmp_path):
    output = shutil.copyfile(STORED / "format-3.onnx", tmp_path / "model.onnx")
    run_export(WEIGHTS, "-o", output, "--overwrite")
    run_export(WEIGHTS, "-o", output, "--top-k", 5)
    assert read_model_file(output).card.top_k == 5
