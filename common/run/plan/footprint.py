"""Adds up the memory that a run holds in each of its phases, by place and part."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from common.args.flags import TrainingArguments
from common.base.errors import UsageError
from common.freezing.storage import INT8_ROW, ROUNDING_CHUNK, frozen_dtype, packs, parameter_dtype

from .rehearsal import gathered_bytes, shard_size

Usage = dict[str, Counter[str]]  # bytes by place and part

_PACKED_BYTES = {"bf16": 2, "fp16": 2, "int8": 1 + 4 / INT8_ROW, "nf4": 1 / 2 + 4 / 64}  # codes and their scales


class Footprint:
    """Mirrors `Weights`, the optimizer and `Ema`. A place is `device`, `host`, or the name of a further device.

    Devices are those of the first process. For a GPU run, the host is shared by all processes.
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        processes: int,
        blocks: list[str],
        active_sets: list[list[str]],
        linear_layers: dict[str, list[str]],
    ) -> None:
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.sizes = {name: shape.numel() for name, shape in shapes.items()}
        linear = (name for names in linear_layers.values() for name in names if packs(args))
        self.packable = {name for name in linear if not name.endswith("bias")}
        self._args, self._bytes = args, parameter_dtype(args).itemsize
        self._on_cpu, self._quantised = args.dry_run_device == "cpu", frozen_dtype(args) in ("int8", "nf4")
        self._hosted = 1 if self._on_cpu else processes
        self._host = self._place("cpu")
        self._masters = self._place(getattr(args, "secondary_device", None))
        self._own = {name: shard_size(shape, processes if args.fsdp else 1) for name, shape in shapes.items()}
        self._gathered = gathered_bytes(shapes, blocks, args) if args.fsdp else 0
        self._fused = sum(shape.numel() for shape in shapes.values() if len(shape) == 3 and min(shape) > 1)
        self._buffers = sum(buffer.nbytes for buffer in model.buffers())
        self._trained = {name for names in active_sets for name in names}
        # A shadow exists from the start for all that could be drawn, however short the run.
        rotating = linear_layers if any(map(self._trained.intersection, linear_layers.values())) else {}
        self._averaged = self._trained | {name for names in rotating.values() for name in names}
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        self._embeddings = {name for name, parameter in model.named_parameters() if id(parameter) in embeddings}

    def reading(self, file_dtype: torch.dtype) -> Usage:
        """The files are mapped. A weight is copied out of them if its dtype changes, or if it fuses experts."""
        usage: Usage = defaultdict(Counter)
        converted = sum(self.sizes.values()) if file_dtype != parameter_dtype(self._args) else self._fused
        usage[self._host]["mapped_files"] = file_dtype.itemsize * sum(self.sizes.values())
        usage[self._host]["loaded_weights"] = (1 if self._args.fsdp else self._hosted) * self._bytes * converted
        return usage

    def placing(self, file_dtype: torch.dtype) -> Usage:
        usage = self.switching(set())
        for parts in usage.values():
            del parts["optimizer_state"], parts["ema"]
        if file_dtype == parameter_dtype(self._args):  # the mapping lasts until the last weight has been copied
            usage[self._host]["mapped_files"] = self._bytes * sum(self.sizes.values())
        return usage

    def measuring_norms(self, active: set[str], file_dtype: torch.dtype) -> Usage:
        """--log_layer_norms reads the starting weights again."""
        usage = self._held(active)
        usage[self._host]["mapped_files"] = file_dtype.itemsize * sum(self.sizes.values())
        usage[self._host]["loaded_weights"] = file_dtype.itemsize * self._fused
        # A piece's difference in fp32. For 16-bit weights, also both pieces in fp32, and the start in 16 bits.
        piece = min(max(self.sizes.values()), 1 << 20)
        usage[self._host]["temporaries"] = piece * (4 if self._bytes == 4 else 3 * 4 + 2)
        return usage

    def computing(self, active: set[str], peak: Counter[str]) -> Usage:
        """`peak` is what a pass through the model holds beyond weights and state."""
        usage = self._held(active)
        usage["device"].update(peak, gathered_weights=self._gathered)
        return usage

    def updating(self, active: set[str]) -> Usage:
        usage = self._held(active)
        for place in {"device", self._masters}:
            self._add(usage, place, "gradients", 4 * self._elements(active))
        largest, temporary = max(self._own[name] for name in active), Counter[str]()
        if self._bytes == 2:
            temporary["device"] = 3 * 4 * min(largest, ROUNDING_CHUNK)
        if self._args.optim == "adamw_8bit" and self._masters == self._host:
            # On a CPU, bitsandbytes updates a tensor through five fp32 copies, or three if its state is 32-bit.
            copies = max(4 * self._own[name] * (5 if self._has_small_state(name) else 3) for name in active)
            temporary[self._host] = max(temporary[self._host], copies)
        for place, size in temporary.items():
            self._add(usage, place, "temporaries", size)
        return usage

    def switching(self, active: set[str]) -> Usage:
        """Quantising works on a copy of one weight, and up to three more in fp32."""
        usage = self._held(active)
        largest = max((self.sizes[name] for name in self.packable), default=0)
        usage["device"]["temporaries"] = (3 * 4 + self._bytes) * largest if self._quantised else 0
        return usage

    def saving(self, active: set[str]) -> Usage:
        """A checkpoint or the export, whichever takes more. Both are put together on the host."""
        args, usage = self._args, self._held(active)
        at_hand = set(self.sizes) if self._on_cpu and not args.fsdp else set()
        at_hand = at_hand | (self.packable - active) if self._quantised else at_hand - (self.packable - active)
        adapters = {name for name in self.sizes if ".lora_" in name}
        copied = {name for name in self.sizes if name not in at_hand or ".base_layer." in name} - adapters
        model = self._bytes * sum(self.sizes[name] for name in copied)

        shards = self._hosted if args.fsdp else 1
        set_aside = self._hosted * self._bytes * self._elements(self._trained) if args.ema_decay else 0
        state = sum(
            parts[part]
            for place, parts in usage.items()
            for part in ("masters", "optimizer_state", "ema", *(["weights"] if args.fsdp else []))
            if place != self._host and args.save_steps
        )
        if args.save_steps and not self._on_cpu and not args.fsdp and self._is_own_master():
            state += 4 * self._elements(active)
        checkpoint = shards * state + (0 if args.fsdp else model)
        usage[self._host]["saved_copies"] = max(model + set_aside, checkpoint)
        return usage

    def _held(self, active: set[str]) -> Usage:
        """What stays from one step to the next."""
        args, packed = self._args, self.packable - active
        usage: Usage = defaultdict(Counter)
        weights = self._bytes * self._elements(self.sizes.keys() - packed) + self._buffers
        usage["device"]["weights"] = weights + math.ceil(
            _PACKED_BYTES.get(frozen_dtype(args), 0) * self._elements(packed)
        )
        if self._quantised:
            self._add(usage, self._host, "precise_weights", self._bytes * self._elements(packed))
        if not self._is_own_master():
            self._add(usage, self._masters, "masters", 4 * self._elements(active))
        self._add(usage, self._masters, "optimizer_state", self._state_bytes(active))
        if (frozen_state := getattr(args, "optimizer_state", "reset")) != "reset":
            place = self._host if frozen_state == "offload" else self._masters
            self._add(usage, place, "optimizer_state", self._state_bytes(self._trained - active))
        if args.ema_decay:
            self._add(usage, self._place(args.ema_device), "ema", 4 * self._elements(self._averaged))
        return usage

    def _add(self, usage: Usage, place: str, part: str, size: int) -> None:
        usage[place][part] += size * (self._hosted if place == "host" else 1)

    def _elements(self, names: Iterable[str]) -> int:
        return sum(self._own[name] for name in names)

    def _is_own_master(self) -> bool:
        return self._bytes == 4 and self._masters == "device"

    def _has_small_state(self, name: str) -> bool:
        return self._args.optim == "adamw_8bit" and self._own[name] >= 4096 and name not in self._embeddings

    def _state_bytes(self, names: Iterable[str]) -> int:
        """Two moments. In 8 bits, each has an fp32 scale for every 256 elements."""
        own = self._own
        return sum(2 * (own[n] + 4 * -(-own[n] // 256) if self._has_small_state(n) else 4 * own[n]) for n in names)

    def _place(self, name: str | None) -> str:
        try:
            device = None if name is None else torch.device(name)
        except RuntimeError:
            flag = "ema_device" if name == self._args.ema_device else "secondary_device"
            raise UsageError(f"--{flag} {name} names no device. Use cpu, or a GPU such as cuda:1.") from None
        if device is None or (device.type == "cpu" and self._on_cpu):
            return "device"
        if device.type == "cpu":
            return "host"
        return str(name) if device.index or self._on_cpu else "device"
