"""Finds the tower and the depth of each parameter of a vision-language model."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from common.base import UsageError
from common.freezing.layers import blocks_of, find_stacks, is_inside

_Spot = tuple[Any, int]  # the tower and the depth of a `Place`, while the blocks are not yet counted
_AFTER = sys.maxsize  # the depth after the blocks, until then
_NEITHER = None, 0

# The attributes that transformers' `get_encoder` and `get_decoder` read. The getters themselves are absent from some
# remote code, return the whole model when they fail, and give only half of a T5.
_VISION_NAMES = ("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower")
_LANGUAGE_NAMES = ("language_model", "text_model", "text_decoder", "decoder")
# Qwen-VL and others keep the projector inside a tower.
_PROJECTOR = re.compile("merger|projector|connector|resampler|vision_adapter|visual_projection|image_newline")
# Modules are not always registered in the order they run: OPT's final norm comes before its blocks.
_RUNS_FIRST = re.compile("embed(?!ding_norm)|post_conv|per_layer")
_RUNS_LAST = re.compile(r"final_(layer_?)?norm|layernorm_post|project_out|^norm\.")
_RULE_EXAMPLE = '{match: "vit.blocks.{block}", tower: vision} or {match: head, tower: language, position: after}'


@dataclass(frozen=True)
class Place:
    """Where a parameter sits. Outside both towers, as in the projector, all three are None or 0."""

    tower: Literal["vision", "language"] | None
    depth: int  # 0 before the blocks, i + 1 in block i, blocks + 1 after them
    blocks: int  # in the tower


def locate_parameters(model: nn.Module, rules: list[dict[str, Any]] | None = None) -> dict[str, Place]:
    """Place each of `model.named_parameters()`: by the first rule that matches, or else by the model's structure."""
    spots = _apply_rules(_spots_by_structure(model), rules or [])
    blocks = {tower: _count_blocks(spots, tower) for tower in ("vision", "language", None)}
    for tower in ("vision", "language"):
        if not blocks[tower]:
            parts = ", ".join(name for name, _ in model.named_children())
            raise UsageError(
                f"The blocks of the {tower} tower were not found in {type(model).__name__} (its parts: {parts}). "
                f'Name them under `layer_rules` in a --config file: {{match: "PATH.{{block}}", tower: {tower}}}. '
                "See docs/images.md."
            )
    return {name: Place(tower, min(depth, blocks[tower] + 1), blocks[tower]) for name, (tower, depth) in spots.items()}


def block_names(model: nn.Module, towers: Iterable[str] = ("vision", "language")) -> list[str]:
    """The names of those towers' blocks, in the order in which they run. A tower that only rules can place has none."""
    stacks = [stack for tower, (_, stacks) in _find_towers(model).items() if tower in towers for stack in stacks]
    return blocks_of(model, stacks)


def placement_notes(model: nn.Module) -> list[str]:
    """Start-up lines on lists of blocks whose order the structure cannot show, such as interleaved cross-attention."""
    towers = _find_towers(model)
    notes = [
        f"the {tower} tower has several lists of blocks, counted end to end: {', '.join(stacks)}"
        for tower, (_, stacks) in towers.items()
        if len(stacks) > 1
    ]
    roots = [root for root, _ in towers.values()]
    outside = {path: module for path, module in model.named_modules() if not any(is_inside(path, r) for r in roots)}
    if strays := _stacks_in(outside, ""):
        notes.append(f"blocks in neither tower count as the projector: {', '.join(strays)}")
    return [f"Layers: {note}. If that is wrong, place them with --layer_rules." for note in notes]


def _find_towers(model: nn.Module) -> dict[str, tuple[str, list[str]]]:
    """The path of each tower, with the paths of its lists of blocks. Vision comes first: it may lie inside language."""
    modules = dict(model.named_modules())
    towers = {}
    root = _find_root(modules, _VISION_NAMES, (nn.Conv2d, nn.Conv3d))
    if root:
        towers["vision"] = root, _stacks_in(modules, root)
        modules = {path: module for path, module in modules.items() if not is_inside(path, root)}
    root = _find_root(modules, _LANGUAGE_NAMES, (nn.Embedding,))
    if root is not None:
        towers["language"] = root, _stacks_in(modules, root)
    return towers


def _find_root(modules: dict[str, nn.Module], names: Iterable[str], input_layers: tuple[type, ...]) -> str | None:
    """The outermost module with one of `names`, or else the only one that joins blocks to a layer of that kind."""
    named = [path for path in modules if path.rpartition(".")[2] in names and _stacks_in(modules, path)]
    if named:
        return min(named, key=lambda path: path.count("."))
    inputs = [path for path, module in modules.items() if isinstance(module, input_layers)]
    holders = {_common_path(stack, inputs) for stack in _stacks_in(modules, "") if inputs}
    innermost = [path for path in holders if not any(other != path and is_inside(other, path) for other in holders)]
    return innermost[0] if len(innermost) == 1 else None


def _common_path(path: str, others: list[str]) -> str:
    """The innermost module around `path` that also holds one of `others`."""
    while not any(is_inside(other, path) for other in others):
        path = path.rpartition(".")[0]
    return path


