"""Judges the weights that a model's files lack, which transformers fills with random values."""

from accelerate import PartialState
from torch import nn
from transformers import PreTrainedModel

from common.base import UsageError


def require_weights(model: PreTrainedModel, missing: set[str], unused: set[str], source: str) -> None:
    """Refuse a model whose towers would start from random weights. A head, pooler or projection may be new."""
    absent = [name for name, _ in model.named_parameters() if name in missing]
    if not absent:
        if left_out := sorted(name for name in unused if name.endswith(".weight")):
            PartialState().print(
                f"warning: {type(model).__name__} has no place for {_some(left_out)} in the files of {source}, "
                "so the export will lack them. Check that config.json belongs to these weights."
            )
        return
    in_towers = _tower_parameters(model)
    if essential := [name for name in absent if model.get_parameter(name) in in_towers and ".pooler." not in name]:
        instead = f" They hold {_some(sorted(unused))}, for which it has no place." if unused else ""
        raise UsageError(
            f"The files of {source} lack {len(essential)} of the weights of {type(model).__name__}, which would start "
            f"from random values: {_some(essential)}.{instead} Check that config.json belongs to these weights."
        )
    PartialState().print(f"notice: the files of {source} lack {_some(absent)}, so these weights start from scratch.")


def _tower_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """A tower is the innermost model around a list of blocks. The output head does not count."""
    models = {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}
    parameters: set[nn.Parameter] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            while name not in models:
                name = name.rpartition(".")[0]
            parameters.update(models[name].parameters())
    if (head := model.get_output_embeddings()) is not None:
        parameters -= set(head.parameters()) - set(model.get_input_embeddings().parameters())
    return parameters


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
