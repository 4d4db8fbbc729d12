import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from peakbox.system.memory import MemoryBudget, get_usable_memory
from tests.support.blobs import encode_image
from tests.support.server import wait_until


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": "1000000", "pod/app/memory.max": "max"}),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_cgroup_limit_bounds_usable_memory(membership, files, tmp_path):
    assert get_usable_memory(tmp_path) > 1_000_000
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (paths | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_usable_memory(tmp_path) == 1_000_000


class BudgetConsumer:
    """A thread that acquires bytes from a budget, and holds them until `finish` is called."""

    def __init__(self, budget, size, is_short_lived=True):
        self.started = threading.Event()
        self._finished = threading.Event()
        waiting = len(budget.waiting)
        self._thread = threading.Thread(
            target=self._run, args=(budget, size, is_short_lived), daemon=True
        )
        self._thread.start()
        wait_until(lambda: self.started.is_set() or len(budget.waiting) > waiting)

    def _run(self, budget, size, is_short_lived):
        with suppress(CancelledError), budget.open_reservation(is_short_lived) as reservation:
            budget.acquire(reservation, size, self._finished.is_set)
            self.started.set()
            self._finished.wait()

    def finish(self):
        self._finished.set()
        self._thread.join()


def test_small_reservation_overtakes_only_while_large_one_is_blocked():
    budget = MemoryBudget(10)
    holder, large, overtaking = (
        BudgetConsumer(budget, 5),
        BudgetConsumer(budget, 10),
        BudgetConsumer(budget, 1),
    )
    assert overtaking.started.wait(30)
    long_lived = BudgetConsumer(budget, 1, is_short_lived=False)
    holder.finish()
    late = BudgetConsumer(budget, 1)
    assert [consumer.started.wait(0.1) for consumer in (large, long_lived, late)] == [False] * 3

    overtaking.finish()
    assert large.started.wait(30)
    assert budget.used_bytes == 10
    large.finish()
    for consumer in (long_lived, late):
        assert consumer.started.wait(30)
        consumer.finish()
    assert (budget.used_bytes, budget.waiting) == (0, [])


def test_cancelled_reservation_leaves_queue():
    budget = MemoryBudget(10)
    holder, large, behind = (
        BudgetConsumer(budget, 5),
        BudgetConsumer(budget, 10),
        BudgetConsumer(budget, 5, is_short_lived=False),
    )
    large.finish()
    assert behind.started.wait(30)
    assert not large.started.is_set()
    for consumer in (holder, behind):
        consumer.finish()


MEASURE_PEAK_MEMORY = """
import re, sys
from pathlib import Path
from peakbox.imaging.decode import decode_image

def read_kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

data, reserved = sys.stdin.buffer.read(), []
before = read_kilobytes("VmRSS")
decode_image(data, 10**9, lambda size: (int(sys.argv[1]),) * 2, reserved.append)
print((read_kilobytes("VmHWM") - before) * 1024 / reserved[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("mode", "format", "options", "min_side"),
    [
        ("RGB", "JPEG", {}, 9999),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}, 200),
        ("CMYK", "JPEG", {"progressive": True}, 200),
        ("RGBA", "PNG", {"compress_level": 1}, 200),
        ("I;16", "TIFF", {"compression": "tiff_lzw"}, 200),
        ("RGBA", "WEBP", {"method": 0}, 200),
        ("RGBA", "AVIF", {"speed": 10, "subsampling": "4:4:4"}, 200),
    ],
)
def test_peak_decoding_memory_is_within_reservation(mode, format, options, min_side):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = (
        Image.fromarray(np.full((2001, 3001, 4), 200, np.uint8))
        .convert("L" if ";" in mode else "RGBA")
        .convert(mode)
    )
    file = encode_image(image, format, exif=exif, **options)
    fraction = subprocess.check_output(
        [sys.executable, "-c", MEASURE_PEAK_MEMORY, str(min_side)], input=file
    )
    assert 0.15 < float(fraction) <= 1
