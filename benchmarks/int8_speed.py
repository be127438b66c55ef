"""Times examples/int8_matmul.py beside the recipe and Trainer's LoRA and QLoRA, on a few blocks of Llama-3.1-8B.

    python -m benchmarks.int8_speed --output_dir outputs/int8

The weights are random, and the vocabulary is cut in proportion to the blocks. With --profile, it instead splits the
time of one block's linear layers into their products and the rest. On a CPU it counts the CPU time of one thread.
"""

import argparse
import copy
import dataclasses
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from common.base.gpu import best_precision
from common.base.memory import keep_heap
from common.freezing.policy import FLOAT_DTYPES
from examples.int8_matmul import Int8Linear

from .gpu_check import speed
from .gpu_check.inputs import FULL, Machine, Scale, Setup, inspect_machine, write_inputs
from .gpu_check.jobs import Jobs
from .shapes import save_random_weights

_LAYERS = {"q, o": (4096, 4096), "k, v": (1024, 4096), "gate, up": (14336, 4096), "down": (4096, 14336)}
_HOUR = 3600


def _machine() -> Machine:
    """In 16 bits on a CPU too, if it is fast at them: fp32 would be too easy to beat."""
    return dataclasses.replace(Machine(**inspect_machine(toy=True)), timed_precision=best_precision(on_cpu_too=True))


def _timed(machine: Machine, run: Callable[[], Any]) -> Any:
    """On a CPU, by a clock that other programs do not advance."""
    if machine.device != "cpu":
        return run()
    torch.set_num_threads(1)
    with patch.object(time, "perf_counter", time.process_time):
        return run()


def compare(machine: Machine, blocks: int, rows: int, length: int, output_dir: Path) -> None:
    shape = copy.deepcopy(FULL.shape)
    shape.vocab_size, shape.num_hidden_layers = shape.vocab_size * blocks // shape.num_hidden_layers, blocks
    with tempfile.TemporaryDirectory(dir=output_dir) as work, Jobs(output_dir, Path(work), float("inf")) as jobs:
        jobs.start_method = "spawn"  # so that no run inherits another's memory or compiled code
        setup = Setup(machine, Scale(32, f"{blocks} blocks", shape, rows, length, ()), Path(work))
        write_inputs(setup)
        save_random_weights(shape, setup.model("shape"))
        flags: dict[str, Any] = {"max_instant_params": f"{max(15, 30 // blocks)}%linear"}  # room for the largest layer
        flags["max_batch_tokens"] = 2 * length  # as Trainer takes them
        runs = {
            "The recipe": partial(speed.time_recipe, setup, machine.free_bytes, flags),
            "The recipe, int8": partial(speed.time_int8, setup, flags),
            **{method: partial(speed.time_trainer, setup, method) for method in ("LoRA", "QLoRA")},
        }
        print(f"{machine.name}, {machine.timed_precision.replace('no', 'fp32')}, {machine.software}\n")
        print("| Run | Tokens/s | Last loss |\n|---|--:|--:|")
        for name, run in runs.items():
            outcome = jobs.run(name, partial(_timed, machine, run), _HOUR)
            cells = outcome.value and f"{outcome.value['tokens_per_second']:,.2f} | {outcome.value['loss']:.3f}"
            print(f"| {name} | {cells or outcome.reason or 'out of memory'} |", flush=True)


def profile(machine: Machine, tokens: int) -> None:
    """Forward and backward of frozen layers."""
    keep_heap()  # as in a run
    device, dtype = torch.device(machine.device), FLOAT_DTYPES[machine.timed_precision]

    def milliseconds(action: Callable[[], object]) -> float:
        times = []
        for _ in range(4):  # the first compiles, and the next may still grow the heap
            start = time.perf_counter()
            action()
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter() - start)
        return 1000 * min(times)

    def both_ways(product: Callable, inputs: torch.Tensor, weight: torch.Tensor) -> None:
        outputs = product(inputs, weight)
        torch.autograd.grad(outputs, inputs, outputs.detach())

    def integer_products(codes: torch.Tensor, *others: torch.Tensor) -> None:
        inputs, gradient, transposed = others
        torch._int_mm(inputs, codes.T)
        torch._int_mm(gradient, transposed.T)

    print("| Layer | Exact, ms | int8, ms | Of that, the integer products |\n|---|--:|--:|--:|")
    for name, (height, width) in _LAYERS.items():
        inputs = torch.randn(tokens, width, dtype=dtype, device=device, requires_grad=True)
        weight = torch.randn(height, width, dtype=dtype, device=device)
        shapes = (height, width), (tokens, width), (tokens, height), (width, height)
        codes = [torch.ones(shape, dtype=torch.int8, device=device) for shape in shapes]
        actions = [partial(both_ways, way, inputs, weight) for way in (torch.nn.functional.linear, Int8Linear.apply)]
        times = map(milliseconds, [*actions, partial(integer_products, *codes)])
        print(f"| {name} | {' | '.join(f'{one:,.1f}' for one in times)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/int8"), help="gets each run's log")
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--rows", type=int, default=FULL.rows, choices=range(2, 65, 2), metavar="EVEN")
    parser.add_argument("--length", type=int, default=FULL.length)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    machine = _machine()
    if args.profile:
        return _timed(machine, partial(profile, machine, args.rows * args.length))
    args.output_dir.mkdir(parents=True, exist_ok=True)
    compare(machine, args.blocks, args.rows, args.length, args.output_dir)


if __name__ == "__main__":
    main()
