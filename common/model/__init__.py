"""Loading a model, its loss, and its held-out scores."""

from common.base.devices import upload

from .added_tokens import added_rows
from .loading import empty_model, load_config, load_model, load_tokenizer
from .loss import TargetLoss
from .recompute import tune_blocks

__all__ = [
    "TargetLoss",
    "added_rows",
    "empty_model",
    "load_config",
    "load_model",
    "load_tokenizer",
    "tune_blocks",
    "upload",
]
