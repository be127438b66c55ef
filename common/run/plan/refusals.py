"""Refuses a run that does not fit its machine, and names what would."""

import dataclasses
import math
from collections.abc import Iterator

from common.args import UsageError

from .describe import as_flags, size_text
from .hardware import in_ram, needed_bytes
from .ladder import leanest_flags, rungs_that_may_fit
from .trials import Flags, Trials, with_flags
from .workload import PLACEMENT_FLAGS, QUICK_FLAGS

_MEMORY_FLAGS = (*QUICK_FLAGS, "per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing")
_MEMORY_FLAGS += ("frozen_device", "secondary_device", "frozen_dtype")


def require_disk(trials: Trials, flags: Flags) -> None:
    if not trials.has_disk(flags):
        raise UsageError(
            f"--frozen_device disk needs {size_text(trials.plan(flags, traced=False)['disk_bytes'])} in "
            f"{trials.args.output_dir} for working files, checkpoints and the export, and has room for "
            f"{size_text(trials.machine.disk)}. Free some space, give another --output_dir, lower "
            "--save_total_limit, or use --frozen_device cpu."
        )


def refuse_wear(trials: Trials, flags: Flags) -> None:
    """Only the user may choose to wear a drive."""
    steps, wear = trials.work.steps or 0, trials.wear(flags)
    if flags.get("frozen_device") != "disk" or wear <= 1:
        return
    writes = steps * trials.plan(flags)["disk_write_bytes_per_step"]
    placement = {name: flags[name] for name in ("frozen_device", *PLACEMENT_FLAGS) if name in flags}
    remedy = "a larger --max_memory"
    if trials.on_gpu:
        in_memory = {name: value for name, value in flags.items() if name not in ("gradient_device", "ram_blocks")}
        ram = needed_bytes(in_ram(trials.plan(in_memory | {"frozen_device": "cpu"})), "host")
        remedy = f"{size_text(ram)} of RAM (--max_host_memory)"
    raise UsageError(
        f"This run fits only with its weights on disk, where it would write {size_text(writes)} and wear the drive. "
        f"At most {int(steps / wear):,} steps, with more rows in each (--gradient_accumulation_steps), keep the "
        f"writes below {size_text(writes / wear)}, and {remedy} would avoid them. "
        f"Pass {as_flags(placement)} to accept them."
    )


def nothing_fits(trials: Trials) -> UsageError:
    leanest = leanest_flags(trials)
    require_disk(trials, leanest)
    plan = trials.plan(leanest)
    least = f"--max_memory {_rounded_up(needed_bytes(plan['peak_memory_bytes'], trials.machine.kind))}"
    if trials.fullness(leanest)[1] > 1:
        least += f" --max_host_memory {_rounded_up(needed_bytes(in_ram(plan), 'host'))}"
    remedies = ", or ".join(_remedies(trials))
    return UsageError(
        f"No memory flags make this run fit {trials.machine}. It needs at least {least}."
        + (f" It would fit {remedies}." if remedies else "")
    )


def _remedies(trials: Trials) -> Iterator[str]:
    """Changes of the user's flags, each of which has been planned and fits."""
    args, work = trials.args, trials.work

    def helps(change: Flags, freed: frozenset[str] = frozenset()) -> bool:
        changed = with_flags(args, change)
        vars(changed)["given"] = (args.given | change.keys()) - freed
        data = "its images change" if "image_size" in change else trials.data
        try:
            changed.__post_init__()
            return bool(rungs_that_may_fit(dataclasses.replace(trials, args=changed, data=data)))
        except UsageError:
            return False

    if fixed := frozenset(name for name in _MEMORY_FLAGS if not trials.is_free(name)):
        defaults = {name: trials.fields[name].default for name in fixed}
        if helps(defaults, freed=fixed):
            yield f"if you left out --{' and --'.join(sorted(fixed))}"
    size, side = ("image_size", work.image_side) if work.image_side else ("max_length", work.length)
    choices: list[list[Flags]] = [[{size: side // share} for share in (2, 4, 8, 16) if side // share > 1]]
    if not (args.max_memory or args.max_host_memory or args.resumed):
        choices.append([{"max_memory": f"{int(trials.machine.device) // 10**6}MB"}])  # allows a smaller method
    choices += [[{"optim": "spectral"}]] if not (work.policy.factored or args.eval_only) else []
    choices += [[{"max_instant_params": "15%linear"}]] if getattr(args, "max_instant_params", None) == "0" else []
    if getattr(args, "task", None) == "retrieval" and not getattr(args, "grad_cache", True):
        choices.append([{"grad_cache": True}])
    for changes in choices:
        if change := next(filter(helps, changes), None):
            yield f"with {as_flags(change)}"


def _rounded_up(size: float) -> str:
    return f"{math.ceil(size / 1e8) / 10}GB"
