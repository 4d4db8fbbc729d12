"""`peakbox pull` from a directory or a loopback mirror. No publisher's URL is requested."""

import hashlib
import re
import shutil
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from peakbox import Detector
from peakbox.cli.pull import find_pulled_model_defect, pull
from peakbox.errors import PeakboxError
from peakbox.files import compute_sha256, get_home_directory
from peakbox.store import downloads
from peakbox.store.locate import get_pulled_model_path
from peakbox.store.model_file import read_model_file, write_model_file
from peakbox.store.zoo import DEFAULT_MODEL, ZOO, RemoteFile
from peakbox_export.load import load_source, load_zoo_entry
from peakbox_export.options import ExportOptions, build_draft_card, get_setting_sources
from peakbox_models.families.darknet.cfg import parse_cfg
from peakbox_models.families.darknet.network import Darknet
from peakbox_models.layouts.registry import FILE_LAYOUTS
from peakbox_models.registry import ARCHITECTURES
from tests.support.server import parse_result, run_peakbox, run_server
from tests.support.shared import REPOSITORY, get_test_data_path, save_darknet_case

DATA = b"weights" * 20_000
SHA256 = hashlib.sha256(DATA).hexdigest()


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    """Give subprocesses an empty mirror, and this process loopback-only name resolution."""
    monkeypatch.setenv("PEAKBOX_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PEAKBOX_MIRROR", str(tmp_path / "mirror"))
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "mirror").mkdir()
    getaddrinfo = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1"
        return getaddrinfo(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
            return
        data = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: self.server.truncate_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.requested_paths, server.truncate_at = {}, [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("PEAKBOX_MIRROR", f"{server.url}/zoo/")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def create_entry(server, sha256):
    return replace(ZOO["yolox-nano"], files=(RemoteFile(f"{server.url}/published/a.onnx", sha256),))


def list_stored_files():
    return [path for path in get_home_directory().rglob("*") if path.is_file()]


@pytest.mark.slow
def test_pulled_model_runs_by_name(mirror):
    data = get_test_data_path("data/weights/ultraface-ssd/version-RFB-320.onnx").read_bytes()
    mirror.files["/zoo/version-RFB-320.onnx"] = data
    image = get_test_data_path("data/coco/images/000000497599.jpg")

    process = run_peakbox("pull", "ultraface-rfb-onnx")

    assert process.returncode == 0, process.stderr
    assert "1: face  (zoo)" in process.stderr
    assert re.findall(r"(?m)^(\S+) .*pulled$", run_peakbox("pull").stdout) == ["ultraface-rfb-onnx"]
    with Detector("ultraface-rfb-onnx", device="cpu", rewrite=False) as detector:
        detections = detector.detect(image, min_score=0.7).detections
    # Reference: the original file, run directly.
    pixels = cv2.resize(cv2.imread(image)[..., ::-1], (320, 240)).transpose(2, 0, 1)[None]
    original = ort.InferenceSession(data, providers=["CPUExecutionProvider"])
    scores, boxes = original.run(None, {"input": (pixels.astype("float32") - 127) / 128})
    best = scores[0, :, 1].argmax()
    assert (detections[0].label, detections[0].score) == (
        "face",
        pytest.approx(scores[0, best, 1], abs=1e-3),
    )
    assert detections[0].box == pytest.approx(
        boxes[0, best] * (cv2.imread(image).shape[1::-1] * 2), abs=1
    )


@pytest.mark.parametrize(
    ("name", "directory"),
    [
        ("darknet-yolo-fastest", "yolo-fastest"),
        ("darknet-yolo-fastest-xl", "yolo-fastest"),
        ("ultraface-rfb", "ultraface-ssd"),
        ("yolox-nano", "yolox"),
    ],
)
def test_directory_mirror_files_load_with_labels(name, directory, monkeypatch):
    monkeypatch.setenv("PEAKBOX_MIRROR", str(get_test_data_path(f"data/weights/{directory}")))
    card, entry = build_draft_card(load_zoo_entry(ZOO[name]), ExportOptions()), ZOO[name]
    assert (card.labels, card.family) == (entry.labels, entry.family)
    assert list_stored_files() == []


def test_default_model_uses_mirror(mirror):
    with pytest.raises(PeakboxError, match="404"):
        pull(DEFAULT_MODEL)
    assert mirror.requested_paths == ["/zoo/detr-resnet-50/model.safetensors"]


@pytest.mark.parametrize("sha256", [SHA256, SHA256[:8], ""])
def test_file_is_downloaded_once(sha256, mirror):
    mirror.files["/zoo/a.onnx"] = DATA
    for _ in range(2):
        (path,) = downloads.fetch_files(create_entry(mirror, sha256))
    assert (path.read_bytes(), mirror.requested_paths) == (DATA, ["/zoo/a.onnx"])


def test_entry_url_is_used_without_mirror(mirror, monkeypatch):
    monkeypatch.setenv("PEAKBOX_MIRROR", "")
    mirror.files["/published/a.onnx"] = DATA
    assert downloads.fetch_files(create_entry(mirror, SHA256))[0].read_bytes() == DATA


def test_corrupted_cached_file_is_downloaded_again(mirror):
    mirror.files["/zoo/a.onnx"] = DATA
    downloads.fetch_files(create_entry(mirror, SHA256))[0].write_bytes(b"damaged")
    assert downloads.fetch_files(create_entry(mirror, SHA256))[0].read_bytes() == DATA


@pytest.mark.parametrize(
    ("served", "truncate_at", "sha256", "message"),
    [
        (DATA + b"!", None, SHA256, "not the published file"),
        (DATA + b"!", None, SHA256[:8], "not the published file"),
        (DATA, 100_000, "", "Cannot download"),
        (None, None, "", "(?s)404.*copy of .*/published/a.onnx"),
        (b"<html>Sign in</html>", None, "", "not an ONNX file"),
    ],
    ids=["wrong hash", "wrong hash prefix", "truncated", "missing", "HTML page"],
)
def test_failed_download_leaves_no_file(served, truncate_at, sha256, message, mirror):
    mirror.files, mirror.truncate_at = {"/zoo/a.onnx": served} if served else {}, truncate_at
    with pytest.raises(PeakboxError, match=message):
        load_zoo_entry(create_entry(mirror, sha256))
    assert (list_stored_files(), mirror.requested_paths) == ([], ["/zoo/a.onnx"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("ultraface-rfb", "not the published file"), ("yolox-s", "not an ONNX file")],
)
def test_invalid_mirror_file_is_rejected_and_kept(name, message, tmp_path):
    with pytest.raises(PeakboxError, match=f"Put a copy of {ZOO[name].files[0].url} there"):
        load_zoo_entry(ZOO[name])
    file = tmp_path / "mirror" / ZOO[name].files[0].path
    file.write_bytes(DATA)
    with pytest.raises(PeakboxError, match=message):
        load_zoo_entry(ZOO[name])
    assert file.read_bytes() == DATA


def test_zoo_labels_require_matching_hash(tmp_path):
    stem = get_test_data_path("data/weights/yolo-fastest/yolo-fastest-1.1")
    weights = shutil.copyfile(f"{stem}.weights", tmp_path / "renamed.weights")
    shutil.copyfile(f"{stem}.cfg", tmp_path / "renamed.cfg")

    loaded = load_source(str(weights), None, None, ExportOptions())
    assert (loaded.labels[16], get_setting_sources(loaded, ExportOptions())["labels"]) == (
        "dog",
        "zoo",
    )

    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert load_source(str(weights), None, None, ExportOptions()).labels is None


def test_matching_hash_applies_zoo_size_without_assumptions(monkeypatch):
    """Cover cases like MMDetection's YOLOv3s, which differ only in input size."""
    path = str(get_test_data_path("data/weights/ultraface-ssd/version-RFB-320.pth"))
    monkeypatch.setitem(ZOO, "ultraface-rfb", replace(ZOO["ultraface-rfb"], width=160, height=120))
    loaded = load_source(path, None, None, ExportOptions())
    assert (loaded.defaults.input.width, loaded.defaults.input.height) == (160, 120)
    assert loaded.assumptions == ()
    assert build_draft_card(loaded, ExportOptions(width=640, height=480)).input.width == 640


def test_torchvision_91_ids_map_to_80_coco_labels(tmp_path):
    entry = replace(ZOO["torchvision-ssdlite320"], files=(RemoteFile("http://127.0.0.1/lite.pth"),))
    network = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    torch.save(network.state_dict(), tmp_path / "mirror/lite.pth")
    card = build_draft_card(load_zoo_entry(entry), ExportOptions())
    # Minus the background.
    assert (card.labels[16], card.class_channels[16]) == ("dog", 18 - 1)


def store_old_copy(name, sha256=None, labels=None):
    """Store a format 2 file under `name`, by default with the entry's hash and labels."""
    source, path = REPOSITORY / "tests/stored/format-2.onnx", get_pulled_model_path(name)
    changes = {
        "checkpoint_sha256": sha256 or ZOO[name].files[0].sha256,
        "labels": labels or ZOO[name].labels,
    }
    path.parent.mkdir(parents=True)
    write_model_file(ir.load(source), read_model_file(source).card.model_copy(update=changes), path)
    return path


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "darknet-yolov3-tiny"])
def test_outdated_copy_stays_usable_until_replaced(name, capsys):
    before = store_old_copy(name).read_bytes()
    pull(None)
    assert re.search(f"(?m)^{name} .*outdated", capsys.readouterr().out)
    with pytest.raises(PeakboxError, match="PEAKBOX_MIRROR has no file"):
        pull(name)
    assert get_pulled_model_path(name).read_bytes() == before


