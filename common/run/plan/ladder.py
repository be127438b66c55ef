"""The first half of fitting: goes down a ladder of ways to save memory, to the first rung that fits."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from common.model.recompute import recomputable_parts

from .trials import Flags, Trials

# Tokens at once beyond which memory is better spent on not recomputing: resident, and with copies to hide.
FULL_TOKENS = {"gpu": (4096, 16384), "cpu": (1024, 2048)}


class Rung(NamedTuple):
    flags: Flags
    competes: bool = False  # with the later rungs that also do, by the planned time of a step


def rungs_that_may_fit(trials: Trials) -> list[Rung]:
    """The first rung that fits, with the largest method that has one, and the rungs below it. Empty if none fits."""

    def fits_device(method: Flags) -> bool:
        """If the leanest rung does not, none above it does."""
        leanest = _ladder(trials, method)[-1].flags
        return all(trials.fullness(leanest, traced)[0] <= 1 for traced in (False, True))

    def methods() -> Iterator[Flags]:
        (first, *smaller), quantised = _methods(trials)
        yield first
        # Each plan takes a trace, so do not go through smaller and smaller active sets one by one.
        if smaller and fits_device(smaller[-1]):
            yield from smaller[bisect.bisect(smaller, False, key=fits_device) :]
        yield from quantised

    for method in methods():
        if rungs := list(itertools.dropwhile(lambda rung: not has_room(trials, rung), _ladder(trials, method))):
            return rungs
    return []


def leanest_flags(trials: Trials) -> Flags:
    """The last rung, with the smallest active set."""
    return _ladder(trials, _methods(trials)[0][-1])[-1].flags


def has_room(trials: Trials, rung: Rung) -> bool:
    """Chunks are tried on a whole step first. That usually fits, and then saves a trace."""
    is_chunked = {"max_chunk_tokens", "max_batch_tokens"} <= rung.flags.keys()
    whole = rung.flags | {"max_batch_tokens": trials.work.step_rows * trials.work.row_tokens}
    if is_chunked and trials.fullness(whole, traced=False)[0] <= 1 and trials.has_disk(whole):
        if not trials.can_run(whole) or trials.fullness(whole)[0] > 1:  # fewer rows would save only RAM
            return False
        return trials.fits(whole) or trials.fits(rung.flags)
    return trials.fits(rung.flags)


def chosen_before(trials: Trials) -> Flags:
    """For the run that is resumed. What the user has set since then stays, and the resume names the difference."""
    smaller, before = trials.work.outline.smaller, (trials.args.resumed.get("chosen") or {}).items()
    return {name: value for name, value in before if trials.is_free(name) or {name: value} in smaller}


def row_splits(trials: Trials) -> list[Flags]:
    """The ways to split a step's rows with images into equal micro-batches, smallest first."""
    names, rows = ("per_device_train_batch_size", "gradient_accumulation_steps"), trials.work.step_rows
    loses_negatives = trials.args.task == "retrieval" and not getattr(trials.args, "grad_cache", False)
    if loses_negatives or not all(map(trials.is_free, names)):
        return []
    return [dict(zip(names, (size, rows // size), strict=True)) for size in range(1, rows + 1) if rows % size == 0]


def _methods(trials: Trials) -> tuple[list[Flags], list[Flags]]:
    """Smaller and smaller active sets, and quantised weights. Only a limit that the user gives allows either."""
    args = trials.args
    as_it_is = trials.free({"frozen_dtype": args.frozen_dtype})
    if args.resumed:
        before = chosen_before(trials)
        fixed = {name: before[name] for name in before if not trials.fields[name].metadata.get("may_change")}
        return [as_it_is | fixed], []
    if not (args.max_memory or args.max_host_memory):
        return [as_it_is], []
    methods: list[Flags] = [{}] if args.eval_only else [{}, *trials.work.outline.smaller]
    quantised = [methods[-1] | {"frozen_dtype": kind} for kind in ("int8", "nf4") if as_it_is]
    return methods, list(filter(trials.is_valid, quantised))


def _ladder(trials: Trials, method: Flags) -> list[Rung]:
    """Where weights, gradients, activations and state can be, about fastest first, with the least at once."""
    args, work, on_gpu, least = trials.args, trials.work, trials.on_gpu, method | _least_at_once(trials)
    activations = {"offload_activations": True}
    activations = activations if not args.eval_only and trials.is_valid(least | activations) else {}
    state = {"secondary_device": "cpu"} if on_gpu and not work.policy.factored else {}
    # Streamed weights should go up once for all of a step's rows: in one piece, or else in chunks.
    uploads: list[Flags] = [{}]
    if on_gpu and "max_batch_tokens" in least and work.step_rows > 1:
        uploads = [{"max_batch_tokens": work.step_rows * work.row_tokens}]
        uploads += [activations | {"max_chunk_tokens": work.row_tokens, "max_batch_tokens": 2 * work.row_tokens}]

    rungs = [Rung({}), Rung(activations)] if on_gpu else [Rung({})]
    devices = ["cpu", "disk"] if on_gpu else ["disk"]
    if method.get("frozen_dtype") in ("int8", "nf4"):
        devices = []  # streaming has been tried, and takes less
    for device in [args.frozen_device] if args.frozen_device and devices else devices:
        streamed = {"frozen_device": device}
        for active, rows in itertools.product(({"offload_active": False}, {}), uploads):
            rungs.append(Rung(streamed | active | rows, competes=True))
        # Each of these saves more, and costs more, than all before it.
        savings = [{}, activations if on_gpu or device == "disk" else {}, _stretches(trials), state]
        savings += [{"gradient_device": "disk"}] if device == "disk" and work.policy.factored else []
        for saving in savings:
            if trials.is_valid(least | trials.free(streamed | saving)):
                streamed = streamed | saving
                rungs.append(Rung(streamed))
    if state and not any(trials.is_valid(least | rung.flags) for rung in rungs if "frozen_device" in rung.flags):
        rungs.append(Rung(activations | state))
    ladder = [Rung(least | trials.free(rung.flags), rung.competes) for rung in rungs]
    return [rung for rung in ladder if trials.is_valid(rung.flags)] or [Rung(method)]


def _least_at_once(trials: Trials) -> Flags:
    """One row at a time, with every block recomputed."""
    work, least = trials.work, dict[str, object](per_device_eval_batch_size=1)
    if work.replayed.sampled:
        least["sampling_batch_size"] = 1
    if not trials.args.eval_only:
        least |= next(iter(row_splits(trials)), {}) if work.image_side else {"max_batch_tokens": work.row_tokens}
        least |= {"gradient_checkpointing": True} if recomputable_parts(work.model) else {}
    return trials.free(least)


def _stretches(trials: Trials) -> Flags:
    """Chunks that are shorter than a row, if rows are long and the model can run so."""
    work, device = trials.work, "cpu" if trials.on_gpu else "disk"
    stretches = {"max_chunk_tokens": FULL_TOKENS[trials.machine.kind][0]}
    if work.length <= stretches["max_chunk_tokens"] or trials.args.eval_only:
        return {}
    lean = {"per_device_eval_batch_size": 1, "max_batch_tokens": work.row_tokens, "frozen_device": device}
    flags = trials.free(lean | {"gradient_checkpointing": True, "offload_activations": True} | stretches)
    return stretches if trials.is_valid(flags) and trials.can_run(flags) else {}
