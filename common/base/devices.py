"""Finds devices, measures their memory, and tells their allocators when to give it back."""

import contextlib
import ctypes
import gc
import mmap
import os
import platform
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import parse_flag_from_env, recursively_apply, send_to_device

from .console import quoted
from .errors import UsageError

GPU_TYPES = ("cuda", "xpu", "mps")  # NVIDIA's and AMD's, Intel's, and Apple's
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_HEAP_SLACK = 0.1
_private_peaks: list[int] = []
_NOT_GLIBC = (AttributeError, OSError, TypeError)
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


def named_device(name: str | None, flag: str, compute: torch.device) -> torch.device:
    if name is None or name == compute.type:
        return torch.empty(0, device=compute).device
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except Exception as error:  # torch raises a different type for each kind of missing device
        reason = str(error).partition("\n")[0][:120]
        raise UsageError(f"--{flag} {name} is not available ({reason}). Use cpu, or a GPU such as cuda:1.") from error
    return probe.device


def upload(data: Any, device: torch.device) -> Any:
    """Tensors, also within dicts and tuples, on `device`. From pinned memory, the host need not wait for a GPU."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # the system may refuse to pin more
            data = recursively_apply(torch.Tensor.pin_memory, data)
    return send_to_device(data, device, non_blocking=device.type == "cuda")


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


def memory_in_use(device: torch.device) -> int:
    """On a CPU, the process's resident memory; elsewhere, the device's tensors."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    if device.type in GPU_TYPES:
        return torch.get_device_module(device).memory_allocated(device)
    return psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # with the cache, which stays near the peak
    if device.type in GPU_TYPES:
        return torch.get_device_module(device).max_memory_allocated(device)
    if _private_peaks:
        return _private_peaks[-1]
    status = Path("/proc/self/status")  # unlike getrusage, this does not count the launcher's peak
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on a Mac


@contextlib.contextmanager
def private_memory_watched() -> Iterator[None]:
    """Make `peak_memory` on a CPU leave out mapped files, and keep it near what is in use.

    Linux keeps no such peak, so a thread samples it. The thread also has the heap give back its holes, which glibc
    does not reuse for an aligned tensor of the same size.
    """
    done = threading.Event()

    def watch() -> None:
        most_in_use = 0
        while not done.wait(0.01):
            private = _private_bytes()
            _private_peaks[-1] = max(_private_peaks[-1], private)
            if private > most_in_use * (1 + _HEAP_SLACK):
                _trim_heap()
                most_in_use = max(most_in_use, _private_bytes())

    _private_peaks.append(_private_bytes())
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _private_peaks.pop()


def _private_bytes() -> int:
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())))


def has_expandable_segments() -> bool:
    """Windows has none, and under WSL2 they depend on the driver. They are turned on only for NVIDIA's GPUs."""
    is_nvidias = not (torch.version.hip or torch.version.xpu)
    return is_nvidias and platform.system() == "Linux" and "microsoft" not in platform.release().lower()


def configure_allocator(device: torch.device) -> None:
    """Keep CUDA's allocator from splitting its memory into pieces too small to use, unless the user has set it up."""
    if device.type != "cuda" or any(re.fullmatch(r"PYTORCH_(\w+_)?ALLOC_CONF", name) for name in os.environ):
        return
    configure = torch._C._accelerator_setAllocatorSettings  # noqa: SLF001
    if has_expandable_segments():
        configure("expandable_segments:True")
        # Some drivers, such as those of virtual GPUs, refuse them. A new stream has no cached memory to hide that.
        with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
            return
    configure("expandable_segments:False,max_split_size_mb:256")


def flush_allocator(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    _trim_heap()


def _trim_heap() -> None:
    with contextlib.suppress(*_NOT_GLIBC):
        ctypes.CDLL(None).malloc_trim(0)


def keep_heap() -> None:
    """Reuse freed memory, as CUDA's allocator does. Otherwise each step on a CPU faults its pages in anew."""
    with contextlib.suppress(*_NOT_GLIBC):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MXFAST, 0)  # small free chunks would keep large ones from merging
        # Grow the heap once, by addresses that take no memory until used, and have them filled 2 MiB at a fault.
        size = psutil.virtual_memory().available // 4
        libc.malloc.restype = ctypes.c_void_p
        if start := libc.malloc(ctypes.c_size_t(size)):
            prefer_huge_pages(start, size)
            libc.free(ctypes.c_void_p(start))


def prefer_huge_pages(start: int, size: int) -> None:
    """Advice to Linux, which ignores it where it has none to give."""
    page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
    with contextlib.suppress(*_NOT_GLIBC):
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
