"""A checkpoint's training state, as safetensors. torch.distributed.checkpoint is not used: its index is a pickle.

Keys are `master/NAME`, `optimizer/NAME/KEY`, `ema/NAME` and, when sharded, `weight/NAME` and `buffer/NAME`.
A replicated run writes one file. A sharded run writes one for each process, and a tensor is the concatenation
of its parts along the first dimension.
"""

from pathlib import Path

import torch
from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import save_file

from common.ema import Ema
from common.freezing.sharding import own_part
from common.freezing.weights import Weights
from common.optim.optimizer import follow_active, moved_state, named_states
from common.run.export import refuse_non_finite, saved_buffers

_FOLDER = "training_state"


def save_training_state(folder: Path, weights: Weights, optimizer: torch.optim.Optimizer, ema: Ema) -> None:
    sharded, rank = weights._args.fsdp, PartialState().process_index
    if rank and not sharded:
        return
    tensors = {f"master/{name}": master for name, master in weights.masters.items()}
    tensors |= {f"ema/{name}": ema._shadows[name] for name in ema._updated_at}
    for name, state in named_states(optimizer).items():
        tensors |= {f"optimizer/{name}/{key}": torch.as_tensor(value) for key, value in state.items()}
    if sharded:
        tensors |= {f"weight/{name}": weights._stored(name) for name in weights._parameters}
    # safetensors refuses tensors that share memory, as a master and its weight, or 8-bit Adam's code books, do.
    seen: set[int] = set()
    for key, tensor in tensors.items():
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
        return sorted(key.removeprefix(f"{kind}/") for key in self.keys[0] if key.startswith(f"{kind}/"))

    def whole(self, key: str) -> torch.Tensor:
        parts = [file.get_tensor(key) for file, keys in zip(self.files, self.keys, strict=True) if key in keys]
        return torch.cat(parts) if parts[0].ndim else parts[0].clone()


def load_training_state(folder: Path, weights: Weights, optimizer: torch.optim.Optimizer, ema: Ema) -> None:
    """Restore the active set and all state. `ema` must know already which shadows have moved."""
    files, process = StateFiles(folder), PartialState()
    sharded = weights._args.fsdp
    same_layout = len(files.files) == (process.num_processes if sharded else 1)
    own = process.process_index if sharded and same_layout else 0

    def read(key: str, name: str) -> torch.Tensor:
        if same_layout:
            return files.files[own].get_tensor(key).clone()
        whole = files.whole(key)
        return own_part(whole, weights._parameters[name]).clone() if whole.ndim else whole

    weights._reshard()
    for name in files.names("weight"):
        weights._store(name, read(f"weight/{name}", name), seed="")
    for name in files.names("buffer"):
        weights.model.get_buffer(name).copy_(files.whole(f"buffer/{name}"))
    for name in ema._shadows:
        ema._shadows[name].copy_(read(f"ema/{name}", name) if name in ema._updated_at else weights._stored(name))
    weights.activate(files.names("master"))
    for name, master in weights.masters.items():
        master.copy_(read(f"master/{name}", name).to(master.device))

    states: dict[str, dict] = {}
    for entry in files.names("optimizer"):
        name, _, key = entry.rpartition("/")
        if weights._stored(name).numel():  # a shard can be empty
            value = read(f"optimizer/{entry}", name)
            states.setdefault(name, {})[key] = int(value) if value.dtype == torch.int64 else value
    if getattr(weights._args, "optimizer_state", None) == "keep":
        states = {name: moved_state(state, weights._master_device, optimizer) for name, state in states.items()}
    for group in optimizer.param_groups:
        group["active"], group["params"] = [], []
    optimizer.parked_state.update(states)  # type: ignore[attr-defined]
    follow_active(optimizer, weights)
