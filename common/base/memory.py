"""Measures the process's memory, and sets up its allocators."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from .devices import GPU_TYPES, NOT_GLIBC, prefer_huge_pages, trim_heap

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_HEAP_SLACK = 0.1
_private_peaks: list[int] = []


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
                trim_heap()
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
    """Keep the allocator from splitting its memory into pieces too small to use, unless the user has set it up."""
    if device.type == "cpu":
        # In bf16, two caches keep a kernel for each row length. Each lands in a hole of the heap, which then grows.
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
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


def keep_heap() -> None:
    """Reuse freed memory, as CUDA's allocator does. Otherwise each step on a CPU faults its pages in anew."""
    with contextlib.suppress(*NOT_GLIBC):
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
