"""Runs a model on tensors that have shapes but no contents, and counts the memory and work that real ones take."""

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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from common.freezing.storage import LazyWeight
from common.freezing.streaming import in_backward
from common.model import attention, head

_aten = torch.ops.aten
_FACTORIES = (_aten.empty.memory_format, _aten.zeros.default, _aten.ones.default, _aten.full.default)
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # with their left argument
_MAY_COPY = (_aten.to, _aten.contiguous, _aten.reshape)  # these arrive whole from within a `LazyWeight`
_LARGEST_REAL = 1 << 20  # elements of a new floating-point tensor
_results: dict[Any, Any] = {}  # what each operation gives, on the meta device, for the layouts of its arguments


class LiveBytes(TorchDispatchMode):
    """Follows the bytes of all tensors made inside it, by part. Parts that begin with `host` are not on the device.

    Only what derives from a weight is fake. Token ids, masks and image grids stay real, because models branch on them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages: dict[int, tuple[str, int, weakref.ref]] = {}
        self.reads: Any = None  # what reading a fake number gives. Without it, that is an error
        self.whole_batch: tuple[Any, float] = (None, 1)  # a tensor whose shape begins so counts this many times
        self.times = 1  # that the work of each operation counts
        self.restart()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a trace compiles nothing, and torch's guard against that slows each operation

    def restart(self) -> None:
        """Count only what is made from now on."""
        self._storages = {key: (part, 0, alive) for key, (part, _, alive) in self._storages.items()}
        self._device, self._host = Counter[str](), Counter[str]()
        self.peak = Counter[str]()  # the device's parts when their sum was largest
        self.most_offloaded = 0  # of activations
        self.work = Counter[tuple[bool, str]]()  # by whether it is backward's, and by kind

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What runs within it leaves no mark on the peak or the work."""
        before, self.times = (self.peak, self.work.copy(), self.times), 1
        try:
            yield
        finally:
            self.peak, self.work, self.times = before

    def held(self) -> int:
        """The device's bytes now."""
        return self._device.total()

    def fake(self, shape: Any, dtype: torch.dtype, part: str) -> torch.Tensor:
        with _disable_current_modes():
            tensor = self._as_fake(torch.empty(shape, dtype=dtype, device="meta"))
        self.count(tensor, part)
        self._note_peak()
        return tensor

    def count(self, tensor: torch.Tensor, part: str, share: float = 1) -> None:
        """Count the storage of `tensor` as `part` from now on, for as long as it lives."""
        storage, (shape, times) = tensor.untyped_storage(), self.whole_batch
        key, size = id(storage), int(storage.nbytes() * share * (times if tensor.shape[:2] == shape else 1))
        self._forget(key)
        self._storages[key] = part, size, weakref.ref(storage, lambda _: self._forget(key))
        (self._host if part.startswith("host") else self._device)[part] += size
        self.most_offloaded = max(self.most_offloaded, self._host["host activations"])

    def part_of(self, tensor: torch.Tensor) -> str:
        return self._storages.get(id(tensor.untyped_storage()), ("",))[0]

    def _forget(self, key: int) -> None:
        part, size, _ = self._storages.pop(key, ("", 0, None))
        (self._host if part.startswith("host") else self._device)[part] -= size

    def _note_peak(self) -> None:
        if self._device.total() >= self.peak.total():
            self.peak = +self._device

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if LazyWeight in types:
            return NotImplemented  # it expands, and the operation comes here again
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if op is _aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            # A condition on values, such as a test for overflow, is taken to be false.
            return False if args[0].dtype == torch.bool else op(*args) if self.reads is None else self.reads
        if op.overloadpacket in _MAY_COPY:
            with self:
                return op.decompose(*args, **(kwargs or {}))
        result = self._run(op, args, kwargs or {})
        if _is_view(op):
            return result
        results = result if isinstance(result, list | tuple) else [result]
        made = [one for one in results if type(one) in (FakeTensor, torch.Tensor)]
        for tensor in made:
            if not self.part_of(tensor) and tensor.device.type != "meta":
                self.count(tensor, "activations")
        if not any(self.part_of(tensor).startswith("host") for tensor in made):
            self._note_work(op, args, made)
        # Autograd sums two gradients in place, but not while it is watched. One of the two is about to be freed.
        if not (op is _aten.add.Tensor and torch._C._current_autograd_node() and not torch.is_grad_enabled()):
            self._note_peak()
        return result

    def _note_work(self, op: Any, args: tuple, made: list[torch.Tensor]) -> None:
        name, tensors, backward = op.overloadpacket.__name__, [a for a in args if torch.is_tensor(a)], in_backward()
        self.work[backward, "kernels"] += self.times
        if name in _PRODUCTS:
            left, right = tensors[_PRODUCTS[name] :][:2]
            self.work[backward, "flops"] += self.times * 2 * left.numel() * right.shape[-1]
        elif "flash_attention" in name:  # two products in forward and five in backward, over half the keys if causal
            products, (query, key) = (5, tensors[1:3]) if "backward" in name else (2, tensors[:2])
            flops = products * query.numel() * key.shape[-2] * (1 if any(arg is True for arg in args) else 2)
            self.work[backward, "flops"] += self.times * flops
        elif "empty" not in name:
            read = made if name in ("embedding", "index", "index_select") else tensors
            self.work[backward, "device bytes"] += self.times * sum(tensor.nbytes for tensor in (*read, *made))

    def _run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op in _FACTORIES and math.prod(args[0]) > _LARGEST_REAL:
            if (kwargs.get("dtype") or torch.float32).is_floating_point and str(kwargs.get("device")) != "meta":
                with self._fakes:
                    return op(*args, **kwargs)
        elif args and isinstance(args[0][0] if op is _aten.cat.default else args[0], FakeTensor):
            return _STAND_INS[op](*args, **kwargs) if op in _STAND_INS else self._quickly(op, args, kwargs)
        return op(*args, **kwargs)

    def _quickly(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Fake tensors take long to work out a result. Views need none of that, and blocks repeat each other."""
        if _is_view(op):
            with in_kernel_invocation_manager(self._fakes):
                result = op(*args, **kwargs)
            return map_tensors(self._as_fake, result)
        key = op, _layout(args), _layout(tuple(kwargs.values()))
        if key not in _results:
            result = op(*args, **kwargs)
            if key[1:] == (_layout(args), _layout(tuple(kwargs.values()))):  # unless it reshapes an argument
                _results[key] = map_tensors(on_meta, result)
            return result
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        return map_tensors(lambda known: self._as_fake(on_meta(known)), _results[key])

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else FakeTensor(self._fakes, tensor, torch.device("cpu"))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    """An operation's result is flat, and torch's `tree_map` would take a tenth of a trace's time."""
    if isinstance(result, list | tuple):
        return [map_tensors(function, one) for one in result]
    return function(result) if isinstance(result, torch.Tensor) else result


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_view(op: Any) -> bool:
    return op.is_view or op.name() == "aten::_unsafe_view"


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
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


_STAND_INS: dict[Any, Callable[..., Any]] = {
    _aten.topk.default: _even_routing,
    _aten.index.Tensor: _index,
    _aten._grouped_mm.default: _grouped_product,
}


@contextlib.contextmanager
def gpu_kernels(has_flash: bool, has_efficient: bool) -> Iterator[None]:
    """Fake tensors must claim to be on the CPU where there is no GPU. Make them keep what a GPU's kernels keep."""
    sdpa, dropout, chunk_rows = F.scaled_dot_product_attention, F.dropout, head.rows_per_chunk

    def fused_attention(*args: Any, **options: Any) -> torch.Tensor:
        if not (has_efficient or (has_flash and options.get("attn_mask") is None)):
            with sdpa_kernel(SDPBackend.MATH):
                return sdpa(*args, **options)
        options.pop("dropout_p", None)  # a GPU draws the mask again, and keeps no scores
        return sdpa(*args, **options)

    def lacks_kernel(query: torch.Tensor, key: torch.Tensor, value: Any, mask: Any, dropout: float) -> bool:
        return not (has_flash and mask is None) and (key.shape[1] < query.shape[1] or not has_efficient)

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
        patch.object(attention, "lacks_kernel", lacks_kernel),
        patch.object(torch, "pow", in_fp32(torch.pow)),
        patch.object(head, "rows_per_chunk", lambda weight: chunk_rows(torch.empty(len(weight), device="meta"))),
    ):
        yield
