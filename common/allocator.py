"""Tells the memory allocators when to give memory back, and when to keep it."""

import contextlib
import ctypes
import gc

import torch

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_NOT_GLIBC = (AttributeError, OSError, TypeError)


def _flush_allocator(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    with contextlib.suppress(*_NOT_GLIBC):
        ctypes.CDLL(None).malloc_trim(0)


def _keep_heap() -> None:
    """Reuse freed memory, as CUDA's allocator does. Otherwise each step on a CPU faults its pages in anew."""
    with contextlib.suppress(*_NOT_GLIBC):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MXFAST, 0)  # small free chunks would keep large ones from merging
