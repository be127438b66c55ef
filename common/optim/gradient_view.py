"""Shows the gradients that `Weights` sums as each parameter's `.grad`, so that other people's loops can clip them."""

import functools
from typing import Any, cast

import torch
from torch.utils._pytree import tree_map_only

from common.base import UsageError
from common.freezing import Weights
from common.freezing.gradient_sum import GradientSum
from common.freezing.gradients import squared_norm
from common.freezing.storage import is_finite, lazy_weight
from common.freezing.weights import weak_hook

_aten = torch.ops.aten
_RESCALING = (_aten.mul_, _aten.div_, _aten.clamp_, _aten.zero_)


class GradientViews:
    """Keeps a `GradientView` on each active parameter that has a gradient. Taking it off discards the gradient."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._accumulators: list[Any] = []  # autograd drops one that nothing refers to, and its hooks with it

    def follow(self) -> None:
        """Call after `Weights.activate`."""
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._accumulators = [], []
        for name, total in self._weights.gradients.items():
            parameter = self._weights.parameters[name]
            parameter.grad_dtype = None  # the terms come in the weight's dtype, and the view is in fp32
            self._accumulators.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            self._hooks += [
                self._accumulators[-1].register_prehook(weak_hook(self._take_off, name)),
                parameter.register_post_accumulate_grad_hook(functools.partial(_put_on, total)),
            ]

    def require_unscaled(self) -> None:
        """Without a scaled loss, most of a large batch's gradient underflows fp16, and nothing shows it."""
        gradients = (self._weights.parameters[name].grad for name in self._weights.gradients)
        views = [gradient for gradient in gradients if isinstance(gradient, GradientView)]
        if views and not any(view.is_unscaled for view in views):
            raise UsageError(
                "This model is in fp16, where small gradients are lost unless the loss is scaled. Load it with "
                "dtype=torch.bfloat16 or torch.float32, or use torch.amp.GradScaler (under Trainer, fp16=True)."
            )

    def collect(self) -> bool:
        """Leave the gradients in the sums alone, as the loop has left them. Returns whether there are any."""
        for name, total in self._weights.gradients.items():
            self._take_off(name)
            parameter = self._weights.parameters[name]
            if parameter.grad is not None:  # the loop has put its own there
                total.add(parameter.grad.detach().clone())
                total.reached, parameter.grad = True, None
        return any(total.reached for total in self._weights.gradients.values())

    def discard(self) -> None:
        for name, total in self._weights.gradients.items():
            self._weights.parameters[name].grad = None
            total.take(dense=False)

    def _take_off(self, name: str, _: Any = None) -> None:
        parameter = self._weights.parameters[name]
        if isinstance(parameter.grad, GradientView):
            parameter.grad = None
        else:  # as after `zero_grad`
            self._weights.gradients[name].take(dense=False)


def _put_on(total: GradientSum, parameter: torch.Tensor) -> None:
    if total.reached:
        parameter.grad = GradientView(total, parameter)


class GradientView(torch.Tensor):
    """A dense fp32 tensor on the parameter's device, to look at. The sum may be sparse, or offloaded."""

    total: GradientSum
    is_unscaled = False  # by a GradScaler
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, total: GradientSum, parameter: torch.Tensor) -> "GradientView":
        self = torch.Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=torch.float32, device=parameter.device)
        self.total = total
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"gradient of shape {tuple(self.shape)}"

    def stored_values(self) -> torch.Tensor:
        """Wherever they are, and without the zeros of a sparse sum."""
        total = cast(torch.Tensor, self.total.so_far())
        return total.values() if total.is_sparse else total

    def as_dense(self) -> torch.Tensor:
        """The sum itself if it is on the device, and otherwise a stand-in that can only be read."""
        total = cast(torch.Tensor, self.total.so_far(dense=True))
        return total if total.device == self.device else lazy_weight(total, torch.float32, self.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest = args[0], args[1:]
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1 and op != _aten.zero_.default:
            raise UsageError(
                "Until LeanOptimizer.step, each rank has only its own gradients, so the loop cannot clip or unscale "
                "them. Pass max_grad_norm to LeanOptimizer, and use bf16 in place of fp16."
            )
        if op is _aten.linalg_vector_norm.default and rest in ((), (2,)) and not kwargs:
            return torch.tensor(squared_norm([first.stored_values()]) ** 0.5, device=first.device)
        if op.overloadpacket in _RESCALING and isinstance(first, cls) and not any(getattr(x, "ndim", 0) for x in rest):
            numbers = tree_map_only(torch.Tensor, float, rest)
            if not (op.overloadpacket is _aten.mul_ and numbers == (1,)):  # most steps are not clipped
                getattr(first.stored_values(), op.overloadpacket.__name__)(*numbers, **kwargs or {})
            return first
        if op is _aten._amp_foreach_non_finite_check_and_unscale_.default:  # fp16's GradScaler
            found_infinite, factor = rest
            for view in first:
                view.is_unscaled = True
                if not is_finite(view.stored_values().mul_(float(factor))):
                    found_infinite.fill_(1)
            return None
        args, kwargs = tree_map_only(cls, cls.as_dense, (args, kwargs or {}))
        return op(*args, **kwargs)
