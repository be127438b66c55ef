"""Optimizer groups, the optimizer, and its state as parameters come and go."""

from collections.abc import Callable, Iterable
from math import ceil
from typing import Any

import torch
from torch import nn
from transformers import SchedulerType, get_scheduler

from common.args.flags import TrainingArguments
from common.args.parsing import refuse_unused
from common.base.errors import UsageError
from common.freezing.layers import names_by_parameter
from common.freezing.weights import Weights

_SCHEDULES = [kind.value for kind in SchedulerType if kind.value not in ("reduce_lr_on_plateau", "greedy")]


def decay_groups(
    model: nn.Module, name: str, parameter_names: Iterable[str], lr_scale: float, weight_decay: float
) -> list[dict[str, Any]]:
    """The parameters as up to two groups: matrices, and without weight decay, biases, vectors and scalars."""
    parameters = dict(model.named_parameters())
    decays = {key: parameters[key].ndim > 1 and not key.endswith("bias") for key in parameter_names}
    groups = [
        _group(f"{name}.decay", [key for key in decays if decays[key]], lr_scale, weight_decay),
        _group(f"{name}.no_decay", [key for key in decays if not decays[key]], lr_scale, 0.0),
    ]
    return [group for group in groups if group["param_names"]]


def model_supplied_groups(model: nn.Module, trainable: Iterable[str], weight_decay: float) -> list[dict[str, Any]]:
    """The groups of `model.get_optimizer_parameters()`, checked, and limited to the parameters `trainable`."""
    names = names_by_parameter(model)
    remaining, seen, groups = dict.fromkeys(trainable), set(), []
    problem = f"{type(model).__name__}.get_optimizer_parameters()"
    for index, supplied in enumerate(model.get_optimizer_parameters()):  # type: ignore[operator]
        if not isinstance(supplied, dict) or "params" not in supplied:
            raise UsageError(f"{problem} must return dicts with the key `params`; group {index} is not one.")
        if unknown := supplied.keys() - {"params", "lr_scale", "use_weight_decay", "name"}:
            raise UsageError(f"{problem} sets {sorted(unknown)} in group {index}. Use lr_scale and use_weight_decay.")
        members = []
        for parameter in [supplied["params"]] if torch.is_tensor(supplied["params"]) else supplied["params"]:
            if parameter not in names:
                raise UsageError(f"{problem} lists something in group {index} that is no parameter of the model.")
            if names[parameter] in seen:
                raise UsageError(f"{problem} lists {names[parameter]} twice. List each parameter once.")
            seen.add(names[parameter])
            members += [names[parameter]] if names[parameter] in remaining else []
        decay = weight_decay if supplied.get("use_weight_decay", True) else 0.0
        groups.append(_group(supplied.get("name", f"model.{index}"), members, supplied.get("lr_scale", 1.0), decay))
    if missing := [name for name in remaining if name not in seen]:
        raise UsageError(f"{problem} leaves out {len(missing)} trainable parameters, such as {missing[0]}. Add them.")
    return [group for group in groups if group["param_names"]]


def lr_schedule(args: TrainingArguments, total_steps: int) -> Callable[[int], float]:
    """The base learning rate as a function of the updates done so far."""
    if args.lr_scheduler_type not in _SCHEDULES:
        raise UsageError(f"--lr_scheduler_type must be one of {', '.join(_SCHEDULES)}, not {args.lr_scheduler_type!r}.")
    if args.lr_scheduler_type == "constant":
        refuse_unused(args, ["warmup_steps"], "with the schedule `constant`, unlike `constant_with_warmup`")
    if args.lr_scheduler_type.startswith("constant"):
        refuse_unused(args, ["lr_scheduler_kwargs"], "with a constant schedule")
    warmup = ceil(round(args.warmup_steps * total_steps, 6)) if args.warmup_steps < 1 else int(args.warmup_steps)
    carrier = torch.optim.SGD([torch.zeros(())], lr=args.learning_rate)
    try:
        scheduler = get_scheduler(args.lr_scheduler_type, carrier, warmup, total_steps, args.lr_scheduler_kwargs)
        scheduler.lr_lambdas[0](total_steps - 1)  # some options are first used after the warm-up
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"--lr_scheduler_type {args.lr_scheduler_type} needs other --lr_scheduler_kwargs: {error}"
        ) from error
    return lambda done: args.learning_rate * scheduler.lr_lambdas[0](done)


