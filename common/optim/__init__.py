"""Optimizer groups, and optimizers whose parameters change during a run."""

from .optimizer import build_optimizer, decay_groups, follow_active, lr_schedule, model_supplied_groups
from .towers import Place, locate_parameters, placement_notes, tower_blocks

__all__ = [
    "Place",
    "build_optimizer",
    "decay_groups",
    "follow_active",
    "locate_parameters",
    "lr_schedule",
    "model_supplied_groups",
    "placement_notes",
    "tower_blocks",
]
