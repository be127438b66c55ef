"""The second half of fitting: spends the memory that a rung leaves free on whatever makes the run faster."""

import bisect
import functools
import math
from collections.abc import Callable

from .ladder import FULL_TOKENS, Rung, has_room, row_splits
from .trials import Flags, Trials

_MOST_OF_FREE_RAM = 0.9  # that weights fill although the disk could hold them. Other programs may grow
_GENERATED_ROWS = 256  # at once, if each new token takes an upload of the weights


def fastest_flags(trials: Trials, first: Rung, *below: Rung) -> Flags:
    """`first` fits. A leaner rung leaves more room for weights, which can win while a step waits for copies."""
    if trials.args.eval_only:
        return _placed(trials, _with_more_evaluated(trials, first.flags))
    best = _filled(trials, first.flags)
    for rung in below if first.competes and _places_weights(best) else ():
        if not _waits_for_copies(trials, best):
            break
        if rung.competes and has_room(trials, rung):
            best = min(best, _filled(trials, rung.flags), key=functools.partial(_cost, trials))
    return _with_more_evaluated(trials, best)


def _filled(trials: Trials, flags: Flags) -> Flags:
    """Room goes to a step's rows, and then to whatever bounds the step."""
    flags = _with_more_rows(trials, flags)
    if not _places_weights(flags):
        return _with_less_work(trials, flags)
    best = _placed(trials, flags)
    if not _waits_for_copies(trials, best):
        best = min(_placed(trials, _with_less_work(trials, flags)), best, key=functools.partial(_cost, trials))
    return best


def _placed(trials: Trials, flags: Flags) -> Flags:
    """Blocks stay on the GPU while it has room, and then in RAM. The rest go to --frozen_device."""
    if not _places_weights(flags):
        return flags

    def leaves_ram(flags: Flags) -> bool:
        is_given = trials.args.max_host_memory or not trials.on_gpu
        return trials.fits(flags) and (bool(is_given) or trials.fullness(flags)[1] <= _MOST_OF_FREE_RAM)

    blocks = len(trials.work.blocks)
    if trials.on_gpu and trials.is_valid(flags | {"gpu_blocks": 1}):
        flags = _with_most(flags, "gpu_blocks", blocks, trials.fits)
    if flags["frozen_device"] == "disk" and trials.is_valid(flags | {"ram_blocks": 1}):
        flags = _with_most(flags, "ram_blocks", 1 + blocks - flags.get("gpu_blocks", 0), leaves_ram)
    return flags


def _with_more_rows(trials: Trials, flags: Flags) -> Flags:
    """Micro-batches that keep the device busy, and that hide the upload of the weights."""
    step_tokens = trials.work.step_rows * trials.work.row_tokens
    if "max_batch_tokens" in flags:
        full = FULL_TOKENS[trials.machine.kind][_streams(trials, flags)]
        most = step_tokens if "max_chunk_tokens" in flags else min(full, step_tokens)
        flags = _in_rows(trials, flags, "max_batch_tokens", most)
    if "per_device_train_batch_size" in flags:
        flags = _largest(trials, [flags | split for split in row_splits(trials)])
    return flags


def _with_less_work(trials: Trials, flags: Flags) -> Flags:
    """Larger chunks, or fewer blocks that are recomputed."""
    if flags.get("max_chunk_tokens", 0) >= trials.work.row_tokens:
        most = min(FULL_TOKENS[trials.machine.kind][0], flags["max_batch_tokens"])
        return _in_rows(trials, flags, "max_chunk_tokens", most)
    if "gradient_checkpointing" in flags and not flags.get("offload_activations"):
        fewer = [flags | {"checkpointed_blocks": count} for count in range(len(trials.work.blocks) - 1, 0, -1)]
        return _largest(trials, [flags, *fewer, flags | {"gradient_checkpointing": False}])
    return flags


def _with_more_evaluated(trials: Trials, flags: Flags) -> Flags:
    """Larger batches for evaluation and for sampling."""
    args, streams = trials.args, _streams(trials, flags)
    if "per_device_eval_batch_size" in flags:
        most = _GENERATED_ROWS if args.eval_generate and streams else args.per_device_eval_batch_size
        if not args.eval_generate and "max_chunk_tokens" in flags:  # more long rows would gain nothing
            most = min(most, math.ceil(FULL_TOKENS[trials.machine.kind][1] / trials.work.row_tokens))
        flags = _largest(trials, [flags | {"per_device_eval_batch_size": rows} for rows in range(1, most + 1)])
    if "sampling_batch_size" in flags:
        flags = _with_most(
            flags, "sampling_batch_size", _GENERATED_ROWS if streams else args.sampling_batch_size, trials.fits
        )
    return flags


def _with_most(flags: Flags, name: str, most: int, fits: Callable[[Flags], bool]) -> Flags:
    """Exactly the largest count that fits, for a flag that takes no new trace."""
    count = bisect.bisect(range(1, most + 1), False, key=lambda count: not fits(flags | {name: count}))
    return flags | {name: count} if count else flags


def _in_rows(trials: Trials, flags: Flags, name: str, most_tokens: float) -> Flags:
    row = trials.work.row_tokens
    counts = range(flags[name] // row, 1 + math.ceil(most_tokens / row))
    return _largest(trials, [flags | {name: count * row} for count in counts] or [flags])


def _largest(trials: Trials, options: list[Flags]) -> Flags:
    """About the last that fits of `options`, which need more and more. The first is known to fit."""
    low, high = 0, len(options) - 1
    if trials.fits(options[high]):
        return options[high]
    for _ in range(2):  # memory grows nearly in a straight line, and each plan takes a trace
        below, above = trials.fullness(options[low]), trials.fullness(options[high])
        shares = [(1 - start) / (end - start) for start, end in zip(below, above, strict=True) if end > 1]
        guess = min(low + max(1, int(min(shares, default=0.5) * (high - low))), high - 1)
        if guess > low:
            low, high = (guess, high) if trials.fits(options[guess]) else (low, guess)
    return options[low]


def _places_weights(flags: Flags) -> bool:
    """Under the user's own --frozen_device, all weights go there."""
    return "frozen_device" in flags


def _streams(trials: Trials, flags: Flags) -> bool:
    return bool(flags.get("frozen_device") or trials.args.frozen_device)


def _waits_for_copies(trials: Trials, flags: Flags) -> bool:
    return trials.time(flags)["bound_by"] in ("bus", "disk")


def _cost(trials: Trials, flags: Flags) -> tuple[bool, float]:
    return trials.wear(flags) > 1, trials.time(flags)["step_seconds"]
