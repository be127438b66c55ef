"""Changes how blocks run without changing what they compute: activation checkpointing and compilation."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from common.args import TrainingArguments
from common.base import UsageError

from .lean_ops import use_lean_ops


def tune_blocks(model: PreTrainedModel, blocks: Iterable[str], args: TrainingArguments) -> None:
    """Apply --gradient_checkpointing and --torch_compile, or in its place, leaner norms, gates and rotations."""
    if args.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UsageError(f"{type(model).__name__} does not support --gradient_checkpointing. Remove it.")
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # or backward runs through every frozen block below the active ones
    if args.torch_compile:
        # Blocks share their code, so there is one graph for each pattern of frozen weights, not one for each switch.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        for block in blocks:
            for part in model.get_submodule(block).children():
                # Attention takes each batch's row lengths, and experts their tokens: both would recompile.
                kinds = " ".join(type(module).__name__ for module in part.modules())
                if "Attention" not in kinds and "Expert" not in kinds and next(part.parameters(), None) is not None:
                    part.compile(dynamic=True)
    else:
        for block in blocks:
            use_lean_ops(model.get_submodule(block))
