"""Attention that keeps no scores, also over rows that are joined into one sequence to save their padding."""

import contextlib
import functools
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from common.base.devices import GPU_TYPES
from common.freezing.streaming import in_backward

from .probes import is_close

FUSED_ATTENTION = "fused_sdpa"
JOINED_ATTENTION = {"sdpa": "joined_rows_fused", FUSED_ATTENTION: "joined_rows_fused", "eager": "joined_rows_plain"}
_QUERIES_AT_ONCE = 512  # under a sliding window
_SCORES_AT_ONCE, _FEWEST_QUERIES = 1 << 24, 32  # without a fused kernel


def use_fused_attention(model: torch.nn.Module) -> None:
    """Replace `sdpa` in this model alone, for padded batches, vision towers and generation."""
    _register()
    parts: list[Any] = [part for part in model.modules() if isinstance(getattr(part, "config", None), PreTrainedConfig)]
    if all(_takes_any_attention(sys.modules[type(part).__module__]) for part in parts):
        for config in (part.config for part in parts):
            if config._attn_implementation == "sdpa":
                config._attn_implementation_internal = FUSED_ATTENTION  # the setter would also change the other towers


@contextlib.contextmanager
def joined_attention(config: PreTrainedConfig) -> Iterator[None]:
    """Within it, the model attends over joined rows. Flash attention does that by itself."""
    _register()
    own = config._attn_implementation
    config._attn_implementation_internal = JOINED_ATTENTION.get(own, own)
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def join_in_backward(config: PreTrainedConfig, loss: torch.Tensor) -> None:
    """The same for the length of `loss`'s backward pass, in which activation checkpoints run their blocks again."""

    def enter(gradient: torch.Tensor) -> None:
        if config._attn_implementation in JOINED_ATTENTION:  # or another loss in this pass has been here
            (stack := contextlib.ExitStack()).enter_context(joined_attention(config))
            torch.autograd.Variable._execution_engine.queue_callback(stack.close)

    if loss.requires_grad:
        loss.register_hook(enter)


@functools.cache
def _register() -> None:
    """Under names of our own, so that other models are not affected."""
    AttentionInterface.register(FUSED_ATTENTION, _fused_attention)
    AttentionMaskInterface.register(FUSED_ATTENTION, sdpa_mask)
    for own, name in JOINED_ATTENTION.items():
        AttentionInterface.register(name, functools.partial(_attend, own == "eager"))
        AttentionMaskInterface.register(name, _window_as_mask)


@functools.cache
def _takes_any_attention(code: ModuleType) -> bool:
    """False for a model that does things of its own when its attention is called `sdpa`."""
    with contextlib.suppress(OSError, TypeError):  # a class from a notebook has no file
        return not re.search(r"""(==|!=| in) [^\n]*["']sdpa["']|["']sdpa["']:""", inspect.getsource(code))
    return False


def join_rows_of(inputs: dict[str, Any], implementation: str) -> dict[str, Any]:
    """Model inputs for the rows of a padded batch, end to end."""
    real = inputs["attention_mask"].bool()
    lengths = real.sum(dim=1).tolist()
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": inputs["input_ids"][real][None], "position_ids": positions} | row_ends(lengths, implementation)


def row_ends(lengths: list[int], implementation: str) -> dict[str, Any]:
    """The keyword arguments that tell our attention, or else flash attention, where the joined rows end."""
    bounds, longest = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), max(lengths)
    if implementation in JOINED_ATTENTION:
        return {"row_lengths": tuple(lengths), "row_bounds": bounds}
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def lacks_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, dropout: float
) -> bool:
    """Whether the GPU has no fused kernel for these inputs. torch would then keep all the scores, without a word."""
    if query.device.type not in GPU_TYPES:
        return False
    cuda, grouped = torch.backends.cuda, key.shape[1] != query.shape[1]
    query, key, value = _as_computed(query, key, value)
    if query.device.type == "mps":  # which has none for a backward pass, and does not say what else it takes
        return True
    if query.device.type == "xpu":
        return torch._fused_sdp_choice(query, key, value, mask, dropout, enable_gqa=grouped) == SDPBackend.MATH.value  # noqa: SLF001
    call = cuda.SDPAParams(query, key, value, mask, dropout, False, grouped)
    return not (cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call))


def _fused_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' `sdpa`, with the inputs brought into a form that a fused kernel takes."""
    mask, has_many_scores = attention_mask, query.shape[2] > 1
    if has_many_scores and key.shape[1] < query.shape[1] and lacks_kernel(query, key, value, mask, dropout):
        # Only the flash kernel takes grouped heads, and neither a T4 nor a Windows build has it.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    if not (has_many_scores and lacks_kernel(query, key, value, mask, dropout)):
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **options)
    # As for bf16 on a T4. Each of NVIDIA's cards has a kernel for fp32 heads whose size is a multiple of 8.
    padded = _in_padded_fp32(query), _in_padded_fp32(key), _in_padded_fp32(value)
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    with torch.autocast(query.device.type, enabled=False):
        attend = _attend_in_stretches if lacks_kernel(*padded, mask, dropout) else sdpa_attention_forward
        output, _ = attend(module, *padded, mask, dropout=dropout, scaling=scaling or key.shape[-1] ** -0.5, **options)
    return output[..., : value.shape[-1]].to(value.dtype).contiguous(), None


