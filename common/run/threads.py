"""Gives a process its share of the cores, where a launcher has left it one thread."""

import contextlib
import math
import os
import re
from pathlib import Path

import psutil
import torch


def use_cores() -> None:
    """Without this, work on the host, such as an EMA or a save, would keep a GPU waiting."""
    if os.environ.get("OMP_NUM_THREADS") == "1" and "MKL_NUM_THREADS" not in os.environ and _launcher_chose():
        torch.set_num_threads(max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def _launcher_chose() -> bool:
    """Whether the parent is `accelerate launch` or torchrun, and the user gave it no number of threads."""
    try:
        parent = psutil.Process(os.getppid())
        if parent.cmdline()[1:] == psutil.Process().cmdline()[1:]:  # on Windows, a venv's python starts the real one
            parent = psutil.Process(parent.ppid())
        command, environment = " ".join(parent.cmdline()), parent.environ()  # as it was started
    except psutil.Error:
        return False
    is_launcher = re.search(r"accelerate(\S*[ .-])launch|torchrun|torch\.distributed\.(run|launch)", command)
    return bool(is_launcher) and "OMP_NUM_THREADS" not in environment and not re.search("--num.cpu.threads", command)


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # a container's quota, if it has one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
