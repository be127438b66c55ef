"""A checkpoint's training state, as safetensors. torch.distributed.checkpoint is not used: its index is a pickle.

Keys are `master/NAME`, `optimizer/NAME/KEY`, `ema/NAME` and, when sharded, `weight/NAME` and `buffer/NAME`.
A replicated run writes one file. A sharded run writes one for each rank, and a tensor is the concatenation
of its parts along the first dimension, unless it is a scalar or Adafactor's moment of a matrix's columns.
"""

from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import save_file

from common.ema import Ema
from common.freezing import Weights
from common.freezing.sharding import own_part
from common.optim import RotatingOptimizer
from common.run.export import refuse_non_finite, saved_buffers

from . import migration

_FOLDER = "training_state"


def save_training_state(folder: Path, weights: Weights, optimizer: RotatingOptimizer, ema: Ema) -> None:
    sharded, rank = weights.policy.sharded, PartialState().process_index
    if rank and not sharded:
        return
    tensors = weights.state_dict() | {f"ema/{name}": shadow for name, shadow in ema.state_dict()["shadows"].items()}
    for name, state in optimizer.named_states().items():
        for key, value in state.items():
            if value is not None:  # a Python number is saved in 64 bits, which no state tensor has
                tensors[f"optimizer/{name}/{key}"] = value if torch.is_tensor(value) else torch.tensor(np.array(value))
    # safetensors refuses tensors that share memory, as a master and its weight, or 8-bit Adam's code books, do.
    seen: set[int] = set()
    for key, tensor in tensors.items():
        if weights.policy.offloads_active and key.startswith("master/") and not tensor.is_cpu:
            tensor = weights.host.copy(tensor)  # of --gpu_blocks, for which RAM may have no room
        tensor = tensor.cpu().contiguous()
        tensors[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    refuse_non_finite(tensors)
    if sharded and not rank:
        tensors |= {f"buffer/{name}": buffer.clone() for name, buffer in saved_buffers(weights.model).items()}
    (folder / _FOLDER).mkdir(exist_ok=True)
    save_file(tensors, folder / _FOLDER / f"rank-{rank:05d}.safetensors")


class StateFiles:
    def __init__(self, folder: Path) -> None:
        self.files = [safe_open(path, "pt") for path in sorted((folder / _FOLDER).glob("rank-*.safetensors"))]
        self.keys = [set(file.keys()) for file in self.files]

    def names(self, kind: str) -> list[str]:
        return sorted(
            {key.removeprefix(f"{kind}/") for keys in self.keys for key in keys if key.startswith(f"{kind}/")}
        )

    def whole(self, key: str) -> torch.Tensor:
        parts = [file.get_tensor(key) for file, keys in zip(self.files, self.keys, strict=True) if key in keys]
        return parts[0].clone() if _is_replicated(key, parts[0]) else torch.cat(parts)


def load_training_state(folder: Path, weights: Weights, optimizer: RotatingOptimizer, ema: Ema, counts: dict) -> None:
    """Restore the active set and all state. `counts` is the part of the EMA's state that the manifest holds."""
    files, process = StateFiles(folder), PartialState()
    same_layout = len(files.files) == (process.num_processes if weights.policy.sharded else 1)
    own = process.process_index if weights.policy.sharded and same_layout else 0

    def read(key: str, name: str) -> torch.Tensor:
        if name in weights.trained_rows and not key.startswith("weight/"):
            rows, parameter, whole = weights.trained_rows[name], weights.parameters[name], files.whole(key)
            is_own = torch.isin(torch.tensor(rows), own_part(torch.arange(len(parameter)), parameter))
            return whole if _is_replicated(key, whole) else migration.only_rows(whole, rows)[is_own]
        if same_layout:
            return files.files[own].get_tensor(key)
        whole = files.whole(key)
        return whole if _is_replicated(key, whole) else own_part(whole, weights.parameters[name]).clone()

    def parameters(kind: str) -> list[str]:
        """A frozen weight that is now a buffer, or under an adapter, is as the base has it."""
        return [name for name in files.names(kind) if name in weights.parameters]

    weights.drop_copies()
    for name in parameters("weight"):
        weights.store(name, read(f"weight/{name}", name), seed="")
    for name in files.names("buffer"):
        weights.model.get_buffer(name).copy_(files.whole(f"buffer/{name}"))
    shadows = {name: read(f"ema/{name}", name) for name in parameters("ema")}
    ema.load_state_dict(
        counts | {"shadows": shadows, "updated_at": {name: counts["updated_at"][name] for name in shadows}}
    )
    weights.activate(parameters("master"))
    for name, master in weights.masters.items():
        master.copy_(read(f"master/{name}", name).to(master.device))

    states: dict[str, dict] = {}
    for entry in files.names("optimizer"):
        name, _, key = entry.rpartition("/")
        if name in weights.trained_rows and migration.is_in_8_bits(name, files.keys[0]):
            continue
        if weights.trainable_part(name).numel() or weights.policy.factored:  # Adam skips an empty shard
            value = read(f"optimizer/{entry}", name).clone()
            states.setdefault(name, {})[key] = value.item() if value.itemsize == 8 and not value.ndim else value
    optimizer.load_named_states(states, weights)


def _is_replicated(key: str, value: torch.Tensor) -> bool:
    """Whether every shard of a parameter has this same optimizer state, and not just a part of it."""
    return value.ndim == 0 or (value.ndim == 1 and key.endswith("exp_avg_sq_col"))
