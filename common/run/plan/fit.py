"""Fits a run to its machine: chooses the fastest memory flags whose plan fits."""

import dataclasses
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator

from common.base.console import say
from common.base.distributed import on_main
from common.base.gpu import gpu_module
from common.run.outline import Outline, device_kind, has_limit, read_data

from .describe import describe_fit
from .filling import fastest_flags
from .hardware import hold_gpu_to
from .ladder import chosen_before, rungs_that_may_fit
from .machine import Machine
from .refusals import nothing_fits, refuse_wear, require_disk
from .trials import Flags, Trials, with_flags


def fitted(outline_run: Callable[[Any], Outline], outline: Outline, args: Any, accelerator: Accelerator) -> Outline:
    """Change `args` to fit, and return the outline for them. `outline` is that of `args` as they are."""
    kind = device_kind(args, accelerator)
    machine = on_main(lambda: Machine.of(args, kind, accelerator.num_processes))
    trials = Trials(outline_run, args, machine, read_data(outline.model, args, outline.load_data), outline.traces)
    if not has_limit(args, accelerator):
        require_disk(trials, {})
        return outline

    on_main(lambda: say(f"Fitting the run to {machine}…"))
    flags = _choose(trials)
    settled = flags | {"frozen_dtype": trials.workload(flags).args.frozen_dtype}  # --frozen_device changes its default
    chosen, lines = trials.changes(settled), []
    if not args.dry_run:  # which reports for itself
        plan = trials.plan(flags) | {"chosen": chosen} | ({} if args.eval_only else trials.time(flags))
        lines = describe_fit(plan, trials.workload(flags), fitted=True)
        if kind == "gpu" and gpu_module():
            hold_gpu_to(machine.device)
    if args.eval_only and accelerator.is_main_process:  # it has no start-up summary
        for line in lines:
            say(line)
    vars(args).update(vars(with_flags(args, settled)), chosen=chosen)  # the only place where fitting changes `args`
    return dataclasses.replace(outline_run(args) if chosen else outline, traces=outline.traces, fit=lines)


def _choose(trials: Trials) -> Flags:
    flags = chosen_before(trials)  # or none, so that a run that fits as it is stays so
    if not (trials.is_valid(flags) and trials.fits(flags)):
        if not (rungs := rungs_that_may_fit(trials)):
            raise nothing_fits(trials)
        flags = fastest_flags(trials, *rungs)
        refuse_wear(trials, flags)
    return flags