def _in_padded_fp32(states: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(states.float(), (0, -states.shape[-1] % 8))


def _attend_in_stretches(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Without any fused kernel: the scores of a few queries at a time, which backward computes again."""
    is_causal, bias = options.pop("is_causal", None), options.pop("position_bias", None)
    is_causal = mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    size = max(_FEWEST_QUERIES, _SCORES_AT_ONCE // (query.shape[:2].numel() * key.shape[2]))

    def attend_stretch(start: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        end = start + queries.shape[2]
        reach = end if is_causal else keys.shape[2]
        own_mask, own_bias = (
            one if one is None or one.shape[-2] == 1 else one[..., start:end, :reach] for one in (mask, bias)
        )
        if is_causal:
            own_mask = _causal_mask(queries, reach, reach)
        states = queries, keys[:, :, :reach], values[:, :, :reach]
        return sdpa_attention_forward(module, *states, own_mask, is_causal=False, position_bias=own_bias, **options)[0]

    stretches = zip(itertools.count(0, size), query.split(size, dim=2))
    outputs = [checkpoint(attend_stretch, *stretch, key, value, use_reentrant=False) for stretch in stretches]
    return torch.cat(outputs, dim=1), None


def _as_computed(*states: torch.Tensor) -> list[torch.Tensor]:
    kind = states[0].device.type
    return [one.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else one for one in states]


def _attend(
    eager: bool,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    row_lengths: tuple[int, ...] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Run the model's own attention on each row. One mask over all rows would cost the square of their sum."""
    attention: Callable = sys.modules[type(module).__module__].eager_attention_forward if eager else _fused_attention
    if row_lengths is None and in_backward():  # a plain forward pass is recomputed along with ours
        return attention(module, query, key, value, attention_mask, **options)
    if row_lengths is None:
        raise ValueError("the model does not pass keyword arguments on to its attention")
    if attention_mask is not None and attention_mask.numel():
        raise ValueError("the model builds its own attention mask")
    row_bounds = options.pop("row_bounds")
    window = None if attention_mask is None else attention_mask.shape[-1]  # see `_window_as_mask`
    plain = not (eager or options.get("dropout") or options.get("softcap")) and options.get("position_bias") is None
    if plain and query.is_cuda and query.shape[-1] == value.shape[-1]:
        query, key, value = _as_computed(query, key, value)
        if _varlen_works(query.device, query.dtype, query.shape[-1]):
            return _varlen((query, key, value), row_bounds, max(row_lengths), window, options.get("scaling")), None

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
        if key.shape[2] < mask.shape[-1]:  # a view would start at an address that CUDA's kernel rejects
            mask = mask[..., -key.shape[2] :].clone()
        return attend(query, key, value, mask)[0]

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


def _varlen(
    states: Iterable[torch.Tensor], bounds: torch.Tensor, longest: int, window: int | None, scale: float | None
) -> torch.Tensor:
    """All rows in one call of the flash kernel."""
    query, key, value = (one[0].transpose(0, 1).contiguous() for one in states)
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0), "enable_gqa": True}
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)[None]  # type: ignore[index,call-overload]


@functools.cache
def _varlen_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here, and gives the output and gradients of attention row by row."""
    if dtype == torch.float32:
        return False
    generator, bounds = torch.Generator(device).manual_seed(0), torch.tensor([0, 3, 12], device=device).int()
    states = torch.randn(1, 4, 12, head_size, generator=generator, device=device, dtype=dtype, requires_grad=True)
    mask = torch.block_diag(*(_causal_mask(states[:, :, :n], n, window=4)[0, 0] == 0 for n in (3, 9)))
    # The identity hooks keep this out of an enclosing activation checkpoint.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        query, key, value = states.split([2, 1, 1], dim=1)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        try:
            outputs = _varlen((query, key, value), bounds, longest=9, window=4, scale=None), expected.transpose(1, 2)
            gradients = [torch.autograd.grad(one.square().sum(), states, retain_graph=True)[0] for one in outputs]
        except (RuntimeError, TypeError):  # no flash kernel, or an older torch
            return False
    return all(is_close(own, other, 0.03) for own, other in (outputs, gradients))


def _window_as_mask(*args: Any, q_length: int = 1, local_size: int | None = None, **kwargs: Any) -> torch.Tensor | None:
    """A mask without elements, as wide as the sliding window. The model hands it to just the layers that slide."""
    return torch.empty(0, 1, q_length, local_size, dtype=torch.bool) if local_size else None
