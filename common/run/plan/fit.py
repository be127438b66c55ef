"""Fits a run to its machine: chooses the fastest memory flags whose plan fits."""

import bisect
import copy
import dataclasses
import functools
import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator, PartialState
from accelerate.utils import convert_file_size_to_int

from common.args import TrainingArguments, UsageError
from common.base.console import say
from common.base.distributed import on_main
from common.base.files import checkpoint_folders
from common.base.gpu import gpu_module, gpu_shares_ram
from common.data import Splits
from common.freezing.policy import FLOAT_DTYPES
from common.model.recompute import recomputable_parts
from common.run.outline import Outline, device_kind, has_limit, read_data

from .describe import size_text
from .hardware import Speeds, find_speeds, free_gpu_bytes, free_host_bytes, hold_gpu_to, needed_bytes, usable_bytes
from .planner import plan_memory
from .timing import estimate_step
from .trace import TRACED
from .workload import PLACEMENT_FLAGS, QUICK_FLAGS, Workload

_Flags = dict[str, Any]
_MOST_WRITES = 10e12  # bytes in a run: a sixtieth of the life of a common drive
# Tokens at once beyond which memory is better spent on not recomputing: resident, and with copies to hide.
_FULL_TOKENS = {"gpu": (4096, 16384), "cpu": (1024, 2048)}
_MOST_OF_FREE_RAM = 0.9  # that weights fill although the disk could hold them. Other programs may grow
_GENERATED_ROWS = 256  # at once, if each new token takes an upload of the weights
_REASONS = {
    "max_batch_tokens": "micro-batches of this size fit, and a step keeps its rows",
    "max_chunk_tokens": "chunks of this size fit, and share one upload of the weights",
    "per_device_train_batch_size": "larger micro-batches do not fit",
    "gradient_accumulation_steps": "a step keeps its rows",
    "per_device_eval_batch_size": "evaluation batches of this size fit",
    "sampling_batch_size": "that many samples fit, and share each pass over the weights",
    "gradient_checkpointing": "the activations of all blocks do not fit",
    "checkpointed_blocks": "the other blocks' activations fit",
    "offload_activations": "even the checkpointed activations do not fit",
    "frozen_device": "the weights do not fit on the device",
    "gpu_blocks": "the GPU has room for that many",
    "ram_blocks": "RAM has room for that many",
    "offload_active": "the active weights and their gradients fit on the device",
    "gradient_device": "the gradients do not fit in memory",
    "secondary_device": "masters and optimizer state do not fit on the device",
    "frozen_dtype": "frozen weights do not fit in a larger type",
}


def fitted(outline_run: Callable[[Any], Outline], outline: Outline, args: Any, accelerator: Accelerator) -> Outline:
    """Change `args` to fit, and return the outline for them. `outline` is that of `args` as they are."""
    kind = device_kind(args, accelerator)
    machine = on_main(lambda: _Machine.of(args, kind, accelerator.num_processes))
    search = _Search(outline_run, args, machine, read_data(outline.model, args, outline.load_data), outline.traces)
    if not has_limit(args, accelerator):
        search.require_disk({})
        return outline

    accelerator.print(f"Choosing memory flags for {machine}…", flush=True)
    flags = search.choose()
    if kind == "gpu" and not args.dry_run and gpu_module():
        hold_gpu_to(machine.device)
    chosen = _changes(args, flags)
    vars(args).update(vars(_with(args, flags)), chosen=chosen)  # the only place where fitting changes `args`
    for name, value in chosen.items():
        keeps_files = name == "frozen_dtype" and value in FLOAT_DTYPES
        reason = "offloaded weights keep their type" if keeps_files else _REASONS.get(name, "more do not fit")
        accelerator.print(f"Chosen: {_as_flags({name: value})}, since {reason}")
    if not chosen:
        accelerator.print("Chosen: nothing, since the run fits as it is")
    return dataclasses.replace(outline_run(args), traces=outline.traces) if chosen else outline


