"""Stores weights small: unbiased rounding to 16 bits, quantising, and weights that expand where they are used."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from common.base import UsageError
from common.base.devices import GPU_TYPES
from common.base.kernels import bitsandbytes

from .copies import Copier

PIECE = 1 << 22  # elements of a large tensor that are worked on at once, which bounds the temporaries
INT8_ROW = 128  # elements that share one fp32 scale
_ALIGNMENT = 64  # as torch's own, since a product's rounding can depend on it


def is_finite(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(name: str, tensor: torch.Tensor) -> None:
    if is_finite(tensor):
        return
    if tensor.dtype == torch.float16:
        raise UsageError(f"{name} overflows fp16, whose largest value is 65504. Use --frozen_dtype bf16, or --bf16.")
    raise UsageError(f"{name} holds infinite or NaN values. Check the model's files.")


@torch.no_grad()
def round_into(target: torch.Tensor, source: torch.Tensor, seed: str, device: Any = None) -> torch.Tensor:
    """Copy `source` into `target`, rounding up or down at random so that the mean is exact.

    Rounding to nearest would drop every update below half a 16-bit step. Equal seeds give equal bits on one
    `device`, which does the work.
    """
    if target.dtype in (torch.float32, source.dtype) or source.numel() == 0:
        return target.copy_(source.to(target.device) if source.device.type == "lazy" else source)
    device = device or (source.device if source.device.type in GPU_TYPES else target.device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    pieces = zip(target.view(-1).split(PIECE), source.reshape(-1).split(PIECE), strict=True)
    for rounded, exact in pieces:
        exact = exact.to(device).float()
        if target.dtype == torch.bfloat16:
            # bf16 is the upper half of fp32. Add noise to the lower half, and keep whatever it carries over.
            bits = torch.randint(1 << 16, exact.shape, generator=generator, device=device, dtype=torch.int32)
            rounded.view(torch.int16).copy_(bits.add_(exact.view(torch.int32)).view(torch.int16)[1::2])
        else:
            # fp16 has an exponent range of its own, so the distance between its values must be worked out.
            power_of_two = (exact.view(torch.int32) & 0x7F800000).view(torch.float32)
            spacing = power_of_two.clamp_min_(2.0**-14).mul_(2.0**-10)
            noise = torch.randint(1 << 13, exact.shape, generator=generator, device=device, dtype=torch.float32)
            rounded.copy_(noise.div_(1 << 13).addcdiv_(exact, spacing).floor_().mul_(spacing))
    return target


class QuantisedWeight:
    """A frozen linear weight as int8 or nf4 codes on `device`, which expand to `dtype`."""

    def __init__(self, weight: torch.Tensor, kind: str, dtype: torch.dtype, device: torch.device) -> None:
        bnb = bitsandbytes().functional
        self._shape, self._dtype, self._kind = weight.shape, dtype, kind
        flat = weight.to(device, dtype).flatten()
        if kind == "nf4":
            self._codes, self._nf4_state = bnb.quantize_4bit(flat, quant_type="nf4")
            self._scales = self._nf4_state.absmax
        else:
            rows = torch.nn.functional.pad(flat, (0, -len(flat) % INT8_ROW)).view(-1, INT8_ROW).float()
            # The CUDA kernel takes fp16 only. Rows scaled to 1 neither overflow nor underflow it.
            scales = rows.abs().amax(dim=1).clamp_min(1e-30)
            self._codes, unit_scales, _ = bnb.int8_vectorwise_quant((rows / scales[:, None]).half())
            self._scales = scales * unit_scales / 127
        self.nbytes = self._codes.nbytes + self._scales.nbytes

    def expand(self) -> torch.Tensor:
        if self._kind == "nf4":
            flat = bitsandbytes().functional.dequantize_4bit(self._codes, self._nf4_state)
        else:
            flat = torch.mul(self._codes, self._scales[:, None], out=torch.empty_like(self._codes, dtype=self._dtype))
        return flat.reshape(-1)[: self._shape.numel()].view(self._shape)


def lazy_weight(
    source: torch.Tensor,
    dtype: torch.dtype,
    device: torch.device,
    expand: Callable[[], torch.Tensor] | None = None,
    uploads: Copier | None = None,
) -> "LazyWeight":
    """`source` as a weight of that dtype on that device. `expand` is another way to get its values there."""
    fetch = expand or (lambda: source.to(device))
    outline = torch.empty(source.shape, dtype=dtype, device="meta")
    weight = LazyWeight(lambda: _converted(fetch(), dtype), outline, device)
    weight.source, weight.uploads = source, uploads
    return weight


def _converted(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """On a CPU, a large one comes from plain `malloc`, which gives it the room that the last weight has left.

    glibc does not reuse that room for torch's aligned requests, so each weight would fault in pages of its own.
    """
    if weight.dtype == dtype or weight.numel() < PIECE or not weight.is_cpu or type(weight) is not torch.Tensor:
        return weight.to(dtype)
    size = weight.numel() * dtype.itemsize
    room = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    return room[-room.data_ptr() % _ALIGNMENT :][:size].view(dtype).view(weight.shape).copy_(weight)


class LazyWeight(torch.Tensor):
    """Looks like an ordinary tensor to any module, but exists in full only during one operation.

    Views and casts stay lazy, so what autograd saves for the backward pass is small too.
    """

    expand_fully: Callable[[], torch.Tensor]
    outline: torch.Tensor
    source: torch.Tensor | None = None  # of a whole weight: the tensor that it stands for
    uploads: Copier | None = None
    overwrite: Callable[[torch.Tensor], None] | None = None  # takes `copy_`, so that `load_state_dict` works
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, expand: Callable[[], torch.Tensor], layout: torch.Tensor, device: torch.device) -> "LazyWeight":
        self = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
        )
        self.expand_fully, self.outline = expand, layout
        return self

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        """Frozen, and kept where this one is, as a copy of a model that serves as a reference should be."""
        source = self.expand_fully() if self.source is None else self.source
        return lazy_weight(source.clone(), self.dtype, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"lazy tensor of shape {tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if op is torch.ops.aten.embedding.default and getattr(first, "source", None) is not None:
            rows = first.source[args[1].to(first.source.device)]  # only these travel
            return (first.uploads.upload(rows).result() if first.uploads else rows).to(first.device, first.dtype)
        if op is torch.ops.aten.copy_.default and getattr(first, "overwrite", None):
            first.overwrite(args[1].expand_fully() if isinstance(args[1], cls) else args[1])
            return first
        if isinstance(first, cls) and op._schema.arguments[0].is_write:
            raise RuntimeError(f"{op} would change an offloaded or packed tensor in place, and be lost")
        is_cast = op is torch.ops.aten._to_copy.default and kwargs.get("device") in (None, first.device)
        if isinstance(first, cls) and (op.is_view or is_cast):
            layout = op(first.outline, *args[1:], **{key: value for key, value in kwargs.items() if key != "device"})
            if isinstance(layout, torch.Tensor):
                return cls(lambda: op(first.expand_fully(), *args[1:], **kwargs), layout, first.device)
        args, kwargs = tree_map_only(cls, lambda weight: weight.expand_fully(), (args, kwargs))
        return op(*args, **kwargs)
