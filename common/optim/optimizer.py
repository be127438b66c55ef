"""Torch optimizers whose parameters come and go."""

import math
from typing import Any

import torch
from accelerate import PartialState
from torch.optim import Optimizer

from common.base import UsageError
from common.base.kernels import bitsandbytes
from common.freezing import Weights
from common.freezing.call_order import misuse
from common.freezing.layers import embedding_names

from .adafactor import Adafactor, Spectral
from .placement import MasterPlacement

_State = dict[str, Any]


class RotatingOptimizer(Optimizer):
    """Steps any torch optimizers as one, on whichever parameters are active.

    Build them from the groups of `decay_groups`, each group in one of them. In a group, `members` names all that
    can train, and `active` what `params` holds now. A group's first rate is multiplied by its `lr_scale`, and torch's
    schedulers start from that.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = [one for one in optimizers if any(group["param_names"] for group in one.param_groups)]
        super().__init__([group for optimizer in self.optimizers for group in optimizer.param_groups], defaults={})
        self.parked_state: dict[str, _State] = {}  # of frozen parameters
        self.owners: dict[str, Optimizer] = {}  # of each parameter
        self._weights: Weights | None = None
        for optimizer in self.optimizers:
            optimizer.state = self.state
            for group in optimizer.param_groups:
                group["members"], group["active"] = group["param_names"], []
                group["lr"] *= group.get("lr_scale", 1)
                self.owners |= dict.fromkeys(group["members"], optimizer)

    def step(self) -> None:  # type: ignore[override]
        weights, followed = self._weights, {id(master) for group in self.param_groups for master in group["params"]}
        if weights is None or followed != set(map(id, weights.masters.values())):
            raise misuse("No optimizer.follow has followed weights.activate")
        if any(math.isnan(group["lr"]) for group in self.param_groups):
            raise misuse('The learning rate is measured, so the loop must set each group\'s "lr" before optimizer.step')
        weights.require_reduced("optimizer.step")
        weights.calls.note("optimizer.step")
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Not needed. Between `reduce_gradients` and `step`, it gives up the step."""
        super().zero_grad(set_to_none)
        if self._weights and self._weights.calls.awaits_update:
            self._weights.calls.note("optimizer.zero_grad")
            self._weights.guard_model_gradients(False)

    def follow(self, weights: Weights, frozen_state: str = "reset") -> None:
        """Point the groups at the present masters. The state of what froze is freed, kept, or moved to RAM."""
        if strays := weights.masters.keys() - self.owners.keys():
            raise ValueError(f"{min(strays)} is active, but in no optimizer group")
        for group in self.param_groups:
            for name, master in zip(group["active"], group["params"], strict=True):
                state = None if weights.masters.get(name) is master else self.state.pop(master, None)
                if state and frozen_state != "reset":
                    self.parked_state[name] = self._moved(name, state, "cpu") if frozen_state == "offload" else state
            group["active"] = [name for name in group["members"] if name in weights.masters]
            group["params"] = [weights.masters[name] for name in group["active"]]
        for name in self.parked_state.keys() & weights.masters.keys():
            self.state[weights.masters[name]] = self._moved(name, self.parked_state.pop(name), weights.master_device)
        self._weights = weights
        for optimizer in self.optimizers:
            if isinstance(optimizer, Adafactor):
                optimizer.placement = MasterPlacement(weights)
            elif weights.policy.factored:
                kind = type(optimizer).__name__
                raise UsageError(f"This --optim leaves no masters for the script's {kind}. Use --optim adamw.")
            if hasattr(optimizer, "mng"):
                embeddings = {*embedding_names(weights.model), *weights.trained_rows} & weights.masters.keys()
                use_32_bits(optimizer, [weights.masters[name] for name in embeddings])

    def named_states(self) -> dict[str, _State]:
        """The state of active and frozen parameters, by name."""
        pairs = (pair for group in self.param_groups for pair in zip(group["active"], group["params"], strict=True))
        return {name: self.state[master] for name, master in pairs if self.state.get(master)} | self.parked_state

    def load_named_states(self, states: dict[str, _State], weights: Weights) -> None:
        """Take `states` from RAM, in place of all present state."""
        place = weights.master_device if weights.policy.frozen_state == "keep" else "cpu"
        self.state.clear()
        self.parked_state = {name: self._moved(name, states[name], place) for name in self.owners if name in states}
        self.follow(weights)

    def state_bytes(self, device: torch.device | None = None) -> int:
        """On `device`, or anywhere. 8-bit Adam's code books, which all tensors share, are left out."""
        values = [value for state in self.named_states().values() for key, value in state.items() if "qmap" not in key]
        return sum(value.nbytes for value in values if torch.is_tensor(value) and device in (None, value.device))

    def _moved(self, name: str, state: _State, device: torch.device | str) -> _State:
        is_fused = self.owners[name].defaults.get("fused")
        stays = () if is_fused else ("step", "mu_product")  # only fused kernels count on the device
        moving = {key for key, value in state.items() if torch.is_tensor(value) and key not in stays}
        return state | {key: state[key].to(device) for key in moving}


def optimizer_from_flags(groups: list[dict[str, Any]], args: Any) -> Optimizer:
    """The torch optimizer that a script's --optim names."""
    rate = math.nan if args.learning_rate == "auto" else args.learning_rate
    # Another optimizer may have taken all groups, and torch builds none from nothing.
    groups = [group | {"params": [], "lr": rate} for group in groups or [{"param_names": []}]]
    if args.factored:
        return (Spectral if args.optim == "spectral" else Adafactor)(groups, lr=0.0)
    device = (args.secondary_device or PartialState().device.type).partition(":")[0]
    has_kernels = device in ("cpu", "cuda", "xpu") or args.dry_run
    options: _State = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if args.optim == "adamw":
        return torch.optim.AdamW(groups, fused=has_kernels, **options)
    if not has_kernels:
        raise UsageError(f"--optim adamw_8bit does not run on {device}. Use --optim adamw.")
    return bitsandbytes().optim.AdamW8bit(groups, **options)


def use_32_bits(optimizer: Any, embeddings: list[torch.Tensor]) -> None:
    """In bitsandbytes' optimizers. Rare tokens make an embedding's gradients too uneven for 8-bit state."""
    optimizer.mng.initialize()  # it keys its overrides by id(), which a later tensor can inherit
    optimizer.mng.override_config(embeddings, "optim_bits", 32)
