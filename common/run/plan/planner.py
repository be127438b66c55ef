"""Plans a run's memory, disk and time from the model's config and the data, and reports that for --dry_run."""

import json
from pathlib import Path
from typing import Any

from common.base import UsageError
from common.base.console import say
from common.base.distributed import on_main
from common.base.files import set_aside, write_atomically
from common.model.samples import WRITTEN_TOKENS
from common.optim import lr_schedule
from common.optim.auto_rate import SAMPLES
from common.run.optimizer_checks import require_countable, require_shardable
from common.run.outline import require_fitted

from .describe import describe_plan
from .footprint import Footprint, Usage
from .timing import plan_time
from .trace import TRACED, Trace, find_trace, least_trace
from .workload import Workload

_PROBED_TOKENS = 512  # at once by --learning_rate auto, or else one row
_PROMPTS = 256  # traced at once: so many that nearly all of the activations grow with their number


def report_plan(work: Workload, report: list[str]) -> None:
    args, optimizer = work.args, work.outline.optimizer
    if args.fsdp and work.ranks == 1:
        raise UsageError("--fsdp needs several processes. Add --dry_run_processes N, or remove it.")
    lr_schedule(args, work.steps or 1000)  # refuses what the run would refuse
    if args.fsdp:
        require_shardable(optimizer)
    require_countable(optimizer, dict(work.model.named_parameters()), work.shards)
    require_fitted(args)

    def plan_and_report() -> None:
        if args.chosen is None:
            say("Planning…")
        plan = plan_memory(work)
        plan |= plan_time(work, plan["disk_write_bytes_per_step"])
        for line in describe_plan(plan, work, report):
            say(line)
        if args.output_dir:
            try:
                Path(args.output_dir).mkdir(parents=True, exist_ok=True)
                path = Path(args.output_dir, "plan.json")
                if path.exists() and b'"total_params"' not in path.read_bytes():
                    if not args.overwrite_output_dir:
                        raise UsageError(f"No run wrote {path}. Pass --overwrite_output_dir, or choose another folder.")
                    set_aside(path)
                write_atomically(path, json.dumps(plan, indent=2) + "\n")
            except OSError as error:
                raise UsageError(f"--output_dir {args.output_dir} cannot be written: {error.strerror}.") from error

    on_main(plan_and_report)


def plan_memory(work: Workload, traced: bool = True) -> dict[str, Any]:
    """plan.json but for the times. Unless `traced`, it leaves out most of what micro-batches hold: a lower bound."""
    args, periods = work.args, work.heaviest_periods
    most_active = periods[0] if periods else set()

    def trace(active: set[str], rows: float) -> Trace:
        return (find_trace if traced else least_trace)(work, active, rows)

    def prompt_bytes(length: int) -> int:
        return find_trace(work, set(), _PROMPTS, length).peak["activations"] // _PROMPTS if traced else 0

    training = [trace(active, work.micro_batch_rows) for active in periods]
    evaluation = trace(set(), args.per_device_eval_batch_size) if work.evaluates else Trace()
    traces = [*training, evaluation]
    footprint = Footprint(work, max(one.offloaded_bytes for one in traces))
    phases = [("loading", footprint.reading()), ("loading", footprint.placing())]
    if work.evaluates:
        peak, states = evaluation.peak, 0
        if args.eval_generate and traced:  # which reads its prompts whole
            peak = find_trace(work.changed({"max_chunk_tokens": None}), set(), args.per_device_eval_batch_size).peak
            states = prompt_bytes(1)
        phases.append(("evaluation", footprint.evaluating(most_active, peak, states)))
    if work.replayed.sampled:
        predicted = trace(set(), max(1, work.replayed.predicted_tokens / work.row_tokens)).peak
        rows = min(work.replayed.together, args.sampling_batch_size)
        writing = footprint.sampling(predicted, rows, prompt_bytes(work.replayed.longest - WRITTEN_TOKENS))
        phases += [("sampling", writing), ("sampling", footprint.computing(set(), predicted))]
    for active, micro_batch in zip(periods, training, strict=True):
        phases += [
            ("forward and backward", footprint.computing(active, micro_batch.peak)),
            ("update", footprint.updating(active)),
            ("switch", footprint.switching(active)),
            ("saving", footprint.saving(active)),
        ]
        if args.learning_rate == "auto":
            probe = trace(set(), max(1, _PROBED_TOKENS // work.row_tokens))
            phases.append(("measuring the rate", footprint.probing(active, probe.peak)))
            phases.append(("measuring the rate", footprint.sampling(probe.peak, SAMPLES, prompt_bytes(1))))
    further = {place for _, usage in phases for place in usage if usage[place].total()} - {"device", "host", "disk"}
    disk = _peak(phases, "disk")
    return {
        "total_params": sum(work.sizes.values()),
        "active_params": work.elements(most_active),
        "device": args.dry_run_device,
        "num_processes": work.ranks,
        "activations_from": next((one.source for one in traces if one.source != TRACED), TRACED),
        "from_data": bool(work.splits),
        "chosen": args.chosen or {},
        **_peak(phases, "device"),
        "host": _peak(phases, "host" if work.on_gpu else "device"),
        "disk": disk,
        "other_devices": {place: _peak(phases, place) for place in sorted(further)},
        "export_bytes": footprint.export_bytes(),
        "checkpoint_bytes": footprint.checkpoint_bytes(most_active),
        "disk_bytes": disk["peak_memory_bytes"] + footprint.most_saved_bytes(most_active),
        "disk_write_bytes_per_step": footprint.disk_writes(most_active),
    }


def _peak(phases: list[tuple[str, Usage]], place: str) -> dict[str, Any]:
    by_phase: dict[str, int] = {}
    for phase, usage in phases:
        if size := usage[place].total():
            by_phase[phase] = max(size, by_phase.get(phase, 0))
    phase, usage = max(phases, key=lambda pair: pair[1][place].total())
    return {
        "peak_memory_bytes": by_phase.get(phase, 0),
        "peak_phase": phase,
        "parts": dict(+usage[place]),
        "phases": by_phase,
    }