def _stacks_in(modules: dict[str, nn.Module], root: str) -> list[str]:
    """The lists of blocks under `root`. Where transformers marks some as blocks, only those."""
    parts = [(path, part) for path, part in modules.items() if is_inside(path, root) and not _PROJECTOR.search(path)]
    marked = [
        (path, part) for path, part in parts if all(isinstance(c, GradientCheckpointingLayer) for c in part.children())
    ]
    return find_stacks(marked) or find_stacks(parts)


def _spots_by_structure(model: nn.Module) -> dict[str, _Spot]:
    towers = _find_towers(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    spots: dict[str, _Spot] = {}
    for tower, (root, stacks) in towers.items():
        names = [name for name in parameters if is_inside(name, root) and name not in spots]
        spots |= _spots_in_tower(model, tower, stacks, names)
    if "language" in towers:
        head = getattr(model, "get_output_embeddings", lambda: None)()
        heads = [path for path, module in model.named_modules() if module is head or path.endswith("lm_head")]
        spots |= {name: ("language", _AFTER) for name in parameters if any(is_inside(name, path) for path in heads)}

    # A tensor with several names, such as a tied head, sits where it is first used.
    by_tensor: dict[nn.Parameter, _Spot] = {}
    for name, (tower, depth) in spots.items():
        if depth == 0 or parameters[name] not in by_tensor:
            by_tensor[parameters[name]] = tower, depth
    return {name: by_tensor.get(parameter, _NEITHER) for name, parameter in model.named_parameters()}


def _spots_in_tower(model: nn.Module, tower: str, stacks: list[str], names: list[str]) -> dict[str, _Spot]:
    """Several stacks, such as T5's two, count as one long one. What lies between them joins the block beside it."""
    blocks, spots, reached = blocks_of(model, stacks), dict[str, _Spot](), 0
    for name in names:
        parent = _common_path(name, stacks)
        rest = name.removeprefix(parent).lstrip(".")
        if parent in stacks:
            reached = blocks.index(f"{parent}.{rest.partition('.')[0]}") + 1
            spots[name] = tower, reached
            continue
        near = [depth for depth, block in enumerate(blocks, 1) if is_inside(block, parent)]
        if _PROJECTOR.search(rest):
            spots[name] = _NEITHER
        elif _RUNS_LAST.search(rest) or (reached >= near[0] and not _RUNS_FIRST.search(rest)):
            spots[name] = tower, _AFTER if near[-1] == len(blocks) else near[-1]
        else:
            spots[name] = tower, 0 if near[0] == 1 else near[0]
    return spots


def _apply_rules(found: dict[str, _Spot], rules: list[dict[str, Any]]) -> dict[str, _Spot]:
    names = list(found)
    spots: dict[str, _Spot] = {}
    for number, rule in enumerate(rules, 1):
        label = f"Rule {number} of --layer_rules, {rule},"
        if problem := _rule_problem(rule):
            raise UsageError(f"{label} {problem}. A rule looks like {_RULE_EXAMPLE}.")
        words = re.escape(rule["match"]).replace(r"\*", "[^.]*").replace(r"\{block\}", r"(\d+)")
        pattern = re.compile(rf"(?:^|\.){words}(?:\.|$)")
        matches = {name: match for name in names if (match := pattern.search(name))}
        if not matches:
            raise UsageError(
                f"{label} matches no parameter. Correct or remove it. Names here look like {names[len(names) // 2]}, "
                "and a tied weight has only its first name."
            )
        if matches.keys() <= spots.keys():
            raise UsageError(f"{label} matches only what earlier rules placed. Move it up, or remove it.")
        tower = None if rule["tower"] == "projector" else rule["tower"]
        position = rule.get("position", "before")
        blocks = _count_blocks(found | spots, tower)
        if isinstance(position, int) and 0 < blocks <= position:
            raise UsageError(f"{label} is out of range: the {tower} tower has blocks 0 to {blocks - 1}.")
        depth = position + 1 if isinstance(position, int) else {"before": 0, "after": _AFTER}[position]
        for name, match in matches.items():
            spots.setdefault(name, (tower, int(match[1]) + 1 if pattern.groups else depth))
    return found | spots


def _count_blocks(spots: dict[str, _Spot], tower: str | None) -> int:
    return max((depth for owner, depth in spots.values() if owner == tower and depth != _AFTER), default=0)


def _rule_problem(rule: Any) -> str | None:
    if not isinstance(rule, dict) or not isinstance(rule.get("match"), str):
        return "needs `match`, a part of a parameter's name"
    if unknown := rule.keys() - {"match", "tower", "position"}:
        return f"has the unknown key {unknown.pop()}"
    if rule.get("tower") not in ("vision", "language", "projector"):
        return "needs `tower`: vision, language or projector"
    given = rule["match"].count("{block}") + ("position" in rule)
    if rule["tower"] == "projector":
        return "gives a depth, but the projector has none" if given else None
    if given != 1:
        return "needs either `position` or one {block} in `match`"
    position = rule.get("position", 0)
    if position not in ("before", "after") and not (type(position) is int and position >= 0):
        return "needs a `position` of before, after, or a block's number from 0"
    return None
