"""Optimizer groups, optimizers whose parameters change during a run, and the learning rate."""

from .adafactor import Spectral
from .auto_rate import AutoRate
from .groups import decay_groups, model_supplied_groups
from .lean import LeanOptimizer
from .optimizer import RotatingOptimizer, optimizer_from_flags
from .schedule import lr_schedule

__all__ = [
    "AutoRate",
    "LeanOptimizer",
    "RotatingOptimizer",
    "Spectral",
    "decay_groups",
    "lr_schedule",
    "model_supplied_groups",
    "optimizer_from_flags",
]
