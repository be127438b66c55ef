"""Runs a model on tensors that have shapes but no contents, and counts the memory that real ones would take."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from common.freezing.storage import LazyWeight
from common.model import head

_aten = torch.ops.aten
_FACTORIES = (_aten.empty.memory_format, _aten.zeros.default, _aten.ones.default, _aten.full.default)
_LARGEST_REAL = 1 << 20  # elements of a new floating-point tensor


class LiveBytes(TorchDispatchMode):
    """Follows the bytes of all tensors made inside it, by part. `peak` has the parts when their sum was largest.

    Only what derives from a weight is fake. Token ids, masks and image grids stay real, because models branch on them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak: Counter[str] = Counter()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._results: dict[Any, Any] = {}
        self._live: Counter[str] = Counter()
        self._storages: dict[int, tuple[str, int, weakref.ref]] = {}

    def fake(self, shape: Any, dtype: torch.dtype, part: str | None) -> torch.Tensor:
        """A tensor without contents. With no `part`, it is not counted."""
        with _disable_current_modes(), self._fakes:
            tensor = torch.empty(shape, dtype=dtype)
        self.count(tensor, part)
        self._note_peak()
        return tensor

    def count(self, tensor: torch.Tensor, part: str | None) -> None:
        """Count the storage of `tensor` as `part` from now on, for as long as it lives."""
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes() if part else 0
        self._forget(key)
        self._storages[key] = part or "", size, weakref.ref(storage, lambda _: self._forget(key))
        self._live[part or ""] += size

    def _forget(self, key: int) -> None:
        part, size, _ = self._storages.pop(key, ("", 0, None))
        self._live[part] -= size

    def _note_peak(self) -> None:
        if self._live.total() > self.peak.total():
            self.peak = +self._live

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if LazyWeight in types:
            return NotImplemented  # it expands, and the operation comes here again
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        result = self._run(op, args, kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is FakeTensor or (type(tensor) is torch.Tensor and not tensor.is_meta):
                storage = tensor.untyped_storage()
                if id(storage) not in self._storages:
                    self.count(tensor, "activations")
        # Autograd sums two gradients in place, but not while it is watched. One of the two is about to be freed.
        if not (op is _aten.add.Tensor and torch._C._current_autograd_node() and not torch.is_grad_enabled()):
            self._note_peak()
        return result

    def _run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op in _FACTORIES and math.prod(args[0]) > _LARGEST_REAL:
            if (kwargs.get("dtype") or torch.float32).is_floating_point and str(kwargs.get("device")) != "meta":
                with self._fakes:
                    return op(*args, **kwargs)
        elif args and isinstance(args[0], FakeTensor) and op in _STAND_INS:
            return _STAND_INS[op](*args, **kwargs)
        elif args and isinstance(args[0], FakeTensor) and not op._schema.is_mutable:
            return self._remembered(op, args, kwargs)
        return op(*args, **kwargs)

    def _remembered(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Blocks repeat each other's operations, and fake tensors take long to work out each result again."""
        key = op, _layout(args), _layout(tuple(kwargs.items()))
        if key not in self._results:
            result = op(*args, **kwargs)
            if type(result) is FakeTensor:
                self._results[key] = _layout(result), result.untyped_storage() is args[0].untyped_storage()
            return result
        (shape, stride, offset, dtype), is_view = self._results[key]
        with in_kernel_invocation_manager(self._fakes):
            result = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            if is_view:
                result.set_(args[0].untyped_storage(), offset, shape, stride)
        return FakeTensor(self._fakes, result, torch.device("cpu"))


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


def _even_routing(scores: torch.Tensor, k: int, dim: int = -1, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk` with real indices, which give every expert of a mixture as many tokens."""
    values, _ = scores.topk(k, dim)  # type: ignore[assignment]
    return values, torch.arange(values.numel()).view(values.shape) % scores.shape[dim]


def _index(tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    """Indexing by a real mask, whose count a fake tensor would not look at."""
    positions = [i.nonzero().unbind(1) if i is not None and i.dtype == torch.bool else [i] for i in indices]
    return _aten.index.Tensor(tensor, [index for group in positions for index in group])


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """The shape of `grouped_mm`, whose own fake version takes only bf16."""
    groups = [len(offs)] if left.ndim == right.ndim == 2 else []
    return left.new_empty(*groups, *left.shape[:-1], right.shape[-1])


def _read(scalar: torch.Tensor) -> Any:
    """A condition on values, such as a test for overflow, is taken to be false. Any other read is an error."""
    return False if scalar.dtype == torch.bool else _aten._local_scalar_dense.default(scalar)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    _aten._local_scalar_dense.default: _read,
    _aten.topk.default: _even_routing,
    _aten.index.Tensor: _index,
    _aten._grouped_mm.default: _grouped_product,
}


@contextlib.contextmanager
def as_on_gpu() -> Iterator[None]:
    """Fake tensors must claim to be on the CPU where there is no GPU. Make them keep what a GPU's kernels keep."""
    attention, dropout, chunk_rows = F.scaled_dot_product_attention, F.dropout, head.rows_per_chunk

    def fused_attention(*args: Any, **options: Any) -> torch.Tensor:
        options.pop("dropout_p", None)  # a GPU draws the mask again, and keeps no scores
        return attention(*args, **options)

    def fused_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(input, p, True)[0] if training and p else dropout(input, p, training)

    def in_fp32(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*args: Any, **options: Any) -> torch.Tensor:
            if torch.is_autocast_enabled("cpu"):
                args = tuple(arg.float() if torch.is_tensor(arg) else arg for arg in args)
            return function(*args, **options)

        return call

    with (
        patch.multiple(F, scaled_dot_product_attention=fused_attention, dropout=fused_dropout),
        patch.multiple(F, layer_norm=in_fp32(F.layer_norm), softmax=in_fp32(F.softmax)),  # CUDA's autocast does this
        patch.object(torch, "pow", in_fp32(torch.pow)),
        patch.object(head, "rows_per_chunk", lambda weight: chunk_rows(torch.empty(len(weight), device="meta"))),
    ):
        yield