@dataclasses.dataclass(frozen=True)
class _Machine:
    """Sizes are in bytes, and infinite where they are not known."""

    kind: str
    ranks: int
    device: float
    host: float
    disk: float

    @classmethod
    def of(cls, args: TrainingArguments, kind: str, ranks: int) -> "_Machine":
        device, host, disk = _size(args, "max_memory"), _size(args, "max_host_memory"), math.inf
        if kind == "cpu":
            device, host = min(device, host), math.inf
        elif gpu_module():
            machines = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            device = device if args.max_memory else free_gpu_bytes()
            host = host if args.max_host_memory else machines * free_host_bytes()
        if not args.dry_run:  # the checkpoints that are there are among those that the plan counts
            saved = (path for folder in checkpoint_folders(Path(args.output_dir)) for path in folder.rglob("*"))
            disk = shutil.disk_usage(args.output_dir).free + sum(path.lstat().st_size for path in saved)
        return cls(kind, args.dry_run_processes or ranks, device, host, disk)

    def __str__(self) -> str:
        sizes = {"the device": self.device, "the host": self.host}
        return " and ".join(f"{size_text(size)} of {place}" for place, size in sizes.items() if size < math.inf)


class _Rung(NamedTuple):
    flags: _Flags
    competes: bool = False  # with the later rungs that also do, by the planned time of a step


