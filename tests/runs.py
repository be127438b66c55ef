"""Starts runs, in this process or in real ones, and reads what they leave."""

import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import arithmetic_rows

ROOT = Path(__file__).parent.parent
TRAIN_ROWS, EVAL_ROWS = arithmetic_rows(21, seed=0), arithmetic_rows(5, seed=1)

processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
processes.set_forkserver_preload(["tests.preloaded"])
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, terminals or links")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
KILLED = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, no handler sees a signal that `os.kill` sends
KILLED_CODE = KILLED if sys.platform == "win32" else -KILLED
# Windows has no fixed name for that interface, so gloo takes the host's own address there.
LOOPBACK = {} if sys.platform == "win32" else {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def words(flags):
    return [word for key, value in flags.items() if value is not None for word in (f"--{key}", str(value))]


def split_command(text):
    """As this system's shell would. On Windows, a backslash is a part of a path."""
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


def run(script, **flags):
    importlib.import_module(script).main(words(flags))
    return Path(flags["output_dir"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_as_rank(script, flags, environment, log, prepare):
    gc.freeze()  # see conftest.py
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    if prepare:
        prepare()
    run(script, **flags)


class Job:
    """A run in `ranks` real processes, joined over gloo. `prepare` is called in each before it starts."""

    def __init__(self, script, flags, ranks=1, prepare=None, environment=None):
        port = free_port()
        self.logs = [Path(f"{flags['output_dir']}.{port}.{rank}.log") for rank in range(ranks)]
        self.processes = []
        for rank, log in enumerate(self.logs):
            group = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(ranks),
                "LOCAL_WORLD_SIZE": str(ranks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                **LOOPBACK,
            }
            variables = {"ACCELERATE_USE_CPU": "true"} | (group if ranks > 1 else {}) | (environment or {})
            self.processes.append(processes.Process(target=_run_as_rank, args=(script, flags, variables, log, prepare)))
            self.processes[-1].start()

    def wait(self, seconds=120):
        """The exit codes. A process that hangs is ended, and gives None."""
        for process in self.processes:
            process.join(seconds)
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes

    def output(self, rank=0):
        return self.logs[rank].read_text("utf-8")


def run_ranks(script, ranks=2, prepare=None, environment=None, **flags):
    job = Job(script, flags, ranks, prepare, environment)
    codes = job.wait()
    assert codes == [0] * ranks, "\n".join(f"{job.output(rank)}exit code {code}" for rank, code in enumerate(codes))
    return Path(flags["output_dir"])


def metrics(folder, having="loss"):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if having in line]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def saved_weights(folder):
    """Copies, since Windows replaces no file while it is mapped."""
    return {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=tolerance)


def assert_same_run(first, second):
    """The same bits in the exports, and the same logs but for time and memory."""
    assert_same_weights(first, second)
    if (first / "ema").exists():
        assert_same_weights(first / "ema", second / "ema")
    varying = ("tokens_per_second", "train_seconds", "memory_bytes", "peak_memory_bytes")
    first_records, second_records = (
        [{key: line[key] for key in line if key not in varying} for line in [*metrics(folder, "step"), summary(folder)]]
        for folder in (first, second)
    )
    assert first_records == second_records


def assert_ends_as_released(released, out, tolerance):
    assert_same_weights(released, out, tolerance)
    if (released / "ema").exists():
        assert_same_weights(released / "ema", out / "ema", tolerance)
    for key in ("loss", "eval_loss"):
        expected = [line[key] for line in metrics(released, key)]
        # A release's own losses differ by up to 7e-6 of their size between one CPU's vector width and another's.
        assert [line[key] for line in metrics(out, key)] == pytest.approx(expected, abs=tolerance, rel=2e-5)
    for key in ("active", "learning_rate"):
        assert [line[key] for line in metrics(out)] == [line[key] for line in metrics(released)]