@pytest.mark.parametrize(
    ("name", "labels"),
    [("darknet-yolov3", None), (DEFAULT_MODEL, None), ("darknet-yolov3-tiny", ("a", "b", "c"))],
)
def test_valid_old_copy_and_own_model_are_kept(name, labels):
    before = store_old_copy(name, "0" * 64, labels).read_bytes()
    pull(name)  # the empty mirror would fail a download
    assert get_pulled_model_path(name).read_bytes() == before


@pytest.mark.slow
def test_pull_replaces_outdated_copy(tmp_path, monkeypatch):
    name = "darknet-yolov3-tiny"
    save_darknet_case("v3", tmp_path / "mirror")
    files = (RemoteFile("http://127.0.0.1/v3.weights"), RemoteFile("http://127.0.0.1/v3.cfg"))
    monkeypatch.setitem(ZOO, name, replace(ZOO[name], files=files, width=96, height=96))
    own_model = store_old_copy(name, "0" * 64).read_bytes()
    pull(name)
    assert get_pulled_model_path(name).read_bytes() == own_model
    shutil.rmtree(get_pulled_model_path(name).parent)
    store_old_copy(name, compute_sha256(tmp_path / "mirror/v3.weights"))
    assert "half their size" in find_pulled_model_defect(name)

    pull(name)

    assert find_pulled_model_defect(name) is None
    assert read_model_file(get_pulled_model_path(name)).card.architecture == "darknet"


