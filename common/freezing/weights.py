"""Moves a model's weights between their frozen form and the form in which they train."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from common.args.flags import TrainingArguments
from common.base.devices import flush_allocator, keep_heap, named_device
from common.base.distributed import sum_over_ranks
from common.base.errors import RunError

from .sharding import local_part, shard_model, watch_use
from .storage import FLOAT_DTYPES, PackedWeight, frozen_dtype, packs, parameter_dtype, require_finite, round_into


class Weights:
    """Puts a host model on its device, all frozen, and gives fp32 masters to the parameters that are activated.

    The model computes with its stored weights. The optimizer updates `masters`, and `write_back` rounds them
    into the model. An fp32 weight on the compute device is its own master. Under --fsdp, masters and
    gradients are this process's shard, as plain tensors.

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
        self._args, self._processes = args, accelerator.num_processes
        self._device = torch.empty(0, device=accelerator.device).device  # with its index, as tensors report it
        self._dtype = parameter_dtype(args)
        self._master_device = named_device(getattr(args, "secondary_device", None), "secondary_device", self._device)
        self._gradients: dict[str, torch.Tensor] = {}  # fp32, on the compute device, until they are reduced
        self._used: set[str] = set()  # got a gradient from this process's rows
        self._hooks: dict[str, torch.utils.hooks.RemovableHandle] = {}
        self._packed: dict[str, PackedWeight] = {}
        self._step = 0

        for parameter in model.parameters():
            parameter.data = parameter.data.to(self._dtype)  # adapters that were added after loading
        if args.fsdp:
            in_compute_dtype = self._dtype == FLOAT_DTYPES[str(args.mixed_precision)]
            shard_model(
                model, map(model.get_submodule, blocks), self._device, None if in_compute_dtype else torch.float32
            )
            watch_use(model, self._used.add)
        model.requires_grad_(False).train()
        self._parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
        linear = {name for names in (linear_layers or {}).values() for name in names} if packs(args) else set()
        self._packable = {name for name in linear if not name.endswith("bias")}
        self._aliases: dict[str, list[str]] = {name: [] for name in self._parameters}
        first_names = {id(parameter): name for name, parameter in self._parameters.items()}
        for alias, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[first_names[id(parameter)]].append(alias)
        if not args.fsdp:
            self._place()
        flush_allocator(self._device)  # what loading left behind
        if self._device.type == "cpu":
            keep_heap()

    def activate(self, names: Iterable[str]) -> None:
        """Train exactly the parameters `names`. Those that are active already keep their masters."""
        wanted = set(names)
        self._require_agreement(wanted)
        self._reshard()
        for name in [name for name in self.masters if name not in wanted]:
            self._hooks.pop(name).remove()
            del self.masters[name]
            self._parameters[name].requires_grad_(False)
            if name in self._packable:
                self._pack(name, self._parameters[name], seed=f"{self._args.seed}/{self._step}/{name}")
        if getattr(self._args, "flush_allocator", False):
            flush_allocator(self._device)
        for name in wanted - self.masters.keys():
            if name in self._packable:
                self._install(name, nn.Parameter(self._packed.pop(name).precise.to(self._device, self._dtype)))
            parameter = self._parameters[name].requires_grad_(True)
            self.masters[name] = local_part(parameter).float().to(self._master_device)
            self._hooks[name] = parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: self._collect(name, parameter)  # type: ignore[misc]
            )
        self.masters = {name: self.masters[name] for name in self._parameters if name in wanted}

    def write_back(self, step: int) -> None:
        """Round the masters into the model without bias, and free the gradients. Call it after each update."""
        self._step = step
        self._reshard()
        for name, master in self.masters.items():
            master.grad = None
            if not self._is_own_master(name):
                round_into(self._stored(name), master, f"{self._args.seed}/{step}/{name}")

    def _is_own_master(self, name: str) -> bool:
        parameter = self._parameters[name]
        return parameter.dtype == torch.float32 and parameter.device == self._master_device

    @contextlib.contextmanager
    def _unquantised(self) -> Iterator[None]:
        """Compute with the precise copies, which pass through the device one at a time."""
        try:
            for name, packed in self._packed.items():
                self._install(name, packed.as_weight(precise=True))
            yield
        finally:
            for name, packed in self._packed.items():
                self._install(name, packed.as_weight())

    def _stored(self, name: str) -> torch.Tensor:
        """This process's part of a weight, as it would be exported."""
        return self._packed[name].precise if name in self._packed else local_part(self._parameters[name])

    def _store(self, name: str, value: torch.Tensor, seed: str) -> None:
        round_into(self._stored(name), value, seed)
        if name in self._packed:
            self._pack(name, self._stored(name), seed=None)

    def _whole(self, name: str) -> torch.Tensor:
        """A whole weight on the host, in the export's dtype. Under --fsdp, every process must ask."""
        parameter = self._parameters[name]
        whole = parameter.detach().full_tensor() if isinstance(parameter, DTensor) else self._stored(name)  # type: ignore[attr-defined]
        return whole.to("cpu", self._dtype)

    def _reshard(self) -> None:
        """Drop the gathered copy that a forward pass without a backward pass leaves behind."""
        for module in self.model.modules() if self._args.fsdp else ():
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]

    def _place(self) -> None:
        sharers = Counter(parameter.data_ptr() for parameter in self._parameters.values())  # untied, yet saved as one
        for name in self._parameters:
            parameter = self._parameters[name]
            if name in self._packable:
                self._pack(name, parameter, seed=None)
                require_finite(name, self._packed[name].precise)
            else:
                copy = sharers[parameter.data_ptr()] > 1 or not _owns_its_memory(parameter)
                parameter.data = parameter.data.to(self._device, copy=copy, memory_format=torch.contiguous_format)
        for module in self.model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(self._device, copy=True))

    def _pack(self, name: str, weight: torch.Tensor, seed: str | None) -> None:
        self._packed[name] = PackedWeight(weight.detach(), frozen_dtype(self._args), self._dtype, self._device, seed)
        self._install(name, self._packed[name].as_weight())

    def _install(self, name: str, parameter: torch.Tensor) -> None:
        self._parameters[name] = parameter
        for alias in self._aliases[name]:
            module, _, key = alias.rpartition(".")
            self.model.get_submodule(module)._parameters[key] = parameter  # type: ignore[assignment]

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        """Accumulate in fp32, whatever the weight's dtype."""
        if parameter.grad is None:
            return
        gradient, parameter.grad = local_part(parameter.grad), None
        if isinstance(parameter, DTensor):
            gradient = gradient.float() * self._processes  # FSDP takes the mean; the loss is divided already
        else:
            self._used.add(name)
        if name in self._gradients:
            self._gradients[name].add_(gradient)
        else:
            self._gradients[name] = gradient.float()

    def _require_agreement(self, names: set[str]) -> None:
        checksum = zlib.crc32(" ".join(sorted(names)).encode())
        if sum_over_ranks(checksum) != [checksum * self._processes]:
            raise RunError("The processes chose different parameters to train. Draw from the seed and the step alone.")


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    """False for a view of a mapped file, whose storage cannot be resized, and for a part of a fused weight."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
