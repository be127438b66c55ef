"""Adds up the memory that a run holds in each of its phases, by place and part."""

import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from common.base import UsageError
from common.data.batches import PROBE_TARGETS
from common.freezing.policy import FLOAT_DTYPES
from common.freezing.storage import INT8_ROW, PIECE
from common.model.added_tokens import token_tables
from common.model.samples import WRITTEN_TOKENS
from common.optim.auto_rate import SAMPLE_TOKENS, SAMPLES
from common.optim.spectral import DIRECTIONS, MATRICES_AT_ONCE

from .workload import Workload

PACKED_BYTES = {"bf16": 2, "fp16": 2, "int8": 1 + 4 / INT8_ROW, "nf4": 1 / 2 + 4 / 64}  # codes and their scales
Usage = dict[str, Counter[str]]  # bytes by place and part


class Footprint:
    """Applies the `StoragePolicy` to a model's shapes. A place is `device`, `host`, `disk`, or a further device.

    Devices are those of the first rank. For a GPU run, the host is shared by all ranks. Mapped model files are
    page cache, which the system takes back, and are in no place.
    """

    def __init__(self, work: Workload, offloaded_activations: int) -> None:
        args, policy, shapes = work.args, work.policy, work.shapes
        self._work, self._args, self._policy, self._activation_bytes = work, args, policy, offloaded_activations
        self._bytes, self._export_dtype = policy.dtype.itemsize, FLOAT_DTYPES.get(str(args.export_dtype), policy.dtype)
        self._hosted = work.ranks if work.on_gpu else 1
        self._host = self._place("cpu")
        self._store = "disk" if args.frozen_device == "disk" else self._host
        self._scratch = "disk" if policy.gradient_device == "disk" else self._host
        self._masters = self._place(policy.secondary_device)
        self._experts = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape) > 1]
        self._exported = {name for name in shapes if ".lora_" not in name}
        self._mastered = {name for name in shapes if policy.needs_master(shapes[name], self._masters != "device")}
        self._mastered.update(work.outline.trained_rows)
        self._offloaded_active = work.offloaded & set(shapes if policy.offloads_active else work.outline.trained_rows)
        self._resident = {name for name, place in work.places.items() if place == "device"}
        own, whole = work.own_trained, work.trained_sizes
        self._state = Counter({name: size * own[name] // whole[name] for name, size in work.state_bytes.items()})

    def reading(self) -> Usage:
        """The files are mapped. A weight is copied out of them if its dtype changes, or if it fuses experts."""
        work, usage = self._work, defaultdict[str, Counter[str]](Counter)
        converts = work.file_dtype != self._policy.dtype and not self._policy.loads_lazily(work.model)
        copied = work.elements(work.sizes) if converts else 0
        if self._args.add_tokens:  # the embeddings and the head are copied to grow
            copied += work.elements(token_tables(work.model))
        usage[self._host]["images"] = work.splits.image_bytes if work.splits else 0
        readers = 1 if self._args.fsdp else self._hosted
        usage[self._host]["loaded_weights"] = readers * self._bytes * copied
        if not converts:
            self._add_conversions(usage, "loaded_weights", self._experts, readers * work.file_dtype.itemsize)
        return usage

    def placing(self) -> Usage:
        usage = self.switching(set())
        for parts in usage.values():
            del parts["optimizer_state"], parts["ema"]
        return usage

    def computing(self, active: set[str], peak: Counter[str]) -> Usage:
        usage = self._between_steps(active)
        usage["device"].update(peak)
        usage["device"].update(self._unsharded(active))
        return usage

    def evaluating(self, active: set[str], peak: Counter[str], state_bytes: int) -> Usage:
        usage, args = self._between_steps(active), self._args
        usage["device"].update(peak, gathered_weights=self._unsharded(set())["gathered_weights"])
        if args.eval_generate:
            each_row = state_bytes + self._generation_bytes(self._work.length + args.max_new_tokens)
            usage["device"]["generation"] = args.per_device_eval_batch_size * each_row
        return usage

    def sampling(self, peak: Counter[str], rows: int, prompt_bytes: int) -> Usage:
        """The base model writes `rows` at once, before anything trains. Reading one prompt takes `prompt_bytes`."""
        usage = self.placing()
        usage["device"].update({part: size for part, size in peak.items() if part != "activations"})
        usage["device"]["generation"] = rows * (prompt_bytes + self._generation_bytes(WRITTEN_TOKENS))
        usage["device"]["gathered_weights"] = self._unsharded(set())["gathered_weights"]
        return usage

    def _generation_bytes(self, tokens: int) -> int:
        """For one row: the keys and values of that many tokens, and some fp32 copies of one token's logits."""
        text = self._work.model.config.get_text_config()
        head_size = getattr(text, "head_dim", None) or text.hidden_size // getattr(text, "num_attention_heads", 1)
        heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)
        heads = text.num_hidden_layers * heads + getattr(text, "num_attention_heads", 1)  # one block's are repeated
        return tokens * 2 * heads * head_size * self._policy.compute_dtype.itemsize + 3 * 4 * text.vocab_size

    def probing(self, active: set[str], peak: Counter[str]) -> Usage:
        """--learning_rate auto runs a few rows after an update, and keeps the log-probabilities of their targets."""
        usage, vocabulary = self.computing(active, peak), self._work.model.config.get_text_config().vocab_size
        targets = PROBE_TARGETS + SAMPLES * SAMPLE_TOKENS
        self._add(usage, self._host, "temporaries", 5 * targets * vocabulary)  # fp32, and a quarter to spare
        return usage

    def updating(self, active: set[str]) -> Usage:
        work, usage = self._work, self._between_steps(active)
        offloaded = set() if self._scratch == "device" else active & self._offloaded_active
        for place in {"device", self._masters}:
            self._add(usage, place, "gradients", self._gradient_bytes(active - offloaded))
        largest, temporary = max(work.own_trained[name] for name in active), Counter[str]()
        # fp32 scratch buffers: rounding needs 1 (bf16) or 3 (fp16), Adafactor 1 more, and copies in flight 2.
        pieces = {torch.bfloat16: 1, torch.float16: 3}.get(self._policy.dtype, 0) + self._policy.factored
        if offloaded and work.on_gpu:
            pieces += 2
            # One gradient comes to the device at a time, and the next too unless it is larger than any in a block.
            for names in (offloaded, [name for name in offloaded if work.block_of[name]]):
                usage["device"]["gradients"] += 4 * max((work.gradient_sizes[name] for name in names), default=0)
        temporary["device"] = pieces * 4 * min(largest, PIECE)
        if self._args.optim == "spectral":
            shapes = [work.shapes[name] for name in active if work.block_of[name]]
            temporary["device"] += max(map(_spectral_bytes, shapes), default=0)
        if self._args.optim == "adamw_8bit" and self._masters == self._host:
            # On a CPU, bitsandbytes updates a tensor through five fp32 copies, or three if its state is 32-bit.
            own = work.own_trained
            copies = max(4 * own[n] * (5 if self._state[n] < 8 * own[n] else 3) for n in active)
            temporary[self._host] = max(temporary[self._host], copies)
        for place, size in temporary.items():
            self._add(usage, place, "temporaries", size)
        return usage

    def switching(self, active: set[str]) -> Usage:
        """Quantising works on a copy of one weight, and up to three more in fp32."""
        usage = self._held(active)
        largest = max((self._work.sizes[name] for name in self._work.packable), default=0)
        usage["device"]["temporaries"] = (3 * 4 + self._bytes) * largest if self._policy.quantised else 0
        return usage

    def saving(self, active: set[str]) -> Usage:
        """A checkpoint or the export, whichever takes more. What is not at hand on the host is copied for them."""
        work, args, usage = self._work, self._args, self._between_steps(active)
        export = self._copied_bytes(active, self._export_dtype)
        if args.ema_decay:  # the trained weights are set aside while the average is exported
            export += self._hosted * self._bytes * work.trained_elements(work.trained)
        state = model = 0
        if args.save_steps:
            away = [usage[place] for place in usage.keys() - {self._host, "disk"}]
            state = sum(parts["masters"] + parts["optimizer_state"] + parts["ema"] for parts in away)
            if args.fsdp:
                state = self._hosted * (state + sum(parts["weights"] for parts in away))
            else:
                model = self._copied_bytes(active, self._policy.checkpoint_dtype)
                own_masters = active - self._mastered - self._offloaded_active
                state += self._bytes * work.elements(own_masters) if work.on_gpu else 0
                if resident := self._resident & self._offloaded_active:  # of which some draw has the most
                    model += self._bytes * max(work.elements(resident.intersection(one)) for one in work.active_sets)
        if self._store == self._host:
            usage[self._host]["saved_copies"] = max(export, model + state)
        else:
            usage["disk"]["saved_copies"], usage[self._host]["saved_copies"] = max(export, model), state
        split_again = [name for name in self._experts if "gate_up" in name]
        self._add_conversions(usage, "saved_copies", split_again, self._export_dtype.itemsize)
        adapted = [size for name, size in work.sizes.items() if ".base_layer." in name]
        usage["device"]["temporaries"] = 2 * 4 * max(adapted, default=0)  # a merge
        return usage

    def export_bytes(self, dtype: torch.dtype | None = None) -> int:
        exports = 2 if self._args.ema_decay else 1
        return exports * (dtype or self._export_dtype).itemsize * self._work.elements(self._exported)

    def checkpoint_bytes(self, active: set[str]) -> int:
        work, policy = self._work, self._policy
        total = policy.checkpoint_dtype.itemsize * work.elements(self._exported)
        total += sum(work.state_bytes[name] for name in (active if policy.frozen_state == "reset" else work.trained))
        total += 4 * work.trained_elements(active & self._mastered, own=False)
        total += self._bytes * work.elements(active - self._mastered)
        if policy.checkpoint_dtype != policy.dtype:
            total += self._bytes * work.elements(
                work.sizes.keys() - (active - {*work.outline.trained_rows}) - work.packable
            )
        if self._args.ema_decay:
            total += 4 * work.trained_elements(work.trained, own=False)
        if getattr(self._args, "log_layer_norms", False):  # a sketch of each layer
            layers = Counter[str]()
            for name, size in work.sizes.items():
                layers[work.block_of[name] or name] += size
            total += 4 * sum(min(size, 1 << 15) for size in layers.values())
        return total

    def most_saved_bytes(self, active: set[str]) -> int:
        """Of the checkpoints and exports in --output_dir. A run of unknown length is taken to pass its limit."""
        args, steps = self._args, self._work.steps
        if args.eval_only:
            return 0
        export, checkpoint = self.export_bytes(), self.checkpoint_bytes(active)
        saves = args.save_steps and (math.ceil(steps / args.save_steps) if steps else args.save_total_limit + 1)
        kept = min(saves, args.save_total_limit or saves)
        best = checkpoint + self.export_bytes(self._policy.dtype) if args.load_best_model_at_end else 0
        # Until the export is written, its room serves the checkpoint that is about to replace the oldest.
        return kept * checkpoint + best + (max(export, checkpoint) if saves > kept else export)

    def disk_writes(self, active: set[str]) -> int:
        """To working files in a mean step. It is less if the system lets several steps pass before it saves a page."""
        if self._store != "disk":
            return 0
        work, usage = self._work, self._between_steps(active)["disk"]
        changed = sum(
            share * self._stored_dtype(name).itemsize * work.gradient_sizes[name]
            for name, share in work.active_shares.items()
            if work.places.get(name) == "disk"
        )
        rewritten: float = usage["gradients"] + usage["active_weights"]
        rewritten += usage["activations"] * work.step_rows / work.data_rows
        rewritten += 4 * work.trained_elements(active) if usage["ema"] else 0
        in_place = self._policy.offloads_active and not usage["active_weights"]
        return round(rewritten + changed / (1 if in_place else work.outline.rotation.interval))

    def _held(self, active: set[str]) -> Usage:
        """What stays from one step to the next."""
        work, args, policy, usage = self._work, self._args, self._policy, defaultdict[str, Counter[str]](Counter)
        offloaded = (work.offloaded - active) | self._offloaded_active
        packed = work.packable - active if policy.quantised else work.packable - active - offloaded
        unpacked = self._bytes * work.own_elements(work.sizes.keys() - packed - offloaded)
        unpacked += sum(buffer.nbytes for buffer in work.model.buffers())
        usage["device"]["weights"] = unpacked + int(PACKED_BYTES.get(policy.frozen, 0) * work.own_elements(packed))
        if work.offloaded:
            for place, parts in self._stored_parts.items():  # on the host, once for all ranks
                usage[place].update(parts)
            shared = work.offloaded - self._resident if work.ranks > 1 else set()
            thawed = active & self._offloaded_active
            copies = [name for name in thawed if name in shared or self._stored_dtype(name) != policy.dtype]
            self._add(usage, self._scratch, "active_weights", self._bytes * work.own_elements(copies))
        elif policy.quantised:
            self._add(usage, self._host, "precise_weights", self._stored_bytes(packed))
        self._add(usage, self._masters, "masters", 4 * work.trained_elements(active & self._mastered))
        self._add(usage, self._masters, "optimizer_state", sum(self._state[name] for name in active))
        if policy.frozen_state != "reset":
            place = self._host if policy.frozen_state == "offload" else self._masters
            self._add(usage, place, "optimizer_state", sum(self._state[name] for name in work.trained - active))
        ema = 4 * work.trained_elements(work.trainable) if args.ema_decay else 0
        if work.offloaded and self._place(args.ema_device) == self._host:
            usage[self._store]["ema"] = ema
        else:
            self._add(usage, self._place(args.ema_device), "ema", ema)
        return usage

    @functools.cached_property
    def _stored_parts(self) -> Usage:
        """The weights of --frozen_device, each in its place."""
        work, usage, blocks_on_disk = self._work, defaultdict[str, Counter[str]](Counter), Counter[str]()
        for name, place in work.places.items():
            size = self._stored_bytes([name])
            if place == "device":
                usage["device"]["weights"] += size
            else:
                usage["disk" if place == "disk" else self._host]["offloaded_weights"] += size
            if place == "disk" and work.block_of[name]:
                blocks_on_disk[work.block_of[name]] += size
        if work.on_gpu and self._args.ram_blocks:  # which must leave room for one block in use and one read ahead
            usage["host"]["page_cache"] = 2 * max(blocks_on_disk.values(), default=0)
        return usage

    def _between_steps(self, active: set[str]) -> Usage:
        """`_held`, with the buffers for offloaded gradients and activations, which are kept for the next step."""
        usage = self._held(active)
        if self._scratch != "device":
            self._add(usage, self._scratch, "gradients", self._gradient_bytes(active & self._offloaded_active))
        self._add(usage, "host" if self._work.on_gpu else "disk", "activations", self._activation_bytes)
        return usage

    def _unsharded(self, active: set[str]) -> Counter[str]:
        """What FSDP holds whole: all outside the blocks, two blocks, and one's gradients and their fp32 reduction."""
        if not self._args.fsdp:
            return Counter()
        sizes, trained, itemsize = Counter[str](), Counter[str](), self._policy.compute_dtype.itemsize
        for name, block in self._work.block_of.items():
            sizes[block] += self._work.sizes[name]
            trained[block] += self._work.sizes[name] if name in active else 0
        outside, largest = sizes.pop("", 0), max(sizes.values(), default=0)
        reshards = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        gradients = itemsize * trained.pop("", 0) + (4 + itemsize) * max(trained.values(), default=0)
        gathered = outside + (2 * largest if reshards else sizes.total() + largest)
        return Counter(gathered_weights=itemsize * gathered, gradients=gradients)

    def _add_conversions(self, usage: Usage, part: str, names: list[str], itemsize: int) -> None:
        """Experts that transformers fuses or splits. On their way to the disk, the host holds one at a time."""
        sizes = [itemsize * self._work.sizes[name] for name in names]
        usage[self._store][part] += sum(sizes)
        if self._store == "disk":
            usage[self._host][part] += max(sizes, default=0)

    def _copied_bytes(self, active: set[str], dtype: torch.dtype) -> int:
        """Of the weights that are not on the host in `dtype` already."""
        work = self._work
        frozen = (work.packable | work.offloaded) - active
        on_host = self._offloaded_active | (frozen if self._policy.quantised else frozen & work.offloaded)
        on_host -= self._resident
        if not (work.on_gpu or self._args.fsdp):
            on_host = set(work.sizes)
        at_hand = {n for n in on_host if dtype == (self._stored_dtype(n) if n in frozen else self._policy.dtype)}
        return dtype.itemsize * work.elements(n for n in self._exported if n not in at_hand or ".base_layer." in n)

    def _stored_dtype(self, name: str) -> torch.dtype:
        return self._policy.frozen_dtype(name in self._work.packable)

    def _stored_bytes(self, names: Iterable[str]) -> int:
        work, stays = self._work, self._policy.stays_in_files
        copied = (n for n in names if not stays(n, work.file_dtype, n in work.packable, work.places.get(n)))
        return sum(self._stored_dtype(name).itemsize * work.sizes[name] for name in copied)

    def _gradient_bytes(self, names: Iterable[str]) -> int:
        return 4 * sum(self._work.gradient_sizes[name] for name in names)

    def _add(self, usage: Usage, place: str, part: str, size: int) -> None:
        usage[place][part] += size * {"host": self._hosted, "disk": self._work.ranks}.get(place, 1)

    def _place(self, name: str | None) -> str:
        if name is None:
            return "device"
        try:
            device = torch.device(name)
        except RuntimeError:
            flag = "ema_device" if name == self._args.ema_device else "secondary_device"
            raise UsageError(f"--{flag} {name} names no device. Use cpu, or a GPU such as cuda:1.") from None
        if device.type == "cpu":
            return "host" if self._work.on_gpu else "device"
        return "device" if self._work.on_gpu and not device.index else name


def _spectral_bytes(shape: torch.Size) -> int:
    """The most that `flatten_spectrum` holds for a weight."""
    if len(shape) not in (2, 3):
        return 0
    matrices, (rows, columns) = min(shape[:-2].numel(), MATRICES_AT_ONCE), shape[-2:]
    return 4 * matrices * min(DIRECTIONS, rows, columns) * max(2 * (rows + columns), 7 * columns)