def read_tiny_cfgs():
    """Return yolov3-tiny's cfg as 0.2.0 pulled it, and as the weights were trained."""
    later = get_test_data_path("data/weights/darknet-cfg/yolov3-tiny.cfg").read_bytes()
    return later, later.replace(b"mask = 0,1,2", b"mask = 1,2,3")


def create_tiny_weights(cfg):
    """Return zero weights, with biases that make the last layer's first anchor confident."""
    tensors = Darknet(parse_cfg(cfg.decode())).state_dict().values()
    values = np.zeros(sum(t.numel() for t in tensors if t.is_floating_point()), "<f4")
    last_biases = values[-255 * 257 :][:255]  # they come before 255 kernels of 256 values
    last_biases[4:6] = 9  # objectness, and the first class
    return np.array([0, 2, 0, 0, 0], "<i4").tobytes() + values.tobytes()


def test_yolov3_tiny_entry_differs_from_later_cfg_only_in_mask():
    assert (
        hashlib.sha256(read_tiny_cfgs()[1]).hexdigest()
        == ZOO["darknet-yolov3-tiny"].files[1].sha256
    )


@pytest.mark.slow
def test_serve_replaces_outdated_copy_and_cfg(mirror):
    name, (later, original) = "darknet-yolov3-tiny", read_tiny_cfgs()
    store_old_copy(name, hashlib.sha256(create_tiny_weights(original)).hexdigest())
    (get_home_directory() / "downloads").mkdir()
    (get_home_directory() / "downloads/yolov3-tiny.cfg").write_bytes(later)
    (get_home_directory() / "downloads/yolov3-tiny.weights").write_bytes(
        create_tiny_weights(original)
    )
    mirror.files["/zoo/yolov3-tiny.cfg"] = original
    image = cv2.imencode(".png", np.zeros((416, 416, 3), np.uint8))[1].tobytes()

    with run_server(name, "--no-rewrite") as server:
        detections = parse_result(server.detect(image)).detections

    assert mirror.requested_paths == ["/zoo/yolov3-tiny.cfg"]
    assert find_pulled_model_defect(name) is None
    boxes = np.array([detection.box for detection in detections])
    # The cfg's second anchor. With the later mask, it would be the first, of 10 by 14.
    assert (boxes[:, 2:] - boxes[:, :2]).max(0) == pytest.approx([23, 27], abs=0.1)


