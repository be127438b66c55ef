"""How much memory a machine has for a run, and how fast it is: measured where there is a card, or else assumed."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from common.base.gpu import gpu_device, gpu_memory, gpu_module, gpu_name, gpu_shares_ram, limit_allocator
from common.base.memory import has_expandable_segments
from common.model.attention import lacks_kernel

# What a plan does not count: a fixed part, and the share of the rest that an allocator loses between its blocks.
GPU_SLACK = {True: 1 / 16, False: 1 / 7}  # with expandable segments, and without
_RESERVES = {"gpu": (500e6, GPU_SLACK[has_expandable_segments()]), "cpu": (450e6, 1 / 5), "host": (1.5e9, 0)}
_CONTEXT_BYTES = 300 * 10**6  # of the GPU's fixed part, what CUDA has taken by the time it says what is free
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_NAMES = {  # by controller, for versions 2 and 1: the limit, the usage, and the prefix of statistics
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class Speeds:
    source: str
    flops_per_second: float
    device_bytes_per_second: float
    bus_bytes_per_second: float  # from ordinary host memory, through a pinned buffer
    disk_bytes_per_second: float = 1.5e9  # always assumed: measuring it would take gigabytes of writes
    kernels_per_second: float = 1e5  # that Python can launch
    solver_seconds: float = 2e-3  # for one matrix of --optim spectral. Some versions of torch go through a batch singly


RTX_4090 = Speeds("assumed for an RTX 4090", 140e12, 900e9, 10e9)
RTX_3060 = Speeds("assumed for an RTX 3060", 23e12, 320e9, 10e9)


def usable_bytes(limit: float, place: str) -> float:
    """What a plan may fill of a `gpu`, a `cpu` run's process, or the `host` beside a GPU."""
    fixed, slack = _RESERVES[place]
    return limit * (1 - slack) - fixed


def needed_bytes(planned: float, place: str) -> float:
    fixed, slack = _RESERVES[place]
    return (planned + fixed) / (1 - slack)


def in_ram(plan: dict[str, Any]) -> int:
    """What a plan for a GPU takes of the RAM, which on some machines is also the GPU's memory."""
    return plan["host"]["peak_memory_bytes"] + (plan["peak_memory_bytes"] if gpu_shares_ram() else 0)


def free_gpu_bytes() -> int:
    free, total = gpu_memory()
    return min(total, free + _CONTEXT_BYTES)


def allocator_bytes(limit: float) -> float:
    """Of a GPU's `limit`, what its libraries leave to torch's allocator."""
    return limit - _RESERVES["gpu"][0]


def hold_gpu_to(limit: float) -> None:
    limit_allocator(allocator_bytes(limit))


def free_host_bytes() -> int:
    """A container, SLURM or systemd may set a limit on this process's control group, or on any above it."""
    limits = [psutil.virtual_memory().available]
    for folder, (limit, usage, prefix) in _cgroup_folders():
        with contextlib.suppress(OSError, ValueError):  # not visible from here, or "max"
            limits.append(int((folder / limit).read_text()))
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            limits[-1] -= int((folder / usage).read_text()) - cached  # the system takes cached files back
    return min(limits)


def _cgroup_folders() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_NAMES:
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                yield _CGROUPS / controller / folder, _CGROUP_NAMES[controller]


def attention_kernels(precision: torch.dtype) -> tuple[bool, bool]:
    """Whether attention has its flash kernel, and its memory-efficient one, which alone takes fp32 and masks.

    Without a card to ask, fp16 is taken as the sign of an older one.
    """
    if not gpu_module():
        return precision == torch.bfloat16, True

    def has_kernel(dtype: torch.dtype, query_heads: int) -> bool:
        query, key = (torch.empty(1, heads, 16, 64, dtype=dtype, device=gpu_device()) for heads in (query_heads, 1))
        return not lacks_kernel(query.requires_grad_(), key, key, None, 0.0)

    return has_kernel(precision, query_heads=2), has_kernel(torch.float32, query_heads=1)


def find_speeds(on_gpu: bool, precision: torch.dtype) -> list[Speeds]:
    """This machine's, or where it has no GPU, those of a fast and a slow card."""
    if on_gpu and not gpu_module():
        slower = 3 if precision == torch.float32 else 1
        return [replace(card, flops_per_second=card.flops_per_second / slower) for card in (RTX_4090, RTX_3060)]
    device = gpu_device() if on_gpu else torch.device("cpu")

    def seconds(action: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < 3 or sum(times) < 0.02:  # an idle card takes a moment to reach its speed
            start = time.perf_counter()
            action()
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    for side in (128, 256, 512, 1024, 2048, 4096):  # until a product takes long enough to be timed
        matrix = torch.randn(side, side, dtype=precision, device=device)
        if (product := seconds(functools.partial(torch.mm, matrix, matrix.T))) > 0.002:
            break
    # Larger than any cache. Staging overlaps the bus, so the slower of the two counts.
    on_host = torch.ones(1 << 26, dtype=torch.uint8)
    source, target, staged = on_host.to(device), torch.empty_like(on_host, device=device), torch.empty_like(on_host)
    with contextlib.suppress(RuntimeError):
        staged = staged.pin_memory() if on_gpu else staged
    bus = max(seconds(lambda: staged.copy_(on_host)), seconds(lambda: target.copy_(staged)))
    name = f"measured on this {gpu_name() if on_gpu else 'CPU'}"
    moved = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    return [Speeds(name, 2 * side**3 / product, moved, source.nbytes / bus)]
