"""Adds up the memory that a run holds in each of its phases, by place and part."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from common.base import UsageError
from common.freezing.storage import PACKED_BYTES, PIECE

from .workload import Workload

Usage = dict[str, Counter[str]]  # bytes by place and part


class Footprint:
    """Applies the `StoragePolicy` to a model's shapes. A place is `device`, `host`, or the name of a further device.

    Devices are those of the first process. For a GPU run, the host is shared by all processes.
    """

    def __init__(self, work: Workload) -> None:
        model, args, processes, shapes = work.model, work.args, work.processes, work.shapes
        self._args, self._policy, self._bytes = args, work.policy, work.policy.dtype.itemsize
        self._sizes, self._own, self._packable = work.sizes, work.own, work.packable
        self._on_cpu, self._quantised = args.dry_run_device == "cpu", self._policy.quantised
        self._hosted = 1 if self._on_cpu else processes
        self._host = self._place("cpu")
        self._masters = self._place(self._policy.secondary_device)
        self._gathered = _gathered_bytes(work) if args.fsdp else 0
        self._fused = sum(shape.numel() for shape in shapes.values() if len(shape) == 3 and min(shape) > 1)
        self._buffers = sum(buffer.nbytes for buffer in model.buffers())
        self._trained = {name for names in work.active_sets for name in names}
        # A shadow exists from the start for all that could be drawn, however short the run.
        rotating = work.linear_layers if any(map(self._trained.intersection, work.linear_layers.values())) else {}
        self._averaged = self._trained | {name for names in rotating.values() for name in names}
        self._mastered = {
            n for n, shape in shapes.items() if self._policy.needs_master(shape, self._masters != "device")
        }
        self._gradient_sizes = work.own | work.rows_seen()
        whole_state = work.optimizer.planned_state_bytes(model)
        self._state = Counter({name: size * self._own[name] // self._sizes[name] for name, size in whole_state.items()})

    def reading(self, file_dtype: torch.dtype) -> Usage:
        """The files are mapped. A weight is copied out of them if its dtype changes, or if it fuses experts."""
        usage: Usage = defaultdict(Counter)
        converted = sum(self._sizes.values()) if file_dtype != self._policy.dtype else self._fused
        usage[self._host]["mapped_files"] = file_dtype.itemsize * sum(self._sizes.values())
        usage[self._host]["loaded_weights"] = (1 if self._args.fsdp else self._hosted) * self._bytes * converted
        return usage

    def placing(self, file_dtype: torch.dtype) -> Usage:
        usage = self.switching(set())
        for parts in usage.values():
            del parts["optimizer_state"], parts["ema"]
        if file_dtype == self._policy.dtype:  # the mapping lasts until the last weight has been copied
            usage[self._host]["mapped_files"] = self._bytes * sum(self._sizes.values())
        return usage

    def measuring_norms(self, active: set[str], file_dtype: torch.dtype) -> Usage:
        """--log_layer_norms reads the starting weights again."""
        usage = self._held(active)
        usage[self._host]["mapped_files"] = file_dtype.itemsize * sum(self._sizes.values())
        usage[self._host]["loaded_weights"] = file_dtype.itemsize * self._fused
        # A piece's difference in fp32. For 16-bit weights, also both pieces in fp32, and the start in 16 bits.
        piece = min(max(self._sizes.values()), 1 << 20)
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
            self._add(usage, place, "gradients", 4 * sum(self._gradient_sizes[name] for name in active))
        largest, temporary = max(self._own[name] for name in active), Counter[str]()
        # Pieces in fp32: one of noise for bf16 and three for fp16, and Adafactor's squares or its exact weights.
        pieces = {torch.bfloat16: 1, torch.float16: 3}.get(self._policy.dtype, 0) + self._policy.factored
        temporary["device"] = pieces * 4 * min(largest, PIECE)
        if self._args.optim == "adamw_8bit" and self._masters == self._host:
            # On a CPU, bitsandbytes updates a tensor through five fp32 copies, or three if its state is 32-bit.
            copies = max(4 * self._own[n] * (5 if self._state[n] < 8 * self._own[n] else 3) for n in active)
            temporary[self._host] = max(temporary[self._host], copies)
        for place, size in temporary.items():
            self._add(usage, place, "temporaries", size)
        return usage

    def switching(self, active: set[str]) -> Usage:
        """Quantising works on a copy of one weight, and up to three more in fp32."""
        usage = self._held(active)
        largest = max((self._sizes[name] for name in self._packable), default=0)
        usage["device"]["temporaries"] = (3 * 4 + self._bytes) * largest if self._quantised else 0
        return usage

    def saving(self, active: set[str]) -> Usage:
        """A checkpoint or the export, whichever takes more. Both are put together on the host."""
        args, usage = self._args, self._held(active)
        at_hand = set(self._sizes) if self._on_cpu and not args.fsdp else set()
        at_hand = at_hand | (self._packable - active) if self._quantised else at_hand - (self._packable - active)
        adapters = {name for name in self._sizes if ".lora_" in name}
        copied = {name for name in self._sizes if name not in at_hand or ".base_layer." in name} - adapters
        model = self._bytes * sum(self._sizes[name] for name in copied)

        shards = self._hosted if args.fsdp else 1
        set_aside = self._hosted * self._bytes * self._elements(self._trained) if args.ema_decay else 0
        state = sum(
            parts[part]
            for place, parts in usage.items()
            for part in ("masters", "optimizer_state", "ema", *(["weights"] if args.fsdp else []))
            if place != self._host and args.save_steps
        )
        if args.save_steps and not self._on_cpu and not args.fsdp:
            state += self._bytes * self._elements(active - self._mastered)
        checkpoint = shards * state + (0 if args.fsdp else model)
        usage[self._host]["saved_copies"] = max(model + set_aside, checkpoint)
        return usage

    def _held(self, active: set[str]) -> Usage:
        """What stays from one step to the next."""
        args, packed = self._args, self._packable - active
        usage: Usage = defaultdict(Counter)
        unpacked = self._bytes * self._elements(self._sizes.keys() - packed) + self._buffers
        usage["device"]["weights"] = unpacked + int(PACKED_BYTES.get(self._policy.frozen, 0) * self._elements(packed))
        if self._quantised:
            self._add(usage, self._host, "precise_weights", self._bytes * self._elements(packed))
        self._add(usage, self._masters, "masters", 4 * self._elements(active & self._mastered))
        self._add(usage, self._masters, "optimizer_state", sum(self._state[name] for name in active))
        if self._policy.frozen_state != "reset":
            place = self._host if self._policy.frozen_state == "offload" else self._masters
            self._add(usage, place, "optimizer_state", sum(self._state[name] for name in self._trained - active))
        if args.ema_decay:
            self._add(usage, self._place(args.ema_device), "ema", 4 * self._elements(self._averaged))
        return usage

    def _add(self, usage: Usage, place: str, part: str, size: int) -> None:
        usage[place][part] += size * (self._hosted if place == "host" else 1)

    def _elements(self, names: Iterable[str]) -> int:
        return sum(self._own[name] for name in names)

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


def _gathered_bytes(work: Workload) -> int:
    """Under FSDP: all outside the blocks, the block that runs, and the buffers in which it and the next one arrive."""
    sizes: Counter[str] = Counter()
    for name, block in work.block_of.items():
        sizes[block] += work.sizes[name]
    outside, largest = sizes.pop("", 0), max(sizes.values(), default=0)
    reshards = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
    return (outside + (2 * largest if reshards else sizes.total() + largest)) * work.policy.compute_dtype.itemsize
