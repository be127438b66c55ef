"""Plans the recommended recipe for a published shape, and replays its steps by the rules of CUDA's caching allocator.

    python -m benchmarks.plan_replay Llama-3.1-8B --max_memory 4GB --max_length 4096

Further flags go to train_random_linear.py. The steps run on fake tensors: an evaluation, and then the real draws,
forward, backward and update. The driver never refuses memory, as on Windows, so only the run's own limit makes
the allocator free its cache. The exit code is 1 if it would run out of memory under a setting that the scripts use.
"""

import argparse
import bisect
import math
import tempfile
import time
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import convert_file_size_to_int

import train_random_linear
from common.run.plan import planner, trace
from common.run.plan.fake_tensors import LiveBytes
from common.run.plan.hardware import allocator_bytes
from common.run.plan.workload import Workload

from .gpu_check.inputs import RECIPE
from .shapes import SHAPES

Event = tuple[int, int]  # an id and its bytes, which are negative for a release
MB = 1 << 20
SETTINGS: dict[str, dict[str, Any]] = {
    "expandable_segments:True": {"expandable": True},
    "max_split_size_mb:256": {"max_split": 256 * MB},
}


@dataclass
class _Block:
    start: int
    size: int
    is_large: bool
    before: "_Block | None" = None
    after: "_Block | None" = None
    used: bool = False


