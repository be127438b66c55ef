"""Offloads activations to RAM, and runs a micro-batch in chunks whose hidden states stay there between blocks."""

import contextlib
import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from common.freezing.copies import Copier, Transfer
from common.freezing.host import HostAllocator
from common.freezing.layers import find_blocks
from common.freezing.storage import LazyWeight
from common.freezing.streaming import in_backward

from .overrides import overridden

# Classes that treat each token alone. `TargetLoss` checks that they do.
_TOKENWISE = re.compile("(MLP|MoeBlock|MoE|Norm)$")
_MOST_STRETCHES = 8  # of a row. More would be slower, and attention would still need as much memory


def expanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.expand_fully() if isinstance(tensor, LazyWeight) else tensor


class Offloader:
    """Turns tensors into lazy ones whose values are in RAM, or on a CPU, in files in `folder`.

    Tensors come back in the order in which they left, except that backward takes those of forward in reverse. So
    each upload also starts the one that should be next. One copier does both, and an upload follows its download.
    """

    def __init__(self, folder: str) -> None:
        self._memory, self._disk = HostAllocator(None, folder), HostAllocator("disk", folder)
        self._copier_for = functools.cache(Copier)
        self._counts = Counter[bool]()  # these are keyed by whether the tensor is a gradient
        self._offloaded = weakref.WeakValueDictionary[tuple[bool, int], torch.Tensor]()
        self._ahead: dict[bool, tuple[int, Transfer]] = {}

    def offload(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` must not be used afterwards."""
        copier, outline = self._copier_for(tensor.device), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if not tensor.numel():
            return tensor.detach()
        if not copier.enabled:
            return LazyWeight(
                functools.partial(self._disk.copy(tensor.detach()).to, tensor.device), outline, tensor.device
            )
        is_gradient = in_backward()
        self._counts[is_gradient] += 1
        key = is_gradient, self._counts[is_gradient]
        self._offloaded[key] = on_host = self._memory.reused(tensor.shape, tensor.dtype)
        copier.download(tensor, on_host)
        copier.wait(keep_bytes=tensor.nbytes)
        return LazyWeight(functools.partial(self._load, copier, on_host, *key), outline, tensor.device)

    def offload_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor that stays in use, and so might change while it travels."""
        return self.offload(tensor.detach().clone() if self._copier_for(tensor.device).enabled else tensor)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """`offload`, for a tensor whose gradient must come back."""
        return _Moved.apply(self.offload, lambda gradient: [expanded(gradient)], tensor)

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reverse of `send`. The gradient is offloaded."""
        return _Moved.apply(lambda lazy: expanded(lazy).detach(), lambda gradient: [self.offload(gradient)], tensor)

    def _load(self, copier: Copier, on_host: torch.Tensor, is_gradient: bool, number: int) -> torch.Tensor:
        guessed, transfer = self._ahead.pop(is_gradient, (0, None))
        if transfer is None or guessed != number:
            transfer = copier.upload(on_host)
        following = number - 1 if in_backward() and not is_gradient else number + 1
        if (source := self._offloaded.get((is_gradient, following))) is not None:
            self._ahead[is_gradient] = following, copier.upload(source)
        return transfer.result()


@dataclass
class Chunks:
    """How a micro-batch is cut between its rows. Only attention sees a row of more than `limit` tokens whole."""

    dim: int  # 0 for padded rows, and 1 for joined ones
    sizes: list[int]
    options: list[dict[str, Any]]  # for each chunk, the blocks' keyword arguments that describe its rows
    offloader: Offloader
    limit: int

    @contextlib.contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """Let the embedding, each block and the final norm run all the chunks in turn, each under a checkpoint.

        A block's weights are then uploaded once for all chunks, and autograd, which goes back block by block, sums
        their gradients on the device. Between these modules the model passes on a lazy tensor. It gets the whole
        tensor if it computes with it.
        """
        names = list(find_blocks(model))
        siblings = model.get_submodule(names[0].rpartition(".")[0].rpartition(".")[0]).children()
        norms = [module for module in siblings if "Norm" in type(module).__name__]
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.grad_dtype != torch.float32:
                parameter.grad_dtype = torch.float32  # or that sum would be in 16 bits
        runs = dict.fromkeys([*map(model.get_submodule, names), *norms], self._run)
        with contextlib.ExitStack() as stack:
            for module, run in (runs | {model.get_input_embeddings(): self._embed}).items():
                forward = functools.partial(run, module, module.forward)
                # Older transformers puts the module's own checkpoint around `forward`.
                stack.enter_context(overridden(module, forward=forward, gradient_checkpointing=False))
            yield

    def parts_of(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """The offloaded chunks of a hidden state."""
        # A model takes a slice of everything before its head.
        base = hidden._base  # noqa: SLF001
        is_alias = base is not None and (base.shape, base.stride()) == (hidden.shape, hidden.stride())
        if parts := getattr(base if is_alias else hidden, "chunks", None):
            return parts
        return [self.offloader.send(part.clone()) for part in hidden.clone().split(self.sizes, self.dim)]

    def _embed(self, module: nn.Embedding, forward: Callable, ids: torch.Tensor) -> torch.Tensor:
        def embed(ids: torch.Tensor) -> torch.Tensor:
            if not (torch.is_grad_enabled() and module.weight.requires_grad):
                return forward(ids)
            # A backward pass of its own hands over each chunk's gradient at once, so they do not pile up on the device.
            return checkpoint(lambda weight: forward(ids), module.weight, use_reentrant=True)

        return self._joined([self.offloader.send(embed(part)) for part in ids.split(self.sizes, self.dim)])

    def _run(self, module: nn.Module, forward: Callable, hidden: torch.Tensor, *args: Any, **options: Any) -> Any:
        def run_chunk(index: int, part: torch.Tensor) -> torch.Tensor:
            own_args, own_options = tree_map_only(torch.Tensor, functools.partial(self._cut, index), (args, options))
            own_options |= {name: value for name, value in self.options[index].items() if name in options}
            with overridden(module, gradient_checkpointing=False), self._in_stretches(module):  # this is its checkpoint
                return forward(self.offloader.fetch(part), *own_args, **own_options)

        outputs = []
        for index, part in enumerate(self.parts_of(hidden)):
            outputs.append(self.offloader.send(checkpoint(run_chunk, index, part, use_reentrant=False)))
            torch.clear_autocast_cache()  # a shared 16-bit copy of a weight would sum its gradients in 16 bits
        return self._joined(outputs)

    @contextlib.contextmanager
    def _in_stretches(self, block: nn.Module) -> Iterator[None]:
        """Let the block's MLP and norms take a long row a stretch at a time, each under a checkpoint of its own."""

        def run(forward: Callable, *args: Any, **options: Any) -> Any:
            if len(args) != 1 or options or args[0].ndim != 3 or args[0].shape[1] <= self.limit:
                return forward(*args, **options)
            outputs = []
            for stretch in args[0].split(max(self.limit, math.ceil(args[0].shape[1] / _MOST_STRETCHES)), dim=1):
                outputs.append(checkpoint(forward, stretch, use_reentrant=False))
                torch.clear_autocast_cache()
            # Some mixtures also return their router's scores.
            return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts, dim=-2), *outputs)

        with contextlib.ExitStack() as stack:
            for part in block.children():
                if _TOKENWISE.search(type(part).__name__):
                    stack.enter_context(overridden(part, forward=functools.partial(run, part.forward)))
            yield

    def _cut(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """Positions, masks and rotary tables are cut as the hidden states are."""
        follows_rows = tensor.ndim > 1 and tensor.shape[self.dim] == sum(self.sizes)
        return tensor.narrow(self.dim, sum(self.sizes[:index]), self.sizes[index]) if follows_rows else tensor

    def _joined(self, parts: list[torch.Tensor]) -> torch.Tensor:
        def lazy_cat(*parts: Any) -> torch.Tensor:
            first, loads = parts[0], [part.expand_fully for part in parts]
            shape = [sum(self.sizes) if dim == self.dim else size for dim, size in enumerate(first.shape)]
            outline = torch.empty(shape, dtype=first.dtype, device="meta")
            return LazyWeight(lambda: torch.cat([load() for load in loads], self.dim), outline, first.device)

        whole = _Moved.apply(lazy_cat, lambda gradient: expanded(gradient).split(self.sizes, self.dim), *parts)
        whole.chunks = parts
        return whole


class _Moved(torch.autograd.Function):
    """Tensors go one way by `there`, and their gradients the other way by `back`."""

    @staticmethod
    def forward(ctx: Any, there: Callable, back: Callable, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.back = back
        return there(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        return None, None, *ctx.back(gradient)