def test_unknown_name_error_has_suggestion():
    with pytest.raises(PeakboxError, match="Did you mean darknet-yolov4-tiny"):
        pull("yolov4_tiny")


def test_every_published_url_has_entry_with_hash():
    rows = re.findall(
        r"\| (https://\S+) \| ([^|]+) \|", get_test_data_path("reference/zoo.md").read_text()
    )
    published = {url: "".join(re.findall(r"`(\w+)`", sha256)) for url, sha256 in rows}
    entries = [entry for entry in ZOO.values() if not entry.repository]
    assert {file.url: file.sha256 for entry in entries for file in entry.files} == published


def test_every_entry_has_valid_architecture_and_is_documented():
    page = (REPOSITORY / "docs/zoo.md").read_text()
    for name, entry in ZOO.items():
        assert f"`{name}`" in page
        if entry.arch:
            assert (ARCHITECTURES | FILE_LAYOUTS)[entry.arch].defaults.family == entry.family
    paths = [file.path for entry in ZOO.values() for file in entry.files]
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize(
    ("stem", "cfg_index", "expected_mode", "expected_label"),
    [
        ("yolov3-tiny", 1, "fit", "person"),
        ("mine", 1, "stretch", "0"),
        ("yolov3-tiny", 0, "stretch", "0"),
    ],
)
def test_published_darknet_weights_are_recognized_by_name_and_cfg(
    stem, cfg_index, expected_mode, expected_label, tmp_path
):
    cfg, weights = read_tiny_cfgs()[cfg_index], tmp_path / f"{stem}.weights"
    weights.with_suffix(".cfg").write_bytes(cfg)
    weights.write_bytes(create_tiny_weights(cfg))
    card = build_draft_card(load_source(str(weights), None, None, ExportOptions()), ExportOptions())
    assert (card.input.resize.mode, card.labels[0]) == (expected_mode, expected_label)
    assert "--resize" in card.assumptions[0]


def test_resize_option_removes_darknet_assumption(tmp_path):
    save_darknet_case("v3", tmp_path)
    options = ExportOptions(resize="letterbox")
    assert load_source(str(tmp_path / "v3.weights"), None, None, options).assumptions == ()