def build_optimizer(groups: list[dict[str, Any]], weights: Weights, args: TrainingArguments) -> torch.optim.Optimizer:
    """AdamW with the given groups, as yet empty: `follow_active` fills them."""
    options: dict[str, Any] = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }
    # torch has a meaning of its own for `param_names`, so that key is set afterwards.
    empty = [{**{key: value for key, value in group.items() if key != "param_names"}, "params": []} for group in groups]
    if args.optim == "adamw_8bit":
        if weights._master_device.type not in ("cpu", "cuda", "xpu"):
            raise UsageError(f"--optim adamw_8bit does not run on {weights._master_device.type}. Use --optim adamw.")
        from bitsandbytes.optim import AdamW8bit  # slow to import

        optimizer = AdamW8bit(empty, **options)
        # The shared manager keys its overrides by id(), which a later tensor can inherit. Use a private one.
        optimizer.mng = object.__new__(type(optimizer.mng))
        optimizer.mng.initialize()
    else:
        optimizer = torch.optim.AdamW(empty, fused=weights._master_device.type in ("cpu", "cuda", "xpu"), **options)
    for group, source in zip(optimizer.param_groups, groups, strict=True):
        group["members"], group["active"] = source["param_names"], []
    optimizer.parked_state = {}  # by name: the state of frozen parameters, with --optimizer_state keep or offload
    return optimizer


def follow_active(optimizer: torch.optim.Optimizer, weights: Weights, frozen_state: str = "reset") -> None:
    """Point the groups at the present masters. The state of what froze is freed, kept, or moved to the host."""
    parked = optimizer.parked_state  # type: ignore[attr-defined]
    for group in optimizer.param_groups:
        for name, master in zip(group["active"], group["params"], strict=True):
            if weights.masters.get(name) is not master:
                state = optimizer.state.pop(master, None)
                if state and frozen_state != "reset":
                    parked[name] = (
                        moved_state(state, torch.device("cpu"), optimizer) if frozen_state == "offload" else state
                    )
        group["active"] = [name for name in group["members"] if name in weights.masters]
        group["params"] = [weights.masters[name] for name in group["active"]]
        for name in parked.keys() & group["active"]:
            optimizer.state[weights.masters[name]] = moved_state(parked.pop(name), weights._master_device, optimizer)
    if strays := weights.masters.keys() - {name for group in optimizer.param_groups for name in group["active"]}:
        raise ValueError(f"{min(strays)} is active, but in no optimizer group")
    if manager := getattr(optimizer, "mng", None):
        # Rare tokens make an embedding's gradients too uneven for 8-bit state.
        embeddings = {id(module.weight) for module in weights.model.modules() if isinstance(module, nn.Embedding)}
        masters = [master for name, master in weights.masters.items() if id(weights._parameters[name]) in embeddings]
        manager.initialize()
        manager.override_config(masters, "optim_bits", 32)


def named_states(optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Any]]:
    """All optimizer state by parameter name, of active and frozen parameters."""
    pairs = (pair for group in optimizer.param_groups for pair in zip(group["active"], group["params"], strict=True))
    active = {name: optimizer.state[master] for name, master in pairs if optimizer.state.get(master)}
    return active | optimizer.parked_state  # type: ignore[attr-defined]


def state_bytes(optimizer: torch.optim.Optimizer, device: torch.device) -> int:
    """Bytes of state on `device`. Where that is the host, offloaded state counts too."""
    tensors = (value for state in named_states(optimizer).values() for key, value in state.items() if "qmap" not in key)
    return sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor) and tensor.device == device)


def moved_state(state: dict[str, Any], device: torch.device, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    stays = () if optimizer.defaults.get("fused") else ("step",)  # only the fused kernel counts on the device
    return {key: value if key in stays else value.to(device) for key, value in state.items()}


def _group(name: str, parameter_names: list[str], lr_scale: float, weight_decay: float) -> dict[str, Any]:
    return {"name": name, "lr_scale": float(lr_scale), "weight_decay": weight_decay, "param_names": parameter_names}
