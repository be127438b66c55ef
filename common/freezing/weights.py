"""Moves a model's weights between their frozen form and the form in which they train."""

import contextlib
import functools
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from common.base import RunError
from common.base.devices import named_device

from .backend import Backend
from .call_order import CallOrder, MovedGradient, misuse
from .gradient_sum import GradientSum, OffloadedGradientSum
from .layers import head_names, parameter_aliases, replace_parameter
from .policy import StoragePolicy
from .settings import Settings
from .sharding import local_part, own_part, shard_model
from .storage import LazyWeight, QuantisedWeight, lazy_weight, round_into
from .streaming import Streamer


class Weights:
    """Moves a model to its device, all frozen, and gives fp32 masters to the parameters that are activated.

    The model computes with its stored weights. The optimizer updates `masters`, and `write_back` rounds them
    into the model. An fp32 weight on the compute device is its own master, and so is any matrix under Adafactor.
    Under --fsdp, masters and gradients are this rank's shard, as plain tensors.

    A weight that is packed or offloaded is in `stored_weights`, and the model holds a lazy stand-in for it. An int8
    or nf4 weight keeps a precise copy there, since quantising again would lose what it has learned. The weights of
    --gpu_blocks count as offloaded, and differ only in being stored on the device.

    `blocks` name the units of sharding and streaming. `linear_layers` hold the weights that --frozen_dtype packs.
    Of a parameter in `trained_rows` only those rows train, and its master and gradient hold no others.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Settings | Any,
        accelerator: Accelerator,
        blocks: Iterable[str],
        linear_layers: dict[str, list[str]] | None = None,
        trained_rows: dict[str, list[int]] | None = None,
        backend: Backend | None = None,
    ) -> None:
        self._backend = backend = backend or Backend()
        self.model, self.policy = model, StoragePolicy(args)
        self.device = torch.empty(0, device=accelerator.device).device  # with its index, as tensors report it
        self.master_device = named_device(self.policy.secondary_device, "secondary_device", self.device)
        self.seed, self.step, self._ranks = args.seed, 0, accelerator.num_processes
        self.calls = CallOrder()
        self.masters: dict[str, torch.Tensor] = {}
        self.gradients: dict[str, GradientSum] = {}  # of the active parameters, until they are reduced
        self.trained_rows = {name: sorted(rows) for name, rows in (trained_rows or {}).items()}
        self.stored_weights: dict[str, torch.Tensor] = {}
        self.codes: dict[str, QuantisedWeight] = {}
        self.gradient_scale = 1.0  # still to be applied to the masters' gradients
        self._hooks: dict[str, torch.utils.hooks.RemovableHandle] = {}
        self.host, self._ram = (backend.allocator(place, args.output_dir) for place in (args.frozen_device, "cpu"))
        self._scratch = backend.allocator(self.policy.gradient_device, args.output_dir)
        self.uploads, self.downloads = backend.copier(self.device), backend.copier(self.device)

        blocks = list(blocks)
        for parameter in model.parameters():
            if parameter.dtype != self.policy.dtype:  # adapters that were added after loading
                parameter.data = parameter.data.to(self.policy.dtype)
        if args.fsdp:
            shard_model(model, blocks, self.device, self.policy.compute_dtype, self._note_use)
        model.requires_grad_(False).train()
        self.parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
        self.aliases = parameter_aliases(model)
        self._packable = self.policy.packable(linear_layers or {})
        self._offloaded = self.policy.places(model, blocks, linear_layers or {})
        self._storable = self._packable | self._offloaded.keys()
        stored = [name for name in self.parameters if name in self._storable]
        units = [[name for name in stored if name.startswith(f"{block}.")] for block in blocks]
        streamed = [unit for unit in units if not any(map(self._stays_on_device, unit))]
        on_disk = {name for name, place in self._offloaded.items() if place == "disk"}
        self._streamer = Streamer(self.uploads, [*streamed, head_names(model)], on_disk)
        sizes = [[self.parameters[name].numel() for name in unit] for unit in units]
        self._block_size = max(map(sum, sizes), default=0)
        # What transfers may hold of the device besides the blocks: the gradient of the largest weight in one.
        self.transfer_bytes = 4 * max((size for unit in sizes for size in unit), default=0)
        if not args.fsdp:
            self._place()
        for path, module in model.named_modules():
            if isinstance(module, nn.Embedding) and self._has_lean_gradient(f"{path}.weight"):
                module.sparse = True
        backend.flush(self.device)  # what loading left behind

    def activate(self, names: Iterable[str]) -> None:
        """Train exactly the parameters `names`. Those that are active already keep their masters."""
        wanted = set(names)
        self.calls.note("weights.activate")
        if any(self.gradients[name].reached for name in self.masters.keys() - wanted):
            raise misuse("weights.activate was called after backward, and would drop its gradients")
        self._require_agreement(wanted)
        self.drop_copies()
        for name in [name for name in self.masters if name not in wanted]:
            self._hooks.pop(name).remove()
            del self.masters[name], self.gradients[name]
            self.parameters[name].requires_grad_(False)
            if name in self._storable:
                self._freeze(name, self.stored(name), f"{self.seed}/{self.step}/{name}")
        if self.policy.flushes:
            self._backend.flush(self.device)
        for name in wanted - self.masters.keys():
            self._make_trainable(name)
        self.masters = {name: self.masters[name] for name in self.parameters if name in wanted}

    def write_back(self, step: int) -> None:
        """Round the masters into the model without bias, and free the gradients. Call it after each update."""
        self.require_reduced("weights.write_back")
        # Later on, a loop may have its reasons to skip a step.
        if self.calls.awaits_update and self.calls.is_finite and not self.calls.updates:
            raise misuse("No optimizer.step came before weights.write_back (optimizer.zero_grad skips one on purpose)")
        self.calls.note("weights.write_back")
        self.guard_model_gradients(False)
        self.step, self.gradient_scale = step, 1.0
        self.drop_copies()
        for name, master in self.masters.items():
            master.grad = None
            if name in self.trained_rows:
                self._store_rows(name, master, f"{self.seed}/{step}/{name}")
            elif self._has_master(name):
                round_into(self.stored(name), master, f"{self.seed}/{step}/{name}")

    def require_reduced(self, call: str) -> None:
        if any(one.reached for one in self.gradients.values()):
            raise misuse(f"{call} was called with no reduce_gradients since the last backward pass")

    def guard_model_gradients(self, guarded: bool) -> None:
        """While the masters hold the gradients, code that looks for them on the model would silently find none."""
        for name in () if self.policy.sharded else list(self.masters)[:1]:
            self.parameters[name].grad = MovedGradient(self.parameters[name]) if guarded else None

    def set_gradient(self, name: str, gradient: torch.Tensor) -> None:
        """An offloaded gradient stays offloaded until its update, even if its master is on the device."""
        master = self.masters[name]
        waits = self.policy.offloads_active and name in self._offloaded and gradient.device != master.device
        master.grad = lazy_weight(gradient, gradient.dtype, master.device) if waits else gradient.to(master.device)

    def scale_gradients(self, factor: float | torch.Tensor) -> None:
        """Multiply the masters' gradients by `factor`. Offloaded ones change only as the update uploads them."""
        self.calls.note("weights.scale_gradients")
        if self.policy.offloads_active:
            self.gradient_scale *= float(factor)
            return
        for master in self.masters.values():
            if master.grad is not None:
                master.grad.mul_(float(factor))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The masters, and the weights that a checkpoint's model does not hold exactly, or under --fsdp at all."""
        state = {f"master/{name}": master for name, master in self.masters.items()}
        missing = set(self.parameters) if self.policy.sharded else set()
        if self.policy.checkpoint_dtype != self.policy.dtype:
            missing = self.parameters.keys() - (self.masters.keys() - self.trained_rows.keys()) - self._packable
        return state | {f"weight/{name}": self.stored(name) for name in missing}

    def held_bytes(self) -> int:
        """Of this rank's weights and masters, on any device."""
        held = [*map(self.stored, self.parameters), *self.codes.values()]
        held += [master for name, master in self.masters.items() if self._has_master(name)]
        return sum(part.nbytes for part in held)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout and without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training
            self.drop_copies()

    @contextlib.contextmanager
    def unquantised(self) -> Iterator[None]:
        """Compute with the precise copies, which pass through the device as they are needed."""
        try:
            for name in self.codes:
                self._stream(name, self.stored(name))
            yield
        finally:
            self._streamer.drop()
            for name, codes in self.codes.items():
                self._install_lazy(name, self.stored(name), codes.expand)

    def stored(self, name: str) -> torch.Tensor:
        """This rank's part of a weight, wherever it is kept."""
        parameter = self.parameters[name]
        return cast(torch.Tensor, parameter.source) if isinstance(parameter, LazyWeight) else local_part(parameter)

    def trainable_part(self, name: str) -> torch.Tensor:
        """`stored`, or a copy of its `trained_rows`."""
        stored = self.stored(name)
        return stored[self._own_rows(name, stored.device)] if name in self.trained_rows else stored

    def is_shared(self, name: str) -> bool:
        """Whether `stored` is one tensor for all of a machine's ranks, if `host` shares any."""
        return name in self._storable and name not in self.masters

    def store(self, name: str, value: torch.Tensor, seed: str) -> None:
        """Overwrite `stored`, or the `trainable_part` of an active weight, on every rank. `seed` fixes the rounding."""
        self._streamer.drop()
        if name in self.trained_rows and value.shape != self.stored(name).shape:
            self._store_rows(name, value, seed)
        elif self.is_shared(name):
            self._freeze(name, value, seed)
        else:
            round_into(self.stored(name), value, seed, self.device)

    def whole(self, name: str) -> torch.Tensor:
        """A whole weight, wherever it is kept. Under --fsdp, every rank must ask."""
        parameter = self.parameters[name]
        return parameter.detach().full_tensor() if isinstance(parameter, DTensor) else self.stored(name)  # type: ignore[attr-defined]

    def drop_copies(self) -> None:
        """Free the streamed blocks, and the weights that FSDP leaves gathered after a forward pass alone.

        Call it before the weights change.
        """
        self._streamer.drop()
        for module in self.model.modules() if self.policy.sharded else ():
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]

    def _place(self) -> None:
        # Untied weights may have been saved as one tensor.
        sharers = Counter(p.data_ptr() for p in self.parameters.values() if not isinstance(p, LazyWeight))
        for name, parameter in self.parameters.items():
            loaded = self.stored(name)
            if name in self._storable:
                self._take_in(name, loaded)
                continue
            copy = sharers[loaded.data_ptr()] > 1 or not _owns_its_memory(loaded)
            placed = loaded.to(self.device, self.policy.dtype, copy=copy, memory_format=torch.contiguous_format)
            if isinstance(parameter, LazyWeight):
                self._install(name, nn.Parameter(placed, requires_grad=False))
            else:
                parameter.data = placed
        for module in self.model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(self.device, copy=True))

    def _take_in(self, name: str, loaded: torch.Tensor) -> None:
        dtype, place = self.policy.frozen_dtype(name in self._packable), self._offloaded.get(name)
        if self.policy.stays_in_files(name, loaded.dtype, name in self._packable, place) and loaded.is_contiguous():
            stored = loaded
        elif place in ("cpu", "disk") or self.policy.quantised:
            stored = (self._ram if place == "cpu" else self.host).copy(loaded, dtype, shared=True)
        else:
            stored = loaded.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
        self._backend.require_finite(name, stored)
        self.stored_weights[name] = stored
        self._freeze(name, stored, seed="")

    def _freeze(self, name: str, weight: torch.Tensor, seed: str) -> None:
        """Round `weight` into the stored one, and give the model its stand-in."""
        if name not in self.stored_weights:
            place = "cpu" if self.policy.quantised else self.device
            self.stored_weights[name] = torch.empty(weight.shape, dtype=self.policy.frozen_dtype(True), device=place)
        stored = self.stored_weights[name]
        if weight is not stored:
            self.host.barrier()
            leaves_device = self.uploads.enabled and stored.is_cpu and not weight.is_cpu
            writes = self.host.writes or self._stays_on_device(name)
            if writes and leaves_device and weight.dtype == stored.dtype:
                self.downloads.download(weight, stored)
                self.downloads.wait()
            elif writes:
                round_into(stored, weight, seed, self.device)
            self.host.barrier()
        if self.policy.quantised and name in self._packable:
            self.codes[name] = self._backend.quantise(stored, self.policy.frozen, self.policy.dtype, self.device)
            self._install_lazy(name, stored, self.codes[name].expand)
        elif name in self._offloaded:
            self._stream(name, stored)
        else:
            self._install_lazy(name, stored)

    def _thaw(self, name: str) -> None:
        """Give the model a weight that can train. Of the stored ones, only those that are offloaded stay meanwhile."""
        stored = self.stored_weights[name] if name in self._offloaded else self.stored_weights.pop(name)
        self.codes.pop(name, None)
        if self.policy.offloads_active or (name in self.trained_rows and name in self._offloaded):
            is_shared = self.host.shares and not self._stays_on_device(name)  # each rank updates its own copy
            in_place = stored.dtype == self.policy.dtype and not is_shared
            self._stream(name, stored if in_place else self._scratch.copy(stored, self.policy.dtype))
        else:
            weight = self.uploads.upload(stored).result()
            copy = weight is stored and name in self._offloaded
            self._install(name, nn.Parameter(weight.to(self.policy.dtype, copy=copy)))

    def _install(self, name: str, parameter: torch.Tensor) -> None:
        self._streamer.drop()
        self._streamer.sources.pop(name, None)
        self.parameters[name] = parameter
        replace_parameter(self.model, self.aliases[name], parameter)

    def _install_lazy(self, name: str, source: torch.Tensor, expand: Callable[[], torch.Tensor] | None = None) -> None:
        weight = lazy_weight(source, self.policy.dtype, self.device, expand, self.uploads)
        weight.overwrite = functools.partial(self.store, name, seed=name)
        self._install(name, weight)

    def _stream(self, name: str, source: torch.Tensor) -> None:
        self._install_lazy(name, source, functools.partial(self._streamer.fetch, name))
        self._streamer.sources[name] = source

    def _make_trainable(self, name: str) -> None:
        if name in self._storable:
            self._thaw(name)
        parameter, weight = self.parameters[name].requires_grad_(True), self.trainable_part(name).detach()
        self.masters[name] = weight.float().to(self.master_device) if self._has_master(name) else weight
        self.masters[name].grad_dtype = torch.float32
        is_offloaded = isinstance(parameter, LazyWeight)
        if name in self.trained_rows:
            self.gradients[name] = GradientSum(weight.shape, self.device, rows=self._own_rows(name, self.device))
        elif is_offloaded and self.uploads.enabled:
            sizes = self._block_size, self.transfer_bytes
            self.gradients[name] = OffloadedGradientSum(weight.shape, self._scratch, self.downloads, *sizes)
        else:
            on_disk = is_offloaded and self.policy.gradient_device == "disk"
            self.gradients[name] = GradientSum(weight.shape, self.device, self._scratch if on_disk else None)
        if self._has_lean_gradient(name):
            parameter.gradient_sum = self.gradients[name]  # type: ignore[attr-defined]  # for the head; see head.py
        self._hooks[name] = parameter.register_post_accumulate_grad_hook(weak_hook(self._collect, name))

    def _collect(self, name: str, parameter: torch.Tensor) -> None:
        """Accumulate in fp32, whatever the weight's dtype."""
        if parameter.grad is None:
            return
        gradient, parameter.grad = self.gradients[name].wanted_rows(local_part(parameter.grad)), None
        if isinstance(parameter, DTensor):
            gradient = gradient.float() * self._ranks  # FSDP takes the mean; the loss is divided already
        else:
            self._note_use(name)
        self.gradients[name].add(gradient)

    def _note_use(self, name: str) -> None:
        self.gradients[name].reached = True

    def _own_rows(self, name: str, device: torch.device) -> torch.Tensor:
        """Where the `trained_rows` lie in this rank's part of the weight."""
        own: Any = own_part(cast(Any, range(len(self.parameters[name]))), self.parameters[name])
        rows = [own.index(row) for row in self.trained_rows[name] if row in own]
        return torch.tensor(rows, dtype=torch.long, device=device)

    def _store_rows(self, name: str, rows: torch.Tensor, seed: str) -> None:
        stored = self.stored(name)
        rounded = round_into(stored.new_empty(rows.shape), rows, seed, self.device)
        stored.index_copy_(0, self._own_rows(name, stored.device), rounded)

    def _has_lean_gradient(self, name: str) -> bool:
        """An embedding's gradient is then sparse, and the head adds its own straight to the step's sum."""
        return self.policy.lean_embeddings or (name in self.trained_rows and not self.policy.sharded)

    def _stays_on_device(self, name: str) -> bool:
        return self._offloaded.get(name) == "device"

    def _has_master(self, name: str) -> bool:
        is_elsewhere = self.master_device != self.device
        return name in self.trained_rows or self.policy.needs_master(self.parameters[name].shape, is_elsewhere)

    def _require_agreement(self, names: set[str]) -> None:
        checksum = zlib.crc32(" ".join(sorted(names)).encode())
        if self._backend.sum_over_ranks(checksum) != [checksum * self._ranks]:
            raise RunError("The ranks chose different parameters to train. Draw from the seed and the step alone.")


def weak_hook(method: Callable[..., None], name: str) -> Callable[[Any], None]:
    """Python's collector cannot see into autograd's hooks, so one that held its owner would keep the model for ever."""
    reference = weakref.WeakMethod(method)
    return lambda value: alive(name, value) if (alive := reference()) else None


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    """False for a view of a mapped file, whose storage cannot be resized, and for a part of a fused weight."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