class _Search:
    """Plans copies of `args` with other flags."""

    def __init__(self, outline_run: Callable, args: Any, machine: _Machine, data: Splits | str, traces: dict) -> None:
        self._outline_run, self._args, self._machine, self._data = outline_run, args, machine, data
        self._traces, self._on_gpu = traces, machine.kind == "gpu"
        self._fields = {field.name: field for field in dataclasses.fields(args)}
        self._workloads: dict[frozenset, Workload] = {}
        self._plans: dict[tuple[frozenset, bool], dict[str, Any]] = {}
        self._work = self._workload({})

    def choose(self) -> _Flags:
        before = self._chosen_before()
        if self._is_valid(before) and self._fits(before):
            flags = before
        elif (found := self.least_that_fits()) is not None:
            flags = self._fastest(*found)
            flags = flags if self._args.eval_only else self._with_more_evaluated(flags)
            self._spare_disk(flags)
        else:
            raise self._nothing_fits()
        return flags | {"frozen_dtype": self._workload(flags).args.frozen_dtype}  # --frozen_device changes its default

    def require_disk(self, flags: _Flags) -> None:
        if not self._has_disk(flags):
            raise UsageError(
                f"--frozen_device disk needs {size_text(self._plan(flags, False)['disk_bytes'])} in "
                f"{self._args.output_dir} for working files, checkpoints and the export, and has room for "
                f"{size_text(self._machine.disk)}. Free some space, give another --output_dir, lower "
                "--save_total_limit, or use --frozen_device cpu."
            )

    def _chosen_before(self) -> _Flags:
        """For the run that is resumed. What the user has set since then stays, and the resume names the difference."""
        smaller = self._work.outline.smaller
        before = (self._args.resumed.get("chosen") or {}).items()
        return {name: value for name, value in before if self._is_free(name) or {name: value} in smaller}

    def _methods(self) -> tuple[list[_Flags], list[_Flags]]:
        """Smaller and smaller active sets, and quantised weights. Only a limit that the user gives allows either."""
        args = self._args
        as_it_is = {"frozen_dtype": args.frozen_dtype} if self._is_free("frozen_dtype") else {}
        if args.resumed:
            before = self._chosen_before()
            fixed = {name: before[name] for name in before if not self._fields[name].metadata.get("may_change")}
            return [as_it_is | fixed], []
        if not (args.max_memory or args.max_host_memory):
            return [as_it_is], []
        methods: list[_Flags] = [{}] if args.eval_only else [{}, *self._work.outline.smaller]
        quantised = [methods[-1] | {"frozen_dtype": kind} for kind in ("int8", "nf4") if as_it_is]
        return methods, list(filter(self._is_valid, quantised))

    def _ladder(self, method: _Flags) -> list[_Rung]:
        """Where weights, gradients, activations and state can be, about fastest first, with the least at once."""
        args, work = self._args, self._work
        least = method | self._unset({"per_device_eval_batch_size": 1})
        least |= self._unset({"sampling_batch_size": 1} if work.replayed.sampled else {})
        if not args.eval_only:
            splits = self._row_splits() if work.image_side else [{"max_batch_tokens": work.row_tokens}]
            recomputes = {"gradient_checkpointing": True} if recomputable_parts(work.model) else {}
            least |= self._unset((splits[0] if splits else {}) | recomputes)
        activations = {"offload_activations": True}
        activations = activations if not args.eval_only and self._is_valid(least | activations) else {}
        state = {"secondary_device": "cpu"} if self._on_gpu and not work.policy.factored else {}
        # Streamed weights should go up once for all of a step's rows: in one piece, or else in chunks.
        uploads: list[_Flags] = [{}]
        if self._on_gpu and "max_batch_tokens" in least and work.step_rows > 1:
            uploads = [{"max_batch_tokens": work.step_rows * work.row_tokens}]
            uploads += [activations | {"max_chunk_tokens": work.row_tokens, "max_batch_tokens": 2 * work.row_tokens}]

        rungs = [_Rung({}), _Rung(activations)] if self._on_gpu else [_Rung({})]
        devices = ["cpu", "disk"] if self._on_gpu else ["disk"]
        if method.get("frozen_dtype") in ("int8", "nf4"):
            devices = []  # streaming has been tried, and takes less
        for device in [args.frozen_device] if args.frozen_device and devices else devices:
            streamed = {"frozen_device": device}
            for active, rows in itertools.product(({"offload_active": False}, {}), uploads):
                rungs.append(_Rung(streamed | active | rows, competes=True))
            # Each of these saves more, and costs more, than all before it.
            savings = [{}, activations if self._on_gpu or device == "disk" else {}, self._stretches, state]
            savings += [{"gradient_device": "disk"}] if device == "disk" and work.policy.factored else []
            for saving in savings:
                if self._is_valid(least | self._unset(streamed | saving)):
                    streamed = streamed | saving
                    rungs.append(_Rung(streamed))
        if state and not any(self._is_valid(least | rung.flags) for rung in rungs if "frozen_device" in rung.flags):
            rungs.append(_Rung(activations | state))
        ladder = [_Rung(least | self._unset(rung.flags), rung.competes) for rung in rungs]
        return [rung for rung in ladder if self._is_valid(rung.flags)] or [_Rung(method)]

    @functools.cached_property
    def _stretches(self) -> _Flags:
        """Chunks that are shorter than a row, if rows are long and the model can run so."""
        work, device = self._work, "cpu" if self._on_gpu else "disk"
        stretches = {"max_chunk_tokens": _FULL_TOKENS[self._machine.kind][0]}
        if work.length <= stretches["max_chunk_tokens"] or self._args.eval_only:
            return {}
        lean = {"per_device_eval_batch_size": 1, "max_batch_tokens": work.row_tokens, "frozen_device": device}
        trial = self._unset(lean | {"gradient_checkpointing": True, "offload_activations": True} | stretches)
        return stretches if self._is_valid(trial) and self._can_run(trial) else {}

    def least_that_fits(self) -> tuple[_Rung, list[_Rung]] | None:
        """The first rung that fits, with the largest method that has one, and the rungs below it."""

        def fits_device(method: _Flags) -> bool:
            """If the leanest rung does not, none above it does."""
            leanest = self._ladder(method)[-1].flags
            return all(self._fullness(leanest, traced)[0] <= 1 for traced in (False, True))

        def ladders() -> Iterator[list[_Rung]]:
            (first, *smaller), quantised = self._methods()
            yield self._ladder(first)
            # Each plan takes a trace, so do not go through smaller and smaller active sets one by one.
            if smaller and fits_device(smaller[-1]):
                yield from map(self._ladder, smaller[bisect.bisect(smaller, False, key=fits_device) :])
            yield from map(self._ladder, quantised)

        for ladder in ladders():
            for index, rung in enumerate(ladder):
                if self._has_room(rung):
                    return rung, ladder[index + 1 :]
        return None

    def _has_room(self, rung: _Rung) -> bool:
        """Chunks are tried on a whole step first. That usually fits, and then saves a trace."""
        is_chunked = {"max_chunk_tokens", "max_batch_tokens"} <= rung.flags.keys()
        whole = rung.flags | {"max_batch_tokens": self._work.step_rows * self._work.row_tokens}
        if is_chunked and self._fullness(whole, traced=False)[0] <= 1 and self._has_disk(whole):
            if not self._can_run(whole) or self._fullness(whole)[0] > 1:  # fewer rows would save only RAM
                return False
            return self._fits(whole) or self._fits(rung.flags)
        return self._fits(rung.flags)

    def _fastest(self, first: _Rung, below: list[_Rung]) -> _Flags:
        """A leaner rung leaves more room for weights. That can win, unless the device bounds the step already."""
        best = self._filled(first.flags)
        for rung in below if first.competes and self._places_weights(best) else ():
            if not self._waits_for_copies(best):
                break
            if rung.competes and self._has_room(rung):
                best = min(best, self._filled(rung.flags), key=self._cost)
        return best

    def _filled(self, flags: _Flags) -> _Flags:
        """Spend the room that is left: on a step's rows, and then on whatever bounds the step."""
        args, flags = self._args, self._with_more_rows(flags)
        if args.eval_only:
            return self._placed(self._with_more_evaluated(flags))
        if not self._places_weights(flags):
            return self._with_less_work(flags)
        best = self._placed(flags)
        if not self._waits_for_copies(best):
            best = min(self._placed(self._with_less_work(flags)), best, key=self._cost)
        return best

    def _places_weights(self, flags: _Flags) -> bool:
        """Under the user's own --frozen_device, all weights go there."""
        return "frozen_device" in flags

    def _placed(self, flags: _Flags) -> _Flags:
        """Blocks stay on the GPU while it has room, and then in RAM. The rest go to --frozen_device."""
        if not self._places_weights(flags):
            return flags

        def with_most(name: str, most: int, fits: Callable[[_Flags], bool]) -> _Flags:
            most = most if self._is_valid(flags | {name: 1}) else 0
            count = bisect.bisect(range(1, most + 1), False, key=lambda count: not fits(flags | {name: count}))
            return flags | {name: count} if count else flags

        def leaves_ram(flags: _Flags) -> bool:
            is_given = self._args.max_host_memory or not self._on_gpu
            return self._fits(flags) and (bool(is_given) or self._fullness(flags)[1] <= _MOST_OF_FREE_RAM)

        blocks = len(self._work.blocks)
        if self._on_gpu:
            flags = with_most("gpu_blocks", blocks, self._fits)
        if flags["frozen_device"] == "disk":
            flags = with_most("ram_blocks", 1 + blocks - flags.get("gpu_blocks", 0), leaves_ram)
        return flags

    def _row_splits(self) -> list[_Flags]:
        """The ways to split a step's rows with images into equal micro-batches, smallest first."""
        names, rows = ("per_device_train_batch_size", "gradient_accumulation_steps"), self._work.step_rows
        loses_negatives = self._args.task == "retrieval" and not getattr(self._args, "grad_cache", False)
        if loses_negatives or not all(map(self._is_free, names)):
            return []
        return [dict(zip(names, (size, rows // size), strict=True)) for size in range(1, rows + 1) if rows % size == 0]

    def _with_more_rows(self, flags: _Flags) -> _Flags:
        """Micro-batches that keep the device busy, and that hide the upload of the weights."""
        step_tokens = self._work.step_rows * self._work.row_tokens
        if "max_batch_tokens" in flags:
            full = _FULL_TOKENS[self._machine.kind][self._streams(flags)]
            most = step_tokens if "max_chunk_tokens" in flags else min(full, step_tokens)
            flags = self._in_rows(flags, "max_batch_tokens", most)
        if "per_device_train_batch_size" in flags:
            flags = self._largest([flags | split for split in self._row_splits()])
        return flags

    def _with_less_work(self, flags: _Flags) -> _Flags:
        """Larger chunks, or fewer blocks that are recomputed."""
        if flags.get("max_chunk_tokens", 0) >= self._work.row_tokens:
            most = min(_FULL_TOKENS[self._machine.kind][0], flags["max_batch_tokens"])
            return self._in_rows(flags, "max_chunk_tokens", most)
        if "gradient_checkpointing" in flags and not flags.get("offload_activations"):
            fewer = [flags | {"checkpointed_blocks": count} for count in range(len(self._work.blocks) - 1, 0, -1)]
            return self._largest([flags, *fewer, flags | {"gradient_checkpointing": False}])
        return flags

    def _with_more_evaluated(self, flags: _Flags) -> _Flags:
        """Larger batches for evaluation and for sampling."""
        for name, generates in {
            "per_device_eval_batch_size": self._args.eval_generate,
            "sampling_batch_size": True,
        }.items():
            most = _GENERATED_ROWS if generates and self._streams(flags) else getattr(self._args, name)
            if name in flags:
                if not generates and "max_chunk_tokens" in flags:  # more long rows would gain nothing
                    most = min(most, math.ceil(_FULL_TOKENS[self._machine.kind][1] / self._work.row_tokens))
                flags = self._largest([flags | {name: rows} for rows in range(1, most + 1)])
        return flags

    def _in_rows(self, flags: _Flags, name: str, most_tokens: float) -> _Flags:
        row = self._work.row_tokens
        counts = range(flags[name] // row, 1 + math.ceil(most_tokens / row))
        return self._largest([flags | {name: count * row} for count in counts] or [flags])

    def _streams(self, flags: _Flags) -> bool:
        return bool(flags.get("frozen_device") or self._args.frozen_device)

    def _largest(self, options: list[_Flags]) -> _Flags:
        """About the last that fits of `options`, which need more and more. The first is known to fit."""
        low, high = 0, len(options) - 1
        if self._fits(options[high]):
            return options[high]
        for _ in range(2):  # memory grows nearly in a straight line, and each plan takes a trace
            below, above = self._fullness(options[low]), self._fullness(options[high])
            shares = [(1 - start) / (end - start) for start, end in zip(below, above, strict=True) if end > 1]
            guess = min(low + max(1, int(min(shares, default=0.5) * (high - low))), high - 1)
            if guess > low:
                low, high = (guess, high) if self._fits(options[guess]) else (low, guess)
        return options[low]

    def _cost(self, flags: _Flags) -> tuple[bool, float]:
        return self._writes(flags) > _MOST_WRITES, self._time(flags)["step_seconds"]

    def _waits_for_copies(self, flags: _Flags) -> bool:
        return not self._args.eval_only and self._time(flags)["bound_by"] in ("bus", "disk")

    def _time(self, flags: _Flags) -> dict[str, Any]:
        return estimate_step(self._workload(flags), self._plan(flags)["disk_write_bytes_per_step"], self._speeds)

    @functools.cached_property
    def _speeds(self) -> Speeds:
        """The first rank's, so that all choose alike."""
        speeds = on_main(lambda: find_speeds(self._on_gpu, self._work.policy.autocast_dtype)[0])
        if hasattr(gpu_module(), "reset_peak_memory_stats"):
            gpu_module().reset_peak_memory_stats()  # measuring is no part of the run
        return speeds

    def _writes(self, flags: _Flags) -> int:
        return self._plan(flags)["disk_write_bytes_per_step"] * (self._work.steps or 0)

    def _spare_disk(self, flags: _Flags) -> None:
        steps, writes = self._work.steps or 0, self._writes(flags)
        if flags.get("frozen_device") != "disk" or writes <= _MOST_WRITES:
            return
        placement = {name: flags[name] for name in ("frozen_device", *PLACEMENT_FLAGS) if name in flags}
        in_memory = {name: value for name, value in flags.items() if name not in ("gradient_device", "ram_blocks")}
        if self._on_gpu:
            host = _in_ram(self._plan(in_memory | {"frozen_device": "cpu"}))
            remedy = f"{size_text(needed_bytes(host, 'host'))} of host memory (--max_host_memory) would avoid them"
        else:
            remedy = "a larger --max_memory would avoid them"
        raise UsageError(
            f"This run fits only with its weights on the disk, where it would write {size_text(writes)} and wear the "
            f"drive. At most {int(steps * _MOST_WRITES / writes):,} steps, with more rows in each "
            f"(--gradient_accumulation_steps), keep the writes below {size_text(_MOST_WRITES)}, and {remedy}. "
            f"Pass {_as_flags(placement)} to accept them."
        )

    def _nothing_fits(self) -> UsageError:
        leanest = self._ladder(self._methods()[0][-1])[-1].flags
        self.require_disk(leanest)
        plan = self._plan(leanest)
        least = f"--max_memory {_rounded_up(needed_bytes(plan['peak_memory_bytes'], self._machine.kind))}"
        if self._fullness(leanest)[1] > 1:
            least += f" --max_host_memory {_rounded_up(needed_bytes(_in_ram(plan), 'host'))}"
        remedies = ", or ".join(self._remedies())
        return UsageError(
            f"No memory flags make this run fit {self._machine}. The least is {least}, with "
            f"{_as_flags(_changes(self._args, leanest))}." + (f" It would fit {remedies}." if remedies else "")
        )

    def _remedies(self) -> Iterator[str]:
        """Changes of the user's flags, each of which has been planned and fits."""
        args, work = self._args, self._work

        def helps(change: _Flags, freed: frozenset[str] = frozenset()) -> bool:
            changed = _with(args, change)
            vars(changed)["given"] = (args.given | change.keys()) - freed
            data = "its images change" if "image_size" in change else self._data
            try:
                changed.__post_init__()
                search = _Search(self._outline_run, changed, self._machine, data, self._traces)
                return search.least_that_fits() is not None
            except UsageError:
                return False

        if fixed := frozenset(name for name in _REASONS if not self._is_free(name)):
            defaults = {name: self._fields[name].default for name in fixed}
            if helps(defaults, freed=fixed):
                yield f"if you left out --{' and --'.join(sorted(fixed))}"
        size, side = ("image_size", work.image_side) if work.image_side else ("max_length", work.length)
        choices: list[list[_Flags]] = [[{size: side // share} for share in (2, 4, 8, 16) if side // share > 1]]
        if not (args.max_memory or args.max_host_memory or args.resumed):
            choices.append([{"max_memory": f"{int(self._machine.device) // 10**6}MB"}])  # allows a smaller method
        choices += [[{"optim": "spectral"}]] if not (work.policy.factored or args.eval_only) else []
        choices += [[{"max_instant_params": "15%linear"}]] if getattr(args, "max_instant_params", None) == "0" else []
        if getattr(args, "task", None) == "retrieval" and not getattr(args, "grad_cache", True):
            choices.append([{"grad_cache": True}])
        for changes in choices:
            if change := next(filter(helps, changes), None):
                yield f"with {_as_flags(change)}"

    def _fits(self, flags: _Flags) -> bool:
        if not self._has_disk(flags) or max(self._fullness(flags, traced=False)) > 1:
            return False
        return self._can_run(flags) and max(self._fullness(flags)) <= 1

    def _can_run(self, flags: _Flags) -> bool:
        """Not every model can run in chunks."""
        try:
            return "max_chunk_tokens" not in flags or self._plan(flags)["activations_from"] == TRACED
        except UsageError:
            return False

    def _fullness(self, flags: _Flags, traced: bool = True) -> tuple[float, float]:
        """The shares of the device's and the host's room that a plan takes."""
        plan, machine = self._plan(flags, traced), self._machine
        device, host = max(1, usable_bytes(machine.device, machine.kind)), max(1, usable_bytes(machine.host, "host"))
        return plan["peak_memory_bytes"] / device, _in_ram(plan) / host

    def _has_disk(self, flags: _Flags) -> bool:
        plan = self._plan(flags, traced=False)
        return not plan["disk"]["peak_memory_bytes"] or plan["disk_bytes"] <= self._machine.disk

    def _plan(self, flags: _Flags, traced: bool = True) -> dict[str, Any]:
        key, known = (frozenset(flags.items()), traced), len(self._traces)
        if key not in self._plans:
            self._plans[key] = plan_memory(self._workload(flags), traced)
        if len(self._traces) > known and PartialState().is_main_process:
            needed = needed_bytes(self._plans[key]["peak_memory_bytes"], self._machine.kind)
            say(f"  {size_text(needed)}: {_as_flags(_changes(self._args, flags))}")
        return self._plans[key]

    def _workload(self, flags: _Flags) -> Workload:
        quick = {name: flags[name] for name in QUICK_FLAGS if name in flags}
        flags = {name: value for name, value in flags.items() if name not in quick}
        key = frozenset(flags.items())
        if key not in self._workloads:
            args = _with(self._args, flags | {"dry_run": True, "dry_run_device": self._machine.kind})
            outline = dataclasses.replace(self._outline_run(args), traces=self._traces)
            self._workloads[key] = Workload(outline, args, self._machine.ranks, self._data)
        return self._workloads[key].changed(quick)

    def _is_valid(self, flags: _Flags) -> bool:
        """Whether the script takes these flags beside the user's."""
        try:
            _with(self._args, flags).__post_init__()
        except UsageError:
            return False
        return True

    def _is_free(self, name: str) -> bool:
        return name in self._fields and (name not in self._args.given or getattr(self._args, name) is None)

    def _unset(self, flags: _Flags) -> _Flags:
        return {name: value for name, value in flags.items() if self._is_free(name)}


def _in_ram(plan: dict[str, Any]) -> int:
    return plan["host"]["peak_memory_bytes"] + (plan["peak_memory_bytes"] if gpu_shares_ram() else 0)


def _with(args: Any, flags: _Flags) -> Any:
    """A copy. A storage type among `flags` counts as given, so that no default replaces it."""
    changed = copy.copy(args)
    vars(changed).update(flags, given=args.given | ({"frozen_dtype"} & flags.keys()))
    return changed


def _changes(args: Any, flags: _Flags) -> _Flags:
    return {name: value for name, value in flags.items() if value != getattr(args, name)}


def _size(args: TrainingArguments, name: str) -> float:
    text = getattr(args, name)
    try:
        return convert_file_size_to_int(text.upper().replace(" ", "")) if text else math.inf
    except (ValueError, OverflowError):
        raise UsageError(f"--{name} takes a size such as 8GB or 2GiB, not {text!r}.") from None


def _rounded_up(size: float) -> str:
    return f"{math.ceil(size / 1e8) / 10}GB"


def _as_flags(flags: _Flags) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items()) or "the flags as they are"
