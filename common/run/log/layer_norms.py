"""Measures each layer's weight norm and its distance from where it started, the LISA paper's motivating figure."""

import collections
import math
from collections.abc import Iterable

import torch
import transformers
from accelerate import PartialState

from common.args import TrainingArguments
from common.freezing import Weights
from common.model.loading import read_model
from common.run.export import exported_weights


def layer_norms(
    weights: Weights, blocks: Iterable[str], args: TrainingArguments, step: int
) -> dict[str, dict[str, float]]:
    """Frobenius `norm` and `distance` of each block, and of each module outside the blocks. Adapters count as merged.

    The starting weights are mapped from their files for the moment, so no second model is kept anywhere.
    """
    is_main = PartialState().is_main_process
    start = _starting_weights(weights, args) if is_main and step else {}
    squares: dict[str, dict[str, float]] = collections.defaultdict(lambda: {"norm": 0.0, "distance": 0.0})
    for name, weight in exported_weights(weights):
        if not is_main:
            continue
        block = next((block for block in blocks if name.startswith(f"{block}.")), None)
        layer = squares[block or name.rpartition(".")[0] or name]
        parts = weight.reshape(-1).split(1 << 20)
        origins = start.pop(name).reshape(-1).split(1 << 20) if step else parts
        for part, origin in zip(parts, origins, strict=True):
            layer["norm"] += float(part.float().norm()) ** 2
            layer["distance"] += float((part.float() - origin.to(part.dtype)).norm()) ** 2
    return {layer: {key: math.sqrt(value) for key, value in sums.items()} for layer, sums in squares.items()}


def _starting_weights(weights: Weights, args: TrainingArguments) -> dict[str, torch.Tensor]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report on these files was shown at start
    try:
        torch.manual_seed(args.seed)
        return read_model(weights.model, args, None, "auto").state_dict()
    finally:
        transformers.logging.set_verbosity(verbosity)
