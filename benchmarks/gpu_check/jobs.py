"""Runs each job in a process of its own, so that a crash, a hang or an allocator cap ends with that job."""

import importlib.util
import json
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

_LOG_LINES = 20  # that the report quotes


@dataclass(frozen=True)
class Outcome:
    status: Literal["done", "failed", "skipped"]
    value: Any = None
    reason: str = ""
    log_end: str = ""


@dataclass(frozen=True)
class Job:
    process: Any
    log: Path
    result: Path


class Jobs:
    """Use it in a `with` block, at whose end no job runs any more. `deadline` is a time of `time.monotonic`."""

    def __init__(self, logs: Path, work: Path, deadline: float) -> None:
        # A forked job has the imports done. This process must therefore never compute, nor touch the GPU.
        self.start_method = "fork" if sys.platform == "linux" else "spawn"
        self._logs, self._work, self._deadline = logs, work, deadline
        self._started: list[Job] = []

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: object) -> None:
        for job in self._started:
            _end(job)

    def start(self, name: str, work: Callable[[], Any], needs: Sequence[str] = ()) -> Job | Outcome:
        """`work` returns what JSON can hold. `needs` names the packages without which it is skipped."""
        if missing := [package for package in needs if importlib.util.find_spec(package) is None]:
            return Outcome("skipped", reason=f"needs {' and '.join(missing)}")
        if time.monotonic() >= self._deadline:
            return Outcome("skipped", reason="no time left")
        stem = re.sub(r"\W+", "_", name).strip("_")
        log, result = self._logs / f"{stem}.log", self._work / f"{stem}.json"
        log.write_text("")
        context: Any = multiprocessing.get_context(self.start_method)
        job = Job(context.Process(target=_do, args=(work, log, result)), log, result)
        job.process.start()
        self._started.append(job)
        return job

    def finish(self, job: Job | Outcome, seconds: float) -> Outcome:
        """Wait for at most `seconds`, and never past the deadline."""
        if isinstance(job, Outcome):
            return job
        allowed = max(0.0, min(seconds, self._deadline - time.monotonic()))
        job.process.join(allowed)
        code = job.process.exitcode
        _end(job)
        if code == 0 and job.result.exists():
            return Outcome("done", json.loads(job.result.read_text()))
        lines = job.log.read_text(errors="replace").strip().splitlines()
        log_end = "\n".join(line[:300] for line in lines[-_LOG_LINES:])
        if code is None:
            return Outcome("skipped", reason=f"no time left after {allowed:.0f} s", log_end=log_end)
        return Outcome("failed", reason=f"exit code {code}, see logs/{job.log.name}", log_end=log_end)

    def run(self, name: str, work: Callable[[], Any], seconds: float, needs: Sequence[str] = ()) -> Outcome:
        return self.finish(self.start(name, work, needs), seconds)


def _do(work: Callable[[], Any], log: Path, result: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
    result.write_text(json.dumps(work()))


def _end(job: Job) -> None:
    job.process.kill()  # a script would answer SIGTERM by saving a checkpoint
    job.process.join()
