"""Device selection, mixed precision and distributed setup."""

from datetime import timedelta
from functools import partial

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor, nn

from peakbox.config import DeviceChoice
from peakbox.errors import SetupError
from peakbox.system.cores import count_usable_cores

_MAX_LOADER_WORKERS = 8


def create_accelerator(device: DeviceChoice, mixed_precision: bool) -> Accelerator:
    """Create the Accelerator. Under `torchrun`, this also joins the process group."""
    use_cuda = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not use_cuda:
        raise SetupError("PyTorch finds no CUDA device. Check the driver, or use --device cpu.")
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))
    torch.backends.cudnn.benchmark = True  # the input shape is static
    return Accelerator(
        cpu=not use_cuda,
        mixed_precision=_select_mixed_precision(use_cuda) if mixed_precision else "no",
        kwargs_handlers=[
            # For some timm models.
            DistributedDataParallelKwargs(find_unused_parameters=True),
            # Ranks wait while rank 0 validates.
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),
        ],
    )


def _select_mixed_precision(use_cuda: bool) -> str:
    """Select the autocast type, avoiding emulated bfloat16, which is slower than float32."""
    if use_cuda:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "no"


def disable_unsafe_cpu_autocast(network: nn.Module) -> None:
    """Run two kinds of convolution in float32 on a CPU.

    In bfloat16, depthwise gradients are far slower, and strided gradients are incorrect on a
    feature map of width 1.
    """

    def forward(conv: nn.Conv2d, x: Tensor) -> Tensor:
        if x.is_cpu and (conv.groups > 1 or x.shape[3] == 1):
            with torch.autocast("cpu", enabled=False):
                return type(conv).forward(conv, x.float())
        return type(conv).forward(conv, x)

    for conv in network.modules():
        if isinstance(conv, nn.Conv2d):
            conv.forward = partial(forward, conv)  # type: ignore[method-assign]


def get_loader_worker_count(accelerator: Accelerator) -> int:
    """Return the DataLoader's `num_workers`: 0 on a CPU, whose cores the network uses."""
    if accelerator.device.type == "cpu":
        return 0
    local_process_count = min(accelerator.num_processes, torch.cuda.device_count())
    return max(1, min(_MAX_LOADER_WORKERS, count_usable_cores() // local_process_count - 1))
