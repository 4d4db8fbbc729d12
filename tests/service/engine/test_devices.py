import mmap
import re
import struct

import onnxruntime
import pytest

from peakbox.engine import devices
from peakbox.engine.driver import EXTRA_RELEASE, SUPPORTED_CAPABILITIES, Driver
from peakbox.errors import SetupError
from tests.support.mock_cuda import PROVIDER, WHEEL

SUPPORTED_DRIVER, OLD_DRIVER, DRIVER_WITHOUT_GPU = (
    Driver(13, 2, 0),
    Driver(12, 1, 0),
    Driver(13, 0, 100),
)
CPU, GPU = ["onnxruntime"], ["onnxruntime-gpu"]


@pytest.fixture
def select_on_host(monkeypatch):
    def select_with(requested, wheels, driver):
        monkeypatch.setattr(
            devices.metadata, "distributions", lambda name: [name] * (name in wheels)
        )
        monkeypatch.setattr(devices, "find_driver", lambda: driver)
        return devices.select_device(requested)

    return select_with


@pytest.mark.parametrize(
    ("requested", "wheels", "driver", "gpu_count", "reason"),
    [
        ("auto", GPU, SUPPORTED_DRIVER, 2, "2 GPU"),
        ("cuda", GPU, SUPPORTED_DRIVER, 2, "2 GPU"),
        ("cpu", GPU, OLD_DRIVER, 0, "as requested"),
        ("auto", GPU, None, 0, "no NVIDIA driver"),
        ("auto", CPU, SUPPORTED_DRIVER, 0, "the `cpu` extra"),
    ],
)
def test_selected_device_and_reason(select_on_host, requested, wheels, driver, gpu_count, reason):
    device = select_on_host(requested, wheels, driver)
    assert device.gpu_count == gpu_count
    assert reason in device.reason


@pytest.mark.parametrize(
    ("requested", "wheels", "driver", "missing"),
    [
        ("cuda", CPU, SUPPORTED_DRIVER, "onnxruntime-gpu is not installed"),
        ("cuda", GPU, None, "no NVIDIA driver"),
        ("auto", GPU, OLD_DRIVER, "driver 580"),
        ("auto", GPU, DRIVER_WITHOUT_GPU, "shows no GPU"),
        ("cpu", CPU + GPU, None, "Both"),
        ("auto", [], None, "not installed"),
    ],
)
def test_error_names_missing_component(select_on_host, requested, wheels, driver, missing):
    with pytest.raises(SetupError, match=missing):
        select_on_host(requested, wheels, driver)


def test_cuda_12_wheel_accepts_older_driver(select_on_host, monkeypatch):
    monkeypatch.setattr(onnxruntime, "cuda_version", "12.8")
    assert select_on_host("cuda", GPU, OLD_DRIVER).gpu_count == 1
    with pytest.raises(SetupError, match="driver 525"):
        select_on_host("cuda", GPU, Driver(11, 1, 0))


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 0), (12, 0)])
def test_supported_capability_is_accepted(capability):
    assert Driver(13, 1, 0, (capability,)).incompatibility is None


def test_unknown_release_accepts_any_capability_that_its_cuda_supports():
    b200, v100 = Driver(13, 1, 0, ((10, 0),)), Driver(13, 1, 0, ((7, 0),))
    assert b200.find_incompatibility(13, "1.99.0") is None
    assert "capability 7.0" in v100.find_incompatibility(13, "1.99.0")
    assert v100.find_incompatibility(12, "1.26.0") is None


def test_error_names_unsupported_gpu_among_several():
    message = Driver(13, 2, 0, ((9, 0), (7, 0))).incompatibility
    assert message.startswith("GPU 1 has compute capability 7.0")
    assert "CUDA_VISIBLE_DEVICES" in message


def test_supported_capabilities_match_wheel(mock_cuda):
    assert list(WHEEL.glob(f"onnxruntime_gpu-{EXTRA_RELEASE}.*"))
    images = set()
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        # A "fat binary" starts with these bytes, and holds one image for each chip.
        for match in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", code):
            offset = match.end() + 8
            end = offset + struct.unpack_from("<Q", code, match.end())[0]
            while offset < end:
                kind, header, size, capability = struct.unpack_from("<H2xIQ12xI", code, offset)
                images.add((kind, divmod(capability, 10)))
                offset += header + size
        del match  # it holds the mapping open
    machine_code = 2  # and no PTX, which a driver could compile for a later chip
    assert images == {
        (machine_code, capability) for capability in SUPPORTED_CAPABILITIES[EXTRA_RELEASE]
    }
