"""The client in an interpreter that can import only the base dependencies."""

import io
import json
import os
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

from peakbox import Client, extras
from peakbox.errors import BadImage
from peakbox.imaging import inputs, pillow_only
from tests.support.blobs import draw_scene, encode_image
from tests.support.server import run_peakbox
from tests.support.shared import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
PYTHON = (sys.executable, "-S")  # without site-packages


def link_distributions(requirements, directory):
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (directory / name).exists():
                    (directory / name).symlink_to(distribution.locate_file(name))
            link_distributions(distribution.requires or [], directory)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    link_distributions(PROJECT["dependencies"], directory)
    sources = [REPOSITORY / name for name in ("service", "models", "export")]
    return {"PYTHONPATH": os.pathsep.join(map(str, [directory, *sources]))}


SCRIPT = """
import asyncio, sys
from PIL import Image
import peakbox

client = peakbox.Client(sys.argv[1])
result = client.detect("in.png")
assert list(client.detect_many([Image.open("in.png")])) == [result]
assert asyncio.run(peakbox.AsyncClient(sys.argv[1]).detect("in.png")) == result
assert client.card.labels
result.draw("in.png").save("out.png")
print(result.model_dump_json())
for call in (lambda: result.boxes, lambda: client.detect_video("a.mp4"), lambda: peakbox.Detector):
    try:
        call()
    except peakbox.PeakboxError as error:
        print(str(error).splitlines()[-1])
"""


def test_client_detects_and_draws_and_other_calls_name_their_extra(environment, server, tmp_path):
    draw_scene(red=(20, 30, 120, 90)).save(tmp_path / "in.png")
    command = [*PYTHON, "-c", SCRIPT, server.url]
    finished = subprocess.run(
        command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr

    result_json, *install_commands = finished.stdout.splitlines()
    with Client(server.url) as client:
        expected = client.detect(tmp_path / "in.png")
    assert result_json == expected.model_dump_json()
    drawing = np.asarray(Image.open(tmp_path / "out.png"))
    np.testing.assert_array_equal(drawing, expected.draw(tmp_path / "in.png"))
    requirements = [shlex.split(line)[-1] for line in install_commands]
    assert requirements == [".[arrays]", ".[video]", ".[cpu]"]


@pytest.mark.parametrize(
    ("arguments", "expected_extras"),
    [
        ("serve cells-centernet", "cpu"),
        ("detect a.jpg", "tools"),
        ("export a.pth -o a.onnx", "cpu,export"),
    ],
)
def test_command_prints_the_install_command(environment, tmp_path, arguments, expected_extras):
    command = (*PYTHON, "-m", "peakbox")
    finished = run_peakbox(*arguments.split(), command=command, env=environment, cwd=tmp_path)
    assert finished.returncode == 1
    assert finished.stderr.endswith(f"{sys.executable} '.[{expected_extras}]'\n"), finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({}, ["peakbox[cpu]==1.2"]),
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, ["--editable", "/a b[cpu]"]),
        ({"url": "file:///a.whl", "archive_info": {}}, ["peakbox[cpu] @ file:///a.whl"]),
        (
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "f00d"}},
            ["peakbox[cpu] @ git+file:///a@f00d"],
        ),
    ],
)
def test_install_command_names_the_installed_source(origin, expected, tmp_path, monkeypatch):
    (directory := tmp_path / "peakbox-1.2.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: peakbox\nVersion: 1.2\n")
    if origin:
        (directory / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert shlex.split(extras.format_install_command("cpu"))[-len(expected) :] == expected


def test_repeated_requirement_lists_agree():
    optional = PROJECT["optional-dependencies"]
    assert set(optional["arrays"]) < set(optional["tools"]) < set(optional["export"])
    for extra in ("cpu", "gpu", "heic", "plots", "tables", "video"):
        assert "peakbox[tools]" in optional[extra]


def generate_images():
    noise = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
    yield from (noise, noise[..., 2::-1], noise[..., :1], noise[..., 0])
    for mode in ("1", "L", "LA", "P", "RGBA", "CMYK"):
        yield Image.fromarray(noise).convert(mode)
    levels = noise[..., 0] * np.uint16(16)
    yield Image.fromarray(levels)
    yield Image.fromarray(levels.astype(">u2"))
    yield Image.open(
        io.BytesIO(encode_image(Image.fromarray(levels), transparency=int(levels[0, 0])))
    )
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        yield Image.open(
            io.BytesIO(encode_image(Image.fromarray(noise[..., :3]), "JPEG", exif=exif))
        )


@pytest.mark.parametrize("image", list(generate_images()))
def test_pillow_png_decodes_to_the_same_pixels_as_detector_input(image):
    actual = inputs.load_image(pillow_only.encode_png(image), 1000)
    expected = inputs.load_image(image, 1000)
    assert (actual.size, actual.notes) == (expected.size, expected.notes)
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def test_pillow_decoding_scales_16_bit_values_and_rejects_non_images():
    file = encode_image(Image.fromarray(np.array([[0, 2048, 4095]], np.uint16)))
    assert np.asarray(pillow_only.decode_with_pillow(file))[0, :, 0].tolist() == [0, 127, 255]
    with pytest.raises(BadImage, match="Pillow cannot read"):
        pillow_only.decode_with_pillow(b"text")
