"""Which weights train, and where the others are kept."""

from . import budget
from .gradients import reduce_gradients
from .layers import find_blocks, find_linear_layers, parameters_outside
from .rotation import Rotation
from .settings import Settings
from .weights import Weights

__all__ = [
    "Rotation",
    "Settings",
    "Weights",
    "budget",
    "find_blocks",
    "find_linear_layers",
    "parameters_outside",
    "reduce_gradients",
]
