"""Measures the memory that a run holds."""

import torch

from common.ema import Ema
from common.freezing.weights import Weights
from common.optim.optimizer import named_states


def held_bytes(weights: Weights, optimizer: torch.optim.Optimizer, ema: Ema) -> int:
    """This process's weights, masters, optimizer state and EMA, on any device."""
    tensors = [weights._stored(name) for name in weights._parameters]
    tensors += [part for packed in weights._packed.values() for part in packed.on_device if part is not packed.precise]
    tensors += [master for name, master in weights.masters.items() if not weights._is_own_master(name)]
    tensors += [
        value for state in named_states(optimizer).values() for value in state.values() if torch.is_tensor(value)
    ]
    return sum(tensor.nbytes for tensor in [*tensors, *ema._shadows.values()])
