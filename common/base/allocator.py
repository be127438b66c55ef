"""Tells the memory allocators when to give memory back, and when to keep it."""

import contextlib
import ctypes
import gc
import mmap

import psutil
import torch

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_NOT_GLIBC = (AttributeError, OSError, TypeError)


def flush_allocator(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    with contextlib.suppress(*_NOT_GLIBC):
        ctypes.CDLL(None).malloc_trim(0)


def keep_heap() -> None:
    """Reuse freed memory, as CUDA's allocator does. Otherwise each step on a CPU faults its pages in anew."""
    with contextlib.suppress(*_NOT_GLIBC):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MXFAST, 0)  # small free chunks would keep large ones from merging
        _reserve_huge_pages()


def _reserve_huge_pages() -> None:
    """Grow the heap once, by addresses that take no memory until used, and have them filled 2 MiB at a fault."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(psutil.virtual_memory().available // 4)
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
