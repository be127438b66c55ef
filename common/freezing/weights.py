"""Moves a model's weights between their frozen form and the form in which they train."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from common.args import TrainingArguments
from common.base import RunError
from common.base.devices import flush_allocator, keep_heap, named_device
from common.base.distributed import sum_over_ranks

from .gradient_sum import GradientSum
from .layers import parameter_aliases, replace_parameter
from .policy import StoragePolicy
from .sharding import local_part, shard_model, watch_use
from .storage import PackedWeight, require_finite, round_into


class Weights:
    """Puts a host model on its device, all frozen, and gives fp32 masters to the parameters that are activated.

    The model computes with its stored weights. The optimizer updates `masters`, and `write_back` rounds them
    into the model. An fp32 weight on the compute device is its own master, and so is any matrix under Adafactor.
    Under --fsdp, masters and gradients are this process's shard, as plain tensors.

    `blocks` name the units of sharding. `linear_layers` hold the weights that --frozen_dtype packs.
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        accelerator: Accelerator,
        blocks: Iterable[str],
        linear_layers: dict[str, list[str]] | None = None,
    ) -> None:
        self.model = model
        self.masters: dict[str, torch.Tensor] = {}
        self.policy = StoragePolicy(args)
        self.device = torch.empty(0, device=accelerator.device).device  # with its index, as tensors report it
        self.master_device = named_device(self.policy.secondary_device, "secondary_device", self.device)
        self.seed, self._processes = args.seed, accelerator.num_processes
        self.gradients: dict[str, GradientSum] = {}  # of the active parameters, until they are reduced
        self._hooks: dict[str, torch.utils.hooks.RemovableHandle] = {}
        self._packed: dict[str, PackedWeight] = {}
        self.step = 0

        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.policy.dtype)  # adapters that were added after loading
        if args.fsdp:
            shard_model(model, map(model.get_submodule, blocks), self.device, self.policy.compute_dtype)
            watch_use(model, self._note_use)
        model.requires_grad_(False).train()
        self.parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
        self.aliases = parameter_aliases(model)
        self._packable = self.policy.packable(linear_layers or {})
        if not args.fsdp:
            self._place()
        for module in model.modules():
            if isinstance(module, nn.Embedding) and self.policy.lean_embeddings:
                module.sparse = True
        flush_allocator(self.device)  # what loading left behind
        if self.device.type == "cpu":
            keep_heap()

    def activate(self, names: Iterable[str]) -> None:
        """Train exactly the parameters `names`. Those that are active already keep their masters."""
        wanted = set(names)
        self._require_agreement(wanted)
        self.reshard()
        for name in [name for name in self.masters if name not in wanted]:
            self._hooks.pop(name).remove()
            del self.masters[name], self.gradients[name]
            self.parameters[name].requires_grad_(False)
            if name in self._packable:
                self._pack(name, self.parameters[name], seed=f"{self.seed}/{self.step}/{name}")
        if self.policy.flushes:
            flush_allocator(self.device)
        for name in wanted - self.masters.keys():
            if name in self._packable:
                self._install(name, nn.Parameter(self._packed.pop(name).precise.to(self.device, self.policy.dtype)))
            parameter = self.parameters[name].requires_grad_(True)
            master = local_part(parameter)
            self.masters[name] = master.float().to(self.master_device) if self._has_master(name) else master
            self.masters[name].grad_dtype = torch.float32
            self.gradients[name] = GradientSum(master.shape, self.device)
            if self.policy.lean_embeddings:
                parameter.gradient_sum = self.gradients[name]  # type: ignore[attr-defined]  # for the head; see head.py
            self._hooks[name] = parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: self._collect(name, parameter)  # type: ignore[misc]
            )
        self.masters = {name: self.masters[name] for name in self.parameters if name in wanted}

    def write_back(self, step: int) -> None:
        """Round the masters into the model without bias, and free the gradients. Call it after each update."""
        self.step = step
        self.reshard()
        for name, master in self.masters.items():
            master.grad = None
            if self._has_master(name):
                round_into(self.stored(name), master, f"{self.seed}/{step}/{name}")

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The masters and, since no model file holds them when they are sharded, this process's weights."""
        state = {f"master/{name}": master for name, master in self.masters.items()}
        return state | {f"weight/{name}": self.stored(name) for name in self.parameters if self.policy.sharded}

    def held_bytes(self) -> int:
        """Of this process's weights and masters, on any device."""
        tensors = [self.stored(name) for name in self.parameters]
        tensors += [part for packed in self._packed.values() if self.policy.quantised for part in packed.on_device]
        tensors += [master for name, master in self.masters.items() if self._has_master(name)]
        return sum(tensor.nbytes for tensor in tensors)

    @contextlib.contextmanager
    def unquantised(self) -> Iterator[None]:
        """Compute with the precise copies, which pass through the device one at a time."""
        try:
            for name, packed in self._packed.items():
                self._install(name, packed.as_weight(precise=True))
            yield
        finally:
            for name, packed in self._packed.items():
                self._install(name, packed.as_weight())

    def stored(self, name: str) -> torch.Tensor:
        """This process's part of a weight, as it would be exported."""
        return self._packed[name].precise if name in self._packed else local_part(self.parameters[name])

    def store(self, name: str, value: torch.Tensor, seed: str) -> None:
        """Overwrite this process's part of a weight. `seed` fixes the rounding."""
        round_into(self.stored(name), value, seed)
        if name in self._packed:
            self._pack(name, self.stored(name), seed=None)

    def whole(self, name: str) -> torch.Tensor:
        """A whole weight on the host, in the export's dtype. Under --fsdp, every process must ask."""
        parameter = self.parameters[name]
        whole = parameter.detach().full_tensor() if isinstance(parameter, DTensor) else self.stored(name)  # type: ignore[attr-defined]
        return whole.to("cpu", self.policy.dtype)

    def reshard(self) -> None:
        """Under --fsdp, drop the gathered copy that a forward pass without a backward pass leaves behind."""
        for module in self.model.modules() if self.policy.sharded else ():
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]

    def _place(self) -> None:
        sharers = Counter(parameter.data_ptr() for parameter in self.parameters.values())  # untied, yet saved as one
        for name in self.parameters:
            parameter = self.parameters[name]
            if name in self._packable:
                self._pack(name, parameter, seed=None)
                require_finite(name, self._packed[name].precise)
            else:
                copy = sharers[parameter.data_ptr()] > 1 or not _owns_its_memory(parameter)
                parameter.data = parameter.data.to(self.device, copy=copy, memory_format=torch.contiguous_format)
        for module in self.model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(self.device, copy=True))

    def _pack(self, name: str, weight: torch.Tensor, seed: str | None) -> None:
        self._packed[name] = PackedWeight(weight.detach(), self.policy.frozen, self.policy.dtype, self.device, seed)
        self._install(name, self._packed[name].as_weight())

    def _install(self, name: str, parameter: torch.Tensor) -> None:
        self.parameters[name] = parameter
        replace_parameter(self.model, self.aliases[name], parameter)

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        """Accumulate in fp32, whatever the weight's dtype."""
        if parameter.grad is None:
            return
        gradient, parameter.grad = local_part(parameter.grad), None
        if isinstance(parameter, DTensor):
            gradient = gradient.float() * self._processes  # FSDP takes the mean; the loss is divided already
        else:
            self._note_use(name)
        self.gradients[name].add(gradient)

    def _note_use(self, name: str) -> None:
        self.gradients[name].reached = True

    def _has_master(self, name: str) -> bool:
        return self.policy.needs_master(self.parameters[name].shape, self.master_device != self.device)

    def _require_agreement(self, names: set[str]) -> None:
        checksum = zlib.crc32(" ".join(sorted(names)).encode())
        if sum_over_ranks(checksum) != [checksum * self._processes]:
            raise RunError("The processes chose different parameters to train. Draw from the seed and the step alone.")


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    """False for a view of a mapped file, whose storage cannot be resized, and for a part of a fused weight."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
