"""The `peakbox` command with fault injection, controlled by files in `$FAULT_DIRECTORY`.

Inference fails on a magenta image, blocks on a yellow image while `hold` exists, and always fails
once `broken` exists. Each inference appends a byte to `runs`.
"""

import os
import time
from pathlib import Path

from peakbox.cli import main
from peakbox.engine.cpu.engine import CpuExecutor

FAULT_DIRECTORY = Path(os.environ["FAULT_DIRECTORY"])
original_run = CpuExecutor.run


def run_with_faults(slot, items):
    pixels = items[0].pixels
    color = tuple(pixels[pixels.shape[0] // 2, pixels.shape[1] // 2])
    with (FAULT_DIRECTORY / "runs").open("a") as counter_file:
        counter_file.write(".")
    while color == (255, 255, 0) and (FAULT_DIRECTORY / "hold").exists():
        time.sleep(0.01)
    if color == (255, 0, 255) or (FAULT_DIRECTORY / "broken").exists():
        raise RuntimeError("the device reports an error")
    return original_run(slot, items)


# The execution slot wraps both runtimes. Each worker imports this file, so it is patched too.
CpuExecutor.run = run_with_faults

if __name__ == "__main__":
    main()
