"""Changes how blocks run without changing what they compute: activation checkpointing and compilation."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel

from common.args import TrainingArguments
from common.base import UsageError

from .attention import use_fused_attention
from .lean_ops import use_lean_ops
from .offloading import Offloader, expanded


def tune_blocks(model: PreTrainedModel, blocks: Iterable[str], args: TrainingArguments) -> None:
    """Apply --gradient_checkpointing and --torch_compile, or in its place, leaner norms and gates."""
    if not args.stock_forward:
        use_fused_attention(model)
    if args.gradient_checkpointing:
        if not recomputable_parts(model):
            raise UsageError(f"{type(model).__name__} does not support --gradient_checkpointing. Remove it.")
        for part in recomputable_parts(model):
            enable = getattr(part, "activation_checkpointing_enable", None) or part.gradient_checkpointing_enable
            enable({"use_reentrant": False})
            part.disable_input_require_grads()  # or backward runs through every frozen block below the active ones
        _limit_checkpointing(model, blocks, args)
    if args.torch_compile:
        # Blocks share their code, so there is one graph for each pattern of frozen weights, not one for each switch.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        for block in blocks:
            for part in model.get_submodule(block).children():
                # Attention takes each batch's row lengths, and experts their tokens: both would recompile.
                kinds = " ".join(type(module).__name__ for module in part.modules())
                if "Attention" not in kinds and "Expert" not in kinds and next(part.parameters(), None) is not None:
                    part.compile(dynamic=True)
    elif not args.stock_forward:
        for block in blocks:
            use_lean_ops(model.get_submodule(block))


def recomputable_parts(model: PreTrainedModel) -> list[Any]:
    """The model, or else its towers: a dual encoder has no activation checkpointing of its own."""
    parts = [model] if model.supports_gradient_checkpointing else model.children()
    return [part for part in parts if getattr(part, "supports_gradient_checkpointing", False)]


def _limit_checkpointing(model: PreTrainedModel, blocks: Iterable[str], args: TrainingArguments) -> None:
    """Apply --checkpointed_blocks and --offload_activations."""
    if args.checkpointed_blocks is None and not args.offload_activations:
        return
    on_cpu = args.dry_run_device == "cpu" if args.dry_run else PartialState().device.type == "cpu"
    if args.offload_activations and on_cpu and args.frozen_device != "disk":
        raise UsageError("--offload_activations has no effect on a CPU without --frozen_device disk. Remove it.")
    offloader = Offloader(args.output_dir)
    for number, block in enumerate(map(model.get_submodule, blocks)):
        if not hasattr(block, "gradient_checkpointing"):
            raise UsageError(
                f"{type(model).__name__} checkpoints its blocks in a way of its own, which --checkpointed_blocks and "
                "--offload_activations cannot change. Use --gradient_checkpointing alone."
            )
        if number >= (args.checkpointed_blocks or math.inf):
            block.gradient_checkpointing = False
        elif args.offload_activations:
            block._gradient_checkpointing_func = functools.partial(
                _offloaded, block._gradient_checkpointing_func, offloader
            )


def _offloaded(checkpoint: Callable, offloader: Offloader, *inputs: Any, **options: Any) -> Any:
    """A checkpoint whose inputs, which are all that it keeps, are offloaded."""
    with torch.autograd.graph.saved_tensors_hooks(offloader.offload_copy, expanded):
        return checkpoint(*inputs, **options)
