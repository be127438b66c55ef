"""Attention over a batch whose rows are joined into one sequence, so that no work goes into padding."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

JOINED_ATTENTION = {"sdpa": "joined_rows_fused", "eager": "joined_rows_plain"}
_QUERIES_AT_ONCE = 512  # under a sliding window


def join_rows_of(inputs: dict[str, Any], implementation: str) -> dict[str, Any]:
    """Model inputs for the rows of a padded batch, end to end."""
    real = inputs["attention_mask"].bool()
    lengths = real.sum(dim=1).tolist()
    joined: dict[str, Any] = {
        "input_ids": inputs["input_ids"][real][None],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
    }
    if implementation in JOINED_ATTENTION:
        return joined | {"row_lengths": tuple(lengths)}
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)  # what flash attention takes
    joined["cu_seq_lens_q"] = joined["cu_seq_lens_k"] = bounds
    joined["max_length_q"] = joined["max_length_k"] = max(lengths)
    return joined


def _attend(
    eager: bool,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    row_lengths: tuple[int, ...],
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Run the model's own attention on each row. One mask over all rows would cost the square of their sum."""
    if attention_mask is not None and attention_mask.numel():
        raise ValueError("the model builds its own attention mask")
    window = None if attention_mask is None else attention_mask.shape[-1]  # see `_window_as_mask`
    windowed = window and max(row_lengths) > window
    if not eager and not windowed and not options.get("dropout") and query.is_cuda and len(row_lengths) > 1:
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
        plain = options.get("position_bias") is None and options.get("softcap") is None
        if plain and query.shape[-1] == value.shape[-1] and _varlen_works(query.device, dtype, query.shape[-1]):
            return _varlen(query.to(dtype), key.to(dtype), value.to(dtype), row_lengths, options.get("scaling")), None

    attention: Callable = (
        sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
    )
    if not eager and query.is_cuda and key.shape[1] < query.shape[1] and not _has_flash(query):
        # Only the flash kernel takes grouped heads. Without it they would go to one that keeps all the scores.
        key, value = _ungroup(query, key, value)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # type: ignore[assignment]
    attend = functools.partial(attention, module, **options)
    outputs = []
    for row in zip(*(_split_rows(states, row_lengths) for states in (query, key, value)), strict=True):
        length = row[0].shape[2]
        if window and length > window:
            outputs += _attend_in_window(attend, window, *row)
        else:
            outputs.append(attend(*row, _causal_mask(row[0], length, length) if eager else None)[0])
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)), None  # `cat` would copy a lone row


def _attend_in_window(attend: Callable, window: int, *row: torch.Tensor) -> list[torch.Tensor]:
    """A stretch of queries at a time, each with the keys in its reach, so that memory is linear in the row."""

    # One mask serves all stretches. One for each would scatter the heap, and the process would keep that memory.
    widest = _causal_mask(row[0][:, :, :_QUERIES_AT_ONCE], min(row[0].shape[2], _QUERIES_AT_ONCE) + window - 1, window)

    def attend_stretch(query: torch.Tensor, *keys_then_values: torch.Tensor) -> torch.Tensor:
        half = len(keys_then_values) // 2
        key, value = (
            torch.cat(parts, dim=2)[:, :, -(query.shape[2] + window - 1) :]
            for parts in (keys_then_values[:half], keys_then_values[half:])
        )
        mask = widest[:, :, : query.shape[2], : query.shape[2] + window - 1]
        return attend(query, key, value, mask[..., -key.shape[2] :])[0]

    queries, keys, values = (_split_rows(states, _QUERIES_AT_ONCE) for states in row)
    reach, outputs = math.ceil((window - 1) / _QUERIES_AT_ONCE), []
    for index, query in enumerate(queries):
        near = slice(max(0, index - reach), index + 1)
        # Computed again in backward, or each stretch would keep its copy of the keys and values.
        outputs.append(checkpoint(attend_stretch, query, *keys[near], *values[near], use_reentrant=False))
    return outputs


def _causal_mask(query: torch.Tensor, keys: int, window: int) -> torch.Tensor:
    """For queries that are the last of `keys` tokens, each of which sees `window` tokens."""
    earlier = keys - query.shape[2]
    visible = query.new_ones(query.shape[2], keys, dtype=torch.bool).tril(earlier).triu(earlier + 1 - window)
    return query.new_zeros(1, 1, *visible.shape).masked_fill_(~visible, torch.finfo(query.dtype).min)


def _split_rows(states: torch.Tensor, lengths: tuple[int, ...] | int) -> list[torch.Tensor]:
    """Split with tokens before heads, so that the gradients are joined in the layout that the projections take."""
    return [row.transpose(1, 2) for row in states.transpose(1, 2).split(lengths, dim=1)]


def _ungroup(query: torch.Tensor, *grouped: torch.Tensor) -> list[torch.Tensor]:
    """Keys and values with a head for each of the query's."""
    return [states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in grouped]


def _has_flash(query: torch.Tensor) -> bool:
    in_16_bits = torch.is_autocast_enabled("cuda") or query.dtype != torch.float32
    return in_16_bits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: tuple[int, ...], scale: float | None
) -> torch.Tensor:
    """All rows in one CUDA kernel."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = _row_bounds(lengths, query.device)
    key, value = _ungroup(query, key, value)
    query, key, value = (states[0].transpose(0, 1).contiguous() for states in (query, key, value))
    output = varlen_attn(
        query, key, value, bounds, bounds, max(lengths), max(lengths), scale=scale, window_size=(-1, 0)
    )
    return output[None]  # type: ignore[index,call-overload]


@functools.lru_cache(maxsize=1)
def _row_bounds(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@functools.cache
def _varlen_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here, and gives the output and gradients of attention row by row."""
    if dtype == torch.float32:
        return False
    generator = torch.Generator(device).manual_seed(0)
    states = torch.randn(3, 1, 2, 12, head_size, generator=generator, device=device, dtype=dtype, requires_grad=True)
    # The identity hooks keep this out of an enclosing activation checkpoint.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        rows = [
            torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            for query, key, value in states.split([5, 7], dim=3)
        ]
        expected = torch.cat(rows, dim=2).transpose(1, 2)
        try:
            actual = _varlen(states[0], states[1], states[2], (5, 7), None)
            gradients = [torch.autograd.grad(output.square().sum(), states)[0] for output in (actual, expected)]
        except (RuntimeError, TypeError, ImportError):
            return False
    return all(bool((a - b).norm() <= 0.03 * b.norm()) for a, b in ((actual, expected), gradients))


def _window_as_mask(*args: Any, q_length: int = 1, local_size: int | None = None, **kwargs: Any) -> torch.Tensor | None:
    """A mask without elements, as wide as the sliding window. The model hands it to just the layers that slide."""
    return torch.empty(0, 1, q_length, local_size, dtype=torch.bool) if local_size else None


for _own, _name in JOINED_ATTENTION.items():
    AttentionInterface.register(_name, functools.partial(_attend, _own == "eager"))
    AttentionMaskInterface.register(_name, _window_as_mask)
