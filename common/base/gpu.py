"""Finds this machine's GPU, its size and its best precision, and says so if a run does not use them."""

import os
import re
import shutil
import sys
from typing import Any

import psutil
import torch
from accelerate.utils import parse_flag_from_env

from .console import quoted
from .devices import GPU_TYPES

_AMD_WITHOUT_BF16 = re.compile(r"gfx(8|90[02469c]|10\d\d)")  # torch says that all have it
_DRIVER_TOOLS = {"nvidia-smi": "NVIDIA", "amd-smi": "AMD", "rocm-smi": "AMD", "xpu-smi": "Intel"}


def gpu_module() -> Any:
    """`torch.cuda`, or its like for the GPU that torch can use here. None if there is none."""
    return next((module for module in map(torch.get_device_module, GPU_TYPES) if module.is_available()), None)


def gpu_device() -> torch.device:
    return torch.device(gpu_module().__name__.removeprefix("torch."))


def gpu_shares_ram() -> bool:
    return gpu_module() is torch.mps


def gpu_name() -> str:
    return "Apple GPU" if gpu_module() is torch.mps else gpu_module().get_device_name()


def gpu_memory() -> tuple[int, int]:
    """The bytes that this process can have, its cache included, and the whole GPU's."""
    if (gpu := gpu_module()) is torch.mps:
        free, total = psutil.virtual_memory().available + gpu.driver_allocated_memory(), gpu.recommended_max_memory()
        return min(free, total), total
    free, total = gpu.mem_get_info()
    return free + gpu.memory_reserved(), total


def limit_allocator(size: float) -> None:
    """torch frees its cache only when memory is refused. A Mac swaps instead, and Windows' drivers spill into RAM."""
    gpu_module().set_per_process_memory_fraction(min(1.0, max(1, size) / gpu_memory()[1]))


def install_torch_command(backend: str = "auto") -> str:
    options = ["--python", sys.executable, "--reinstall-package", "torch", "--torch-backend", backend]
    return f"uv pip install {quoted(*options)} torch=={torch.__version__.partition('+')[0]}"


def unused_gpu_notice() -> str | None:
    """For a run on the CPU, unless CUDA_VISIBLE_DEVICES hides the GPUs on purpose."""
    if gpu_module():
        return (
            "notice: this run is on the CPU, as ACCELERATE_USE_CPU, --cpu or Accelerate's config asks. To use the GPU, "
            "unset the variable, and start the script with `python` in place of `accelerate launch`."
        )
    maker = next((maker for tool, maker in _DRIVER_TOOLS.items() if shutil.which(tool)), None)
    if not maker or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return (
        f"notice: this run is on the CPU. This machine has a driver for an {maker} GPU, but torch {torch.__version__} "
        f"finds none. To get a torch that suits the driver (`pip install uv` gets uv):\n{install_torch_command()}"
    )


def best_precision(planned_device: str | None = None, on_cpu_too: bool = False) -> str:
    """The fastest precision here, or with --dry_run, on the kind of device that is planned for."""
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") if planned_device is None else planned_device == "cpu"
    if not on_cpu and gpu_module():
        return "bf16" if _has_fast_bf16(gpu_module()) else "fp16"
    if not on_cpu and planned_device:
        return "bf16"
    # Other CPUs emulate bf16, which is far slower than fp32.
    has_bf16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16")
    return "bf16" if on_cpu_too and has_bf16 else "no"


def _has_fast_bf16(gpu: Any) -> bool:
    if torch.version.hip:
        return not _AMD_WITHOUT_BF16.match(gpu.get_device_properties().gcnArchName)
    return gpu is torch.mps or gpu.is_bf16_supported(including_emulation=False)


def use_precision(accelerator: Any, precision: str) -> None:
    """Set up an `Accelerator` that has prepared nothing yet. On a CPU, it would itself leave fp16 without scaling."""
    accelerator.state._mixed_precision, accelerator.native_amp = precision, precision != "no"  # noqa: SLF001
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type) if precision == "fp16" else None


def precision_hints(precision: str | None, device: torch.device) -> list[str]:
    if device.type in GPU_TYPES and precision == "no":
        return ["hint: fp32 is slow on a GPU. --mixed_precision auto is faster, and takes less memory"]
    if device.type in GPU_TYPES and precision == "bf16" and not _has_fast_bf16(torch.get_device_module(device)):
        return ["hint: this GPU only emulates bf16, which is slow. --mixed_precision auto takes fp16 here"]
    return []