class Allocator:
    """Best fit in two pools, splitting and merging, and a release of the free segments at the process's limit.

    An expandable pool is one endless segment, whose pages are mapped when first used, and released in the same way.
    """

    def __init__(self, capacity: float, expandable: bool = False, max_split: float = math.inf) -> None:
        self._capacity, self._expandable, self._max_split = capacity, expandable, max_split
        self._free: dict[bool, list[tuple[int, int, _Block]]] = {False: [], True: []}
        self._live: dict[int, _Block] = {}
        self._page_users = Counter[tuple[int, int]]()
        self._end = self.reserved = self.most_reserved = 0

    def replay(self, events: list[Event]) -> bool:
        """Whether memory lasts."""
        for key, size in events:
            if size > 0:
                self._live[key] = self._allocate(-(-size // 512) * 512)
            elif key in self._live:
                self._release(self._live.pop(key))
            self.most_reserved = max(self.most_reserved, self.reserved)
        return self.most_reserved <= self._capacity

    def _allocate(self, size: int) -> _Block:
        pool = self._free[size > MB]
        index = bisect.bisect_left(pool, (size,))
        # A block above the limit is never split, so it serves only a request of nearly its size.
        too_large = self._max_split if size < self._max_split else size + 20 * MB
        block = pool.pop(index)[2] if index < len(pool) and pool[index][0] < too_large else self._new_segment(size)
        least_rest = MB + 1 if block.is_large and not self._expandable else 512
        if block.size - size >= least_rest and size < self._max_split:
            rest = _Block(block.start + size, block.size - size, block.is_large, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(pool, (rest.size, rest.start, rest))
        self._mark(block, used=True)
        return block

    def _new_segment(self, size: int) -> _Block:
        rounded = 2 * MB if size <= MB else 20 * MB if size < 10 * MB else -(-size // (2 * MB)) * 2 * MB
        if self._expandable:
            rounded = 20 << 40
        else:
            for pool in self._free.values() if self.reserved + rounded > self._capacity else ():
                self.reserved -= sum(size for size, _, block in pool if not (block.before or block.after))
                pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]
            self.reserved += rounded
        self._end += rounded
        return _Block(self._end - rounded, rounded, size > MB)

    def _release(self, block: _Block) -> None:
        self._mark(block, used=False)
        pool = self._free[block.is_large]
        for other in (block.before, block.after):
            if other and not other.used:
                del pool[bisect.bisect_left(pool, (other.size, other.start))]
                block, second = (other, block) if other.start < block.start else (block, other)
                block.size, block.after = block.size + second.size, second.after
                if block.after:
                    block.after.before = block
        bisect.insort(pool, (block.size, block.start, block))

    def _mark(self, block: _Block, used: bool) -> None:
        block.used, page = used, 20 * MB if block.is_large else 2 * MB
        pages = range(block.start // page, (block.start + block.size - 1) // page + 1) if self._expandable else ()
        self.reserved += page * sum((page, number) not in self._page_users for number in pages)
        self._page_users.update({(page, number): 1 if used else -1 for number in pages})
        if pages and self.reserved > self._capacity:
            self._page_users = +self._page_users  # drops those without users
            self.reserved = sum(size for size, _ in self._page_users)


def record_steps(work: Workload, steps: int) -> list[Event]:
    """The device's allocations and releases, from loading through an evaluation and some steps."""
    events: list[Event] = []

    class Recorder(LiveBytes):
        def count(self, tensor: torch.Tensor, part: str, share: float = 1) -> None:
            is_new, storage = not self.part_of(tensor), tensor.untyped_storage()
            super().count(tensor, part, share)
            if is_new and not part.startswith("host") and (size := self._storages[id(storage)][1]):
                events.append((len(events), size))
                weakref.finalize(storage, events.append, (len(events) - 1, -size))

    def fake_noise(high: int, shape: Any, dtype: torch.dtype, **_: Any) -> torch.Tensor:
        return run.memory.fake(shape, dtype, "temporaries")

    def counted_eigh(matrices: torch.Tensor) -> Any:
        solved.append(len(matrices))
        return eigh(matrices)

    optimizer, eigh, solved = work.outline.optimizer, torch.linalg.eigh, list[int]()
    with patch.object(trace, "LiveBytes", Recorder), trace.MemoryTrace(work, join=True).running() as run:
        if work.evaluates:
            run.evaluate(work.args.per_device_eval_batch_size)
        run.weights.model.train()
        for step, active in enumerate(work.active_sets[:steps], start=1):
            run.weights.activate(active)
            optimizer.follow(run.weights, work.policy.frozen_state)
            for _ in range(min(2, math.ceil(work.step_rows / work.data_rows))):
                run.loss(run.micro_batch(work.micro_batch_rows)[0]).backward()
            run.weights.calls.note("reduce_gradients")  # which itself needs values
            for name, master in run.weights.masters.items():
                master.grad = run.weights.gradients[name].take(dense=False)
            for group in optimizer.param_groups:
                group["lr"] = 1e-5
            with patch.object(torch, "randint", fake_noise), patch.object(torch.linalg, "eigh", counted_eigh):
                optimizer.step()
                run.weights.write_back(step)
            print(f"Step {step}: the update waits for the solver {len(solved)} times, for {sum(solved):,} matrices")
            solved.clear()
    return events


def plan_and_record(folder: Any, flags: list[str], steps: int) -> list[Event]:
    """For the model whose config is in `folder`."""
    planned, report_plan = [], planner.report_plan

    def note(work: Workload, report: list[str]) -> None:
        report_plan(work, report)
        print(f"Planned within {time.process_time():.1f} CPU seconds of the process's start")
        planned.append(record_steps(work, steps))

    with patch.object(planner, "report_plan", note):
        train_random_linear.main([f"--config={RECIPE}", f"--model_name_or_path={folder}", "--dry_run", *flags])
    return planned[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("--max_memory", required=True)
    parser.add_argument("--steps", type=int, default=3)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[args.shape].save_pretrained(folder)
        events = plan_and_record(folder, [f"--max_memory={args.max_memory}", *flags], args.steps)
    capacity, lasts = allocator_bytes(convert_file_size_to_int(args.max_memory)), []
    print(f"Replayed {len(events):,} events in {capacity / 1e9:.2f} GB:")
    for name, setting in SETTINGS.items():
        lasts.append((allocator := Allocator(capacity, **setting)).replay(events))
        (unlimited := Allocator(math.inf, **setting)).replay(events)
        sizes = f"{allocator.most_reserved / 1e9:.2f} GB, or without the limit {unlimited.most_reserved / 1e9:.2f} GB"
        print(f"  {name}: {'runs' if lasts[-1] else 'OUT OF MEMORY'}, reserving {sizes}")
    raise SystemExit(not all(lasts))


if __name__ == "__main__":
    main()
