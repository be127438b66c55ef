"""The time that switches take in a run of train_random_linear.py, and its memory over them.

    python -m benchmarks.switching --model_name_or_path HuggingFaceTB/SmolLM2-135M --dataset demo --max_steps 50 \\
        --frozen_dtype nf4 --output_dir outputs/switching

All flags go to the script. A switch is freezing, thawing and moving optimizer state.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import train_random_linear
from common.args import parse_args
from common.freezing import Weights
from common.optim import RotatingOptimizer

from .meter import _synchronized_clock
from .rows import read_jsonl
from .tables import MIB


def _timed(function: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
    def timed(*args: Any, **options: Any) -> None:
        start = _synchronized_clock()
        function(*args, **options)
        seconds.append(_synchronized_clock() - start)

    return timed


def main(argv: list[str] | None = None) -> None:
    argv = [*(sys.argv[1:] if argv is None else argv), "--logging_steps", "1"]
    folder = Path(parse_args(train_random_linear.Arguments, argv).output_dir)
    activating: list[float] = []
    following: list[float] = []
    with (
        mock.patch.object(Weights, "activate", _timed(Weights.activate, activating)),
        mock.patch.object(RotatingOptimizer, "follow", _timed(RotatingOptimizer.follow, following)),
    ):
        train_random_linear.main(argv)
    steps = [line for line in read_jsonl(folder / "metrics.jsonl") if "memory_bytes" in line]
    switching, training = sum(activating + following), steps[-1]["train_seconds"]
    print(f"{len(following)} switches took {switching:.1f} of {training:.1f} seconds: {switching / training:.1%}.")
    quarters = [steps[len(steps) * part // 4 : len(steps) * (part + 1) // 4] for part in range(4)]
    peaks = [f"{max(step['memory_bytes'] for step in quarter) / MIB:,.0f}" for quarter in quarters if quarter]
    print(f"Most MiB after a step, in each quarter of the run: {', '.join(peaks)}.")


if __name__ == "__main__":
    main()
