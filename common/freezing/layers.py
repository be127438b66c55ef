"""Finds a model's blocks and linear layers from its structure."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from common.base import UsageError


def find_stacks(modules: Iterable[tuple[str, nn.Module]]) -> list[str]:
    """The paths of the outermost lists of blocks among `modules`, which come as `named_modules()` gives them.

    A block is a module made of others. A list may have a few other members, such as what is left of a pruned block.
    """
    stacks: list[str] = []
    for path, module in modules:
        members = dict(module.named_children())
        if all(map(str.isdigit, members)) and not any(is_inside(path, outer) for outer in stacks):
            blocks = [member for member in members.values() if list(member.children())]
            if len(blocks) > len(members) / 2:
                stacks.append(path)
    return stacks


def blocks_of(model: nn.Module, stacks: Iterable[str]) -> list[str]:
    return [f"{stack}.{index}" for stack in stacks for index, _ in model.get_submodule(stack).named_children()]


def is_inside(name: str, path: str) -> bool:
    """Whether `name` is the module at `path`, or a part of it. The model's own path is empty."""
    return path in ("", name) or name.startswith(f"{path}.")


def find_blocks(model: nn.Module, path: str | None = None) -> dict[str, list[str]]:
    """Each transformer block's name, with the names of its parameters."""
    stacks = {name: model.get_submodule(name) for name in find_stacks(model.named_modules())}
    if path is not None:
        # LMFlow's paths start one object further out.
        lists = {name for name, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.Sequential)}
        found = next((name for name in (path, path.removeprefix("model.")) if name in lists), "")
        if not found:
            raise UsageError(
                f"--lisa_layers_attribute {path} is not a list of blocks. Candidates: {', '.join(stacks)}."
            )
    elif stacks:
        for_text = _text_parameters(model)  # a vision tower may be larger
        found = max(stacks, key=lambda name: sum(p.numel() for p in stacks[name].parameters() if p in for_text))
    else:
        raise UsageError(f"{type(model).__name__} keeps its blocks in no nn.ModuleList, so they cannot be found.")
    names = names_by_parameter(model)
    return {block: [names[p] for p in model.get_submodule(block).parameters()] for block in blocks_of(model, [found])}


def find_linear_layers(model: nn.Module, blocks: Iterable[str]) -> dict[str, list[str]]:
    """The linear layers inside `blocks`, with the names of their parameters. A fused expert tensor is one layer."""
    names = names_by_parameter(model)
    layers = {}
    for block in blocks:
        for name, module in model.get_submodule(block).named_modules(prefix=block):
            own = dict(module.named_parameters(recurse=False))
            if isinstance(module, nn.Linear | Conv1D):
                if names[module.weight] == f"{name}.weight":  # a shared weight counts once
                    layers[name] = [names[p] for p in own.values()]
            elif not isinstance(module, nn.Conv1d):
                for key in (key for key, p in own.items() if p.ndim == 3 and min(p.shape) > 1):
                    layers[f"{name}.{key}"] = [names[own[part]] for part in (key, f"{key}_bias") if part in own]
    return layers


def parameters_outside(model: nn.Module, layers: dict[str, list[str]]) -> list[str]:
    """The parameters that are in none of `layers`, leaving out towers that text never reaches."""
    inside = {name for names in layers.values() for name in names}
    reached = _text_parameters(model)
    return [name for name, p in model.named_parameters() if name not in inside and p in reached]


def _text_parameters(model: Any) -> set[nn.Parameter]:
    if not hasattr(model, "config") or model.config.get_text_config() is model.config:
        return set(model.parameters())
    parts = (model.get_decoder(), model.get_output_embeddings())
    return {parameter for part in parts if part is not None for parameter in part.parameters()}


def names_by_parameter(model: nn.Module) -> dict[object, str]:
    return {parameter: name for name, parameter in model.named_parameters()}


def parameter_aliases(model: nn.Module) -> dict[str, list[str]]:
    """All the names of each parameter, by its first. A tied weight has several."""
    names, aliases = names_by_parameter(model), defaultdict(list)
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        aliases[names[parameter]].append(alias)
    return dict(aliases)


def replace_parameter(model: nn.Module, aliases: list[str], parameter: Tensor) -> None:
    for alias in aliases:
        module, _, key = alias.rpartition(".")
        model.get_submodule(module)._parameters[key] = parameter  # type: ignore[assignment]


def embedding_names(model: nn.Module) -> set[str]:
    names = names_by_parameter(model)
    return {names[module.weight] for module in model.modules() if isinstance(module, nn.Embedding)}


def head_names(model: nn.Module) -> list[str]:
    """The output head's weight, if there is one."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return [names_by_parameter(model)[head.weight]] if isinstance(head, nn.Linear) else []
