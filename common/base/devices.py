"""Finds a device by its name, moves tensors to it, and has its allocator give memory back."""

import contextlib
import ctypes
import gc
import mmap
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device

from .errors import UsageError

GPU_TYPES = ("cuda", "xpu", "mps")  # NVIDIA's and AMD's, Intel's, and Apple's
NOT_GLIBC = (AttributeError, OSError, TypeError)  # what a call of glibc raises on other systems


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
    """Tensors, also within dicts and tuples, on `device`. From pinned memory, the CPU need not wait for a GPU."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # the system may refuse to pin more
            data = recursively_apply(torch.Tensor.pin_memory, data)
    return send_to_device(data, device, non_blocking=device.type == "cuda")


def flush_allocator(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    trim_heap()


def trim_heap() -> None:
    with contextlib.suppress(*NOT_GLIBC):
        ctypes.CDLL(None).malloc_trim(0)


def prefer_huge_pages(start: int, size: int) -> None:
    """Advice to Linux, which ignores it where it has none to give."""
    page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
    with contextlib.suppress(*NOT_GLIBC):
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
