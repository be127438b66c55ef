"""The recommended recipe as one torch optimizer, for a loop of your own, Trainer or TRL. See docs/optimizer.md."""

import copy
import functools
import random
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from torch.utils._pytree import tree_map_only

from common.base import RunError, UsageError
from common.ema import Ema
from common.freezing import Rotation, Settings, Weights, find_linear_layers, reduce_gradients
from common.freezing.budget import budget_for_layers, take_turns
from common.freezing.layers import blocks_of, find_stacks
from common.freezing.storage import LazyWeight

from .adafactor import Spectral
from .auto_rate import SampledRate
from .gradient_view import GradientViews
from .groups import decay_groups
from .optimizer import RotatingOptimizer
from .refusals import PRECISIONS, refuse_wrappers, require_same_parameters, require_trainable


class LeanOptimizer(torch.optim.Optimizer):
    """Trains every parameter that requires a gradient, while only some have one: `loss.backward(); optimizer.step()`.

    The blocks' linear layers take turns, as many at each step as fit in `budget`. All else trains throughout, at
    `embedding_lr_scale` times the rate. The update is `Spectral`'s.

    It moves the model to `device`, but for the weights that stay on `frozen_device`: "cpu", or "disk" for files in
    `offload_dir`. So build it once the model is final, and do not move or cast the model afterwards.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | str,
        budget: str | float = "15%linear",
        frozen_device: str | None = None,
        offload_dir: str | Path | None = None,
        *,
        gpu_blocks: int = 0,
        frozen_dtype: str | None = None,
        weight_decay: float = 0.0,
        embedding_lr_scale: float = 0.5,
        max_grad_norm: float = 0.0,
        ema_decay: float = 0.0,
        total_steps: int | None = None,
        seed: int = 42,
        device: torch.device | str | None = None,
    ) -> None:
        require_trainable(model)
        is_auto = lr == "auto"
        for is_right, problem in (
            (is_auto or (not isinstance(lr, str) and lr >= 0), f'lr is a number from 0, or "auto", not {lr!r}'),
            (not is_auto or _writes_text(model), 'lr="auto" needs a causal language model. Give a number'),
            (
                not is_auto or (total_steps or 0) > 0,
                'lr="auto" needs total_steps, since a longer run gets a lower rate',
            ),
            (is_auto or total_steps is None, 'total_steps has no effect without lr="auto"'),
            (frozen_device in (None, "cpu", "disk"), f'frozen_device is "cpu" or "disk", not {frozen_device!r}'),
            (offload_dir is None or frozen_device == "disk", 'offload_dir has no effect without frozen_device="disk"'),
            (not gpu_blocks or (frozen_device and not frozen_dtype), "gpu_blocks goes with frozen_device alone"),
            (frozen_dtype in (None, "int8", "nf4"), f'frozen_dtype is "int8" or "nf4", not {frozen_dtype!r}'),
            (min(gpu_blocks, max_grad_norm, embedding_lr_scale, weight_decay) >= 0, "No argument can be negative"),
            (0 <= ema_decay < 1, f"ema_decay is from 0 to below 1, not {ema_decay}"),
        ):
            if not is_right:
                raise UsageError(f"{problem}.")

        blocks = blocks_of(model, find_stacks(model.named_modules()))
        layers = find_linear_layers(model, blocks)
        self._rotation = rotation = _rotation(model, layers, str(budget), seed)
        groups = decay_groups(model, "linear", _all_of(rotation.modules), 1, weight_decay)
        groups += decay_groups(model, "non_linear", rotation.always, embedding_lr_scale, weight_decay)
        self._update = RotatingOptimizer(Spectral(groups, 0.0, weight_decay))
        # The loop sees groups of the model's own parameters, all at one rate. The update's groups hold the masters.
        shown = [{"name": group["name"], "params": [], "weight_decay": group["weight_decay"]} for group in groups]
        super().__init__(shown, {"lr": 1.0 if is_auto else lr})

        largest = max(model.parameters(), key=torch.Tensor.numel)
        settings = Settings(
            seed=seed,
            mixed_precision=PRECISIONS[largest.dtype],
            frozen_dtype=frozen_dtype,
            frozen_device=frozen_device,
            gpu_blocks=gpu_blocks,
            output_dir=str(offload_dir or "."),
            ema_decay=ema_decay,
        )
        Path(settings.output_dir).mkdir(parents=True, exist_ok=True)
        process = PartialState()
        device = device or (process.device if largest.is_cpu else largest.device)
        self._process: Any = SimpleNamespace(device=device, num_processes=process.num_processes, scaler=None)
        modes = {module: module.training for module in model.modules()}
        self.weights = Weights(model, settings, self._process, blocks, layers)
        for module, training in modes.items():
            module.training = training
        for parameter in model.parameters() if process.num_processes > 1 else ():
            if not isinstance(parameter, LazyWeight):  # a new head starts at random
                torch.distributed.broadcast(parameter.data, src=0)
        self._ema = Ema(self.weights, rotation.parameters_of(rotation.modules), settings)
        self._sampled_rate = SampledRate(self.weights, total_steps) if total_steps else None
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None  # of the last step, before `max_grad_norm` is applied
        self._views = GradientViews(self.weights)
        model.register_forward_pre_hook(refuse_wrappers)
        model.register_state_dict_post_hook(_show_stored_weights)
        self._switch()

    @property
    def ema(self) -> Ema:
        """The moving average of the weights: `with optimizer.ema.applied(): ...`"""
        if not self._ema.enabled:
            raise AttributeError("This LeanOptimizer keeps no moving average. Build it with ema_decay.")
        return self._ema

    @property
    def measured_rate(self) -> float | None:
        """With lr="auto", the rate that each group's `lr` multiplies."""
        return self._sampled_rate.rate if self._sampled_rate else None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients and free them, and draw the layers of the next step."""
        with torch.enable_grad():
            loss = closure() if closure else None
        weights, number = self.weights, self.weights.step + 1
        require_same_parameters(weights)
        if weights.policy.dtype == torch.float16:
            self._views.require_unscaled()
        if not self._views.collect() and self._rotation.always:
            raise UsageError("LeanOptimizer.step found no gradients. Call loss.backward() first, and zero_grad after.")
        self._adopt_edits()
        self._ema.catch_up()
        if self._sampled_rate:
            self._sampled_rate.before_update(self.param_groups[0])

        # Each rank's loss is a mean of its own, as under DDP.
        ranks = self._process.num_processes
        try:
            self.grad_norm = float(reduce_gradients(weights, self._process, torch.zeros(()))[1]) / ranks
        except RunError:  # the gradient is not finite. Nothing has changed, so the loop may go on with other rows
            self._update.zero_grad()
            raise
        clipping = self.max_grad_norm / (self.grad_norm + 1e-6) if 0 < self.max_grad_norm < self.grad_norm else 1
        if clipping / ranks != 1:
            weights.scale_gradients(clipping / ranks)

        rates = [float(shown["lr"]) * (self.measured_rate or 1) for shown in self.param_groups]
        for group, shown, rate in zip(self._update.param_groups, self.param_groups, rates, strict=True):
            group.update(lr=rate * group["lr_scale"], weight_decay=shown["weight_decay"])
        self._update.step()
        weights.write_back(number)
        self._ema.update(number)
        if self._sampled_rate:
            self._sampled_rate.after_update(rates[0])
        self._switch()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """With the model's own `state_dict`, all that it takes to go on exactly. Parameters are known by name."""
        self._adopt_edits()
        state = {
            "step": self.weights.step,
            "state": self._update.named_states(),
            "param_groups": [{key: group[key] for key in group if key != "params"} for group in self.param_groups],
            "masters": {name: self.weights.masters[name] for name in self._rounded},
            "ema": self._ema.state_dict(),
            "measured_rate": self._sampled_rate and self._sampled_rate.state_dict(),
        }
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        weights = self.weights
        require_same_parameters(weights)
        if "masters" not in state_dict:
            raise UsageError("This state is another optimizer's. Load the model's weights alone, and start a new run.")
        if strangers := state_dict["state"].keys() - weights.parameters.keys():
            raise UsageError(f"This state is for another model, which has {min(strangers)}.")
        if bool(state_dict["measured_rate"]) != bool(self._sampled_rate):
            raise UsageError('Only one of this state and this optimizer has lr="auto". Build it as before.')
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)
        self._views.discard()
        weights.step = state_dict["step"]
        self._switch()
        for name in state_dict["masters"].keys() & weights.masters.keys():
            weights.masters[name].copy_(state_dict["masters"][name])
            weights.store(name, weights.masters[name], seed=f"{weights.seed}/{weights.step}/{name}")
            self._rounded[name] = weights.stored(name).clone()
        self._update.load_named_states(copy.deepcopy(state_dict["state"]), weights)
        if self._ema.enabled:
            self._ema.load_state_dict(state_dict["ema"])
        if self._sampled_rate:
            self._sampled_rate.load_state_dict(state_dict["measured_rate"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "weights"):
            raise UsageError("LeanOptimizer trains one model. Make these parameters part of it, or give them Spectral.")
        super().add_param_group(param_group)

    def _switch(self) -> None:
        weights = self.weights
        weights.activate(self._rotation.parameters_of(self._rotation.drawn_at(weights.step + 1)))
        self._update.follow(weights, frozen_state="keep")
        self._views.follow()
        for group, shown in zip(self._update.param_groups, self.param_groups, strict=True):
            shown["params"] = [weights.parameters[name] for name in group["active"]]
        # In a 16-bit model, vectors have fp32 masters.
        stored = {name: weights.stored(name) for name in weights.masters}
        self._rounded = {name: one.clone() for name, one in stored.items() if one.dtype != weights.masters[name].dtype}

    def _adopt_edits(self) -> None:
        """What the loop has written into the model, as with `load_state_dict`, wins over the masters."""
        for name, rounded in self._rounded.items():
            master, stored = self.weights.masters[name], self.weights.stored(name)
            master.copy_(torch.where(stored == rounded, master, stored))
            rounded.copy_(stored)


def _rotation(model: nn.Module, layers: dict[str, list[str]], budget: str, seed: int) -> Rotation:
    """As in train_random_linear.py, with --sampler shuffle and a new draw at each step."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}
    layers = {layer: [name for name in names if name in sizes] for layer, names in layers.items()}
    layer_sizes = {layer: sum(map(sizes.__getitem__, names)) for layer, names in layers.items() if names}
    if not layer_sizes:
        raise UsageError(
            f"{type(model).__name__} has no list of blocks with trainable linear layers, which could take turns. "
            "Use Spectral, which trains all parameters at once."
        )
    room = budget_for_layers(budget, layer_sizes, sum(sizes.values()), 0, "", name="budget")

    def shuffled(period: int) -> list[str]:
        return random.Random(f"{seed}/{period}").sample(list(layer_sizes), len(layer_sizes))

    in_layers = set(_all_of(layers))
    always = [name for name in sizes if name not in in_layers]
    return Rotation.from_sequence(
        layers, always, 1, functools.partial(take_turns, layer_sizes, room, shuffled, 100, True)
    )


def _writes_text(model: Any) -> bool:
    return hasattr(model, "generate") and model.can_generate() and not model.config.is_encoder_decoder


def _all_of(layers: dict[str, list[str]]) -> list[str]:
    return [name for names in layers.values() for name in names]


def _show_stored_weights(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """In place of their stand-ins, so that `save_pretrained` writes offloaded and quantised weights in full."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(parameter, LazyWeight) and prefix + name in state:
            state[prefix + name] = parameter.source
