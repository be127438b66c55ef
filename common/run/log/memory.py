"""Measures the memory that a run holds."""

import re
from pathlib import Path

import psutil
import torch

from common.ema import Ema
from common.freezing.weights import Weights
from common.optim.optimizer import named_states


def memory_in_use(device: torch.device) -> int:
    """On a CPU, the process's resident memory; elsewhere, the device's tensors."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).memory_allocated(device)
    return psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).max_memory_allocated(device)
    status = Path("/proc/self/status")  # unlike getrusage, this does not count the launcher's peak
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    return memory_in_use(device)


def held_bytes(weights: Weights, optimizer: torch.optim.Optimizer, ema: Ema) -> int:
    """This process's weights, masters, optimizer state and EMA, on any device."""
    tensors = [weights._stored(name) for name in weights._parameters]
    tensors += [part for packed in weights._packed.values() for part in packed.on_device if part is not packed.precise]
    tensors += [master for name, master in weights.masters.items() if not weights._is_own_master(name)]
    tensors += [
        value for state in named_states(optimizer).values() for value in state.values() if torch.is_tensor(value)
    ]
    return sum(tensor.nbytes for tensor in [*tensors, *ema._shadows.values()])
