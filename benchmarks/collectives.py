"""Runs a training script as one rank, and counts the bytes of its collectives between optimizer updates."""

import argparse
import importlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = {"allreduce": "all-reduce", "allgather": "all-gather", "reducescatter": "reduce-scatter"}
_KINDS |= {"broadcast": "broadcast", "alltoall": "all-to-all", "scatter": "scatter", "gather": "gather"}
_KINDS |= {"reduce": "reduce", "send": "send"}


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


class CollectiveCounter(TorchDispatchMode):
    """Counts below Python, where FSDP's, DTensor's and the script's own collectives all pass.

    A collective counts as its whole tensor: an all-gather's output, a reduce-scatter's input. What crosses the wire
    depends on the backend's algorithm.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as local operations and collectives
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace:
            name = func.__name__.replace("_", "")
            if kind := next((kind for word, kind in _KINDS.items() if word in name), None):
                self.bytes[kind] += max(map(_size, [*args, result]))
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--script", required=True, help="the module to run, which gets all other flags")
    parser.add_argument("--counts", type=Path, required=True, help="gets the running totals after each update")
    args, rest = parser.parse_known_args()
    script = importlib.import_module(args.script)
    counter = CollectiveCounter()
    totals: list[dict[str, int]] = []
    register_optimizer_step_post_hook(lambda *_: totals.append(dict(counter.bytes)))
    with counter:
        script.main(rest)
    if os.environ.get("RANK", "0") == "0":
        args.counts.write_text(json.dumps(totals))


if __name__ == "__main__":
    main()
