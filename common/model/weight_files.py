"""Makes sure that a base model is read whole: no adapter, head or scale in its files passes unnoticed."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import PartialState
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from common.base import UsageError
from common.base.console import say
from common.base.hub import Source

# Constants that older versions saved, and the scales of quantised activations. Unpacked weights need neither.
_NO_EFFECT = re.compile(
    r"(masked_bias|\.(attn|attention)\.bias|causal_mask|inv_freq|_cached|position_ids|_extra_state"
    r"|\.(input|activation|[qkv]|kv)_scale)$"
)
_HEAD = r"(lm_head|embed_out)\.weight$"
_EMBEDDINGS = r"(embed_tokens|embed_in|wte|embeddings?)\.weight$"


def refuse_adapter(source: Source) -> None:
    """transformers would apply an adapter while it loads, even to weights that it is merged into."""
    if not source.file("adapter_config.json"):
        return
    if source.file("config.json"):
        raise UsageError(
            f"{source} holds both a model and an adapter_config.json, and nothing says whether the adapter is merged. "
            "If it is, give a folder without the adapter_* files. If not, merge it with peft's merge_and_unload(), "
            "and save the result in a new folder."
        )
    base = source.json("adapter_config.json").get("base_model_name_or_path") or "its base"
    raise UsageError(
        f"{source} is an adapter for {base} (see its adapter_config.json), not a model. Give the merged model: "
        f"peft.AutoPeftModelForCausalLM.from_pretrained({source.name!r}).merge_and_unload().save_pretrained(FOLDER)."
    )


@functools.lru_cache(maxsize=2)  # the planner asks many times
def has_own_head(source: Source, download: bool) -> bool:
    """Whether the files hold a head that differs from the embeddings. transformers unties it, whatever the config."""
    heads = _mapped(source, _HEAD, download).values()
    tables = _mapped(source, _EMBEDDINGS, download).values() if heads else ()
    alike = [head.equal(table) for head in heads for table in tables if head.shape == table.shape]
    return bool(alike) and not any(alike)


def spare_tensors(model: Any, source: Source) -> dict[str, torch.Tensor]:
    """Parts of the model that transformers leaves in the files on purpose, such as Qwen3.5's draft head."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or []
    own = list(model.state_dict())
    patterns = [pattern for pattern in patterns if not any(re.search(pattern, name) for name in own)]
    spare = _mapped(source, "|".join(patterns)) if patterns else {}
    if not any(key.endswith(".weight") for key in spare):  # just an old version's buffers
        return {}
    keeps_its_name = revert_weight_conversion(model, dict(spare)).keys() == spare.keys()  # as `save_pretrained` would
    return spare if keeps_its_name else {}


def _mapped(source: Source, pattern: str, download: bool = True) -> dict[str, torch.Tensor]:
    """The tensors whose names match, mapped from their files."""
    shards = source.json("model.safetensors.index.json", download).get("weight_map", {})
    names = {name for key, name in shards.items() if re.search(pattern, key)}
    if source.file("model.safetensors", download):  # transformers prefers it to shards that lie beside it
        names = {"model.safetensors"}
    tensors: dict[str, Any] = {}
    try:
        for path in filter(None, (source.file(name, download) for name in sorted(names))):
            with safe_open(path, "pt") as file:
                keys = file.keys()
                tensors |= {key: file.get_tensor(key) for key in keys if re.search(pattern, key)}
    except (OSError, SafetensorError) as error:
        raise source.not_loaded(error) from error
    return tensors


def needs_fp32(model: Any) -> dict[str, nn.Parameter]:
    """The parameters that transformers holds in fp32 at any precision, such as those of some routers."""
    pattern = "|".join(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return {name: parameter for name, parameter in model.named_parameters() if pattern and re.search(pattern, name)}


def as_buffers(model: nn.Module, names: Iterable[str]) -> None:
    """Make buffers of those of `names` that are parameters and need fp32. A buffer keeps its dtype throughout."""
    for name in sorted(needs_fp32(model).keys() & names):
        path, _, key = name.rpartition(".")
        module, value = model.get_submodule(path), model.get_parameter(name).detach()
        delattr(module, key)
        module.register_buffer(key, value)


def refuse_unread(model: PreTrainedModel, unused: set[str], source: str) -> None:
    buffers = dict(model.named_buffers())  # those that are not saved are computed from the config
    if model.get_output_embeddings() is None:  # a fork's classifier has no use for the language model's head
        unused = {name for name in unused if not re.search(_HEAD, name)}
    if not (unread := sorted(name for name in unused if name not in buffers and not _NO_EFFECT.search(name))):
        return
    remedy = "Check that config.json belongs to these weights. To do without them, load the model and save it again."
    if any("scale" in name for name in unread):
        remedy = "These are the scales of quantised weights. Give the unquantised model."
    raise UsageError(f"The files of {source} hold {_some(unread)}, which {type(model).__name__} would ignore. {remedy}")


def new_weights(model: PreTrainedModel, missing: set[str], unused: set[str], source: str) -> list[str]:
    """The head or projections that the files lack. A model whose towers would start from random weights is refused."""
    if not (absent := [name for name, _ in model.named_parameters() if name in missing]):
        return []
    in_towers = _tower_parameters(model)
    if essential := [name for name in absent if model.get_parameter(name) in in_towers and ".pooler." not in name]:
        instead = f" They hold {_some(sorted(unused))}, for which it has no place." if unused else ""
        raise UsageError(
            f"The files of {source} lack {len(essential)} of the weights of {type(model).__name__}, which would start "
            f"from random values: {_some(essential)}.{instead} Check that config.json belongs to these weights."
        )
    if PartialState().is_main_process:
        say(f"notice: the files of {source} lack {_some(absent)}, so these weights start from scratch.")
    return [name for name in absent if ".pooler." not in name]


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
