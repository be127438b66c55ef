"""Plans a run under other memory flags, and says whether they fit the machine and how fast they are."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from common.args import UsageError
from common.base.console import Detail, say
from common.base.distributed import on_main
from common.base.gpu import gpu_module
from common.data import Splits
from common.run.outline import Outline

from .describe import as_flags, size_text
from .hardware import Speeds, find_speeds, in_ram, needed_bytes, usable_bytes
from .machine import Machine
from .planner import plan_memory
from .timing import estimate_step
from .trace import TRACED
from .workload import QUICK_FLAGS, Workload

Flags = dict[str, Any]
_MOST_WRITES = 10e12  # bytes in a run: a sixtieth of the life of a common drive


@dataclasses.dataclass
class Trials:
    """Each method takes flags to set in a copy of `args`. A traced plan takes seconds, and any other next to none."""

    outline_run: Callable[[Any], Outline]
    args: Any
    machine: Machine
    data: Splits | str  # see `read_data`
    traces: dict[Any, Any]  # see `Outline`

    def __post_init__(self) -> None:
        self.on_gpu = self.machine.kind == "gpu"
        self.fields = {field.name: field for field in dataclasses.fields(self.args)}
        self._workloads: dict[frozenset, Workload] = {}
        self._plans: dict[tuple[frozenset, bool], dict[str, Any]] = {}
        self.work = self.workload({})

    def is_valid(self, flags: Flags) -> bool:
        """Whether the script takes these flags beside the user's."""
        try:
            with_flags(self.args, flags).__post_init__()
        except UsageError:
            return False
        return True

    def is_free(self, name: str) -> bool:
        """Whether the user has left this flag to be chosen."""
        return name in self.fields and (name not in self.args.given or getattr(self.args, name) is None)

    def free(self, flags: Flags) -> Flags:
        return {name: value for name, value in flags.items() if self.is_free(name)}

    def changes(self, flags: Flags) -> Flags:
        return {name: value for name, value in flags.items() if value != getattr(self.args, name)}

    def fits(self, flags: Flags) -> bool:
        if not self.has_disk(flags) or max(self.fullness(flags, traced=False)) > 1:
            return False
        return self.can_run(flags) and max(self.fullness(flags)) <= 1

    def can_run(self, flags: Flags) -> bool:
        """Not every model can run in chunks."""
        try:
            return "max_chunk_tokens" not in flags or self.plan(flags)["activations_from"] == TRACED
        except UsageError:
            return False

    def fullness(self, flags: Flags, traced: bool = True) -> tuple[float, float]:
        """The shares of the device's and the host's room that a plan takes."""
        plan, machine = self.plan(flags, traced), self.machine
        device, host = max(1, usable_bytes(machine.device, machine.kind)), max(1, usable_bytes(machine.host, "host"))
        return plan["peak_memory_bytes"] / device, in_ram(plan) / host

    def has_disk(self, flags: Flags) -> bool:
        plan = self.plan(flags, traced=False)
        return not plan["disk"]["peak_memory_bytes"] or plan["disk_bytes"] <= self.machine.disk

    def wear(self, flags: Flags) -> float:
        """The run's writes to working files, as a share of those that it may make unasked."""
        return self.plan(flags)["disk_write_bytes_per_step"] * (self.work.steps or 0) / _MOST_WRITES

    def time(self, flags: Flags) -> dict[str, Any]:
        return estimate_step(self.workload(flags), self.plan(flags)["disk_write_bytes_per_step"], self._speeds)

    def plan(self, flags: Flags, traced: bool = True) -> dict[str, Any]:
        key, known = (frozenset(flags.items()), traced), len(self.traces)
        if key not in self._plans:
            self._plans[key] = plan_memory(self.workload(flags), traced)
        if len(self.traces) > known:
            needed = needed_bytes(self._plans[key]["peak_memory_bytes"], self.machine.kind)
            say(Detail(f"  {size_text(needed)} with {as_flags(self.changes(flags)) or 'the flags as they are'}"))
        return self._plans[key]

    def workload(self, flags: Flags) -> Workload:
        quick = {name: flags[name] for name in QUICK_FLAGS if name in flags}
        flags = {name: value for name, value in flags.items() if name not in quick}
        key = frozenset(flags.items())
        if key not in self._workloads:
            args = with_flags(self.args, flags | {"dry_run": True, "dry_run_device": self.machine.kind})
            outline = dataclasses.replace(self.outline_run(args), traces=self.traces)
            self._workloads[key] = Workload(outline, args, self.machine.ranks, self.data)
        return self._workloads[key].changed(quick)

    @functools.cached_property
    def _speeds(self) -> Speeds:
        """The first rank's, so that all choose alike."""
        speeds = on_main(lambda: find_speeds(self.on_gpu, self.work.policy.autocast_dtype)[0])
        if hasattr(gpu_module(), "reset_peak_memory_stats"):
            gpu_module().reset_peak_memory_stats()  # measuring is no part of the run
        return speeds


def with_flags(args: Any, flags: Flags) -> Any:
    """A copy. A storage type among `flags` counts as given, so that no default replaces it."""
    changed = copy.copy(args)
    vars(changed).update(flags, given=args.given | ({"frozen_dtype"} & flags.keys()))
    return changed
