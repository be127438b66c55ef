"""An emulated CUDA device, so that a machine without a GPU runs the code that only a GPU takes.

Its tensors have CUDA's own dispatch keys and live in host memory. Each operation checks its devices and runs the CPU's
kernel. It is sound for placement, dtypes, copies and live memory. It cannot show races, since its streams finish at
once (see late_device.py), nor kernel limits or time.

The back end must be loaded before torch, so a server process does that once, and forks a child for each call.
"""

import atexit
import functools
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from runs import ROOT, run

_SOURCE = Path(__file__).with_name("backend.cpp")


def on_emulator(function, *args, card="RTX 3060", **kwargs):
    """The result of a module-level function, called in a new process that has a `cuda:0`.

    `card` is a key of `emulated_device.CARDS`. In the function, `import emulated_device` gives the counters and limits.
    """
    if reason := _why_unavailable():
        pytest.skip(reason)
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        call = (functools.partial(function, *args, **kwargs), card, dict(os.environ))
        Path(folder, "call").write_bytes(pickle.dumps(call))
        print(folder, file=server.stdin, flush=True)
        exit_code = server.stdout.readline().strip()
        assert exit_code, "The emulator's server has ended."
        print(Path(folder, "output").read_text(errors="replace"), end="")
        assert exit_code == "0", f"Exit code {exit_code} on the emulator. Its output is captured."
        return pickle.loads(Path(folder, "result").read_bytes())


def run_emulated(script, **flags):
    """As `runs.run`, on the emulator."""
    return on_emulator(run, script, **flags)


def count_steps(script, **flags):
    """Run a script on the emulator, and return the counts from each update to the next: see `counts` there."""
    return on_emulator(_count_steps, script, **flags)


def _count_steps(script, **flags):
    import emulated_device

    from common.optim import RotatingOptimizer

    steps, update = [], RotatingOptimizer.step

    def counted_update(*args, **kwargs):
        steps.append(emulated_device.counts())
        return update(*args, **kwargs)

    with patch.object(RotatingOptimizer, "step", counted_update):
        run(script, **flags)
    return steps[1:]


def _library():
    key = hashlib.sha1(_SOURCE.read_bytes() + f"{torch.__version__}{Path(torch.__file__).resolve()}".encode())
    return Path(tempfile.gettempdir(), f"emulated-cuda-{key.hexdigest()[:12]}.so")


@functools.cache
def _why_unavailable():
    """Compiles the back end, if no earlier session has. That takes about ten seconds."""
    if torch.version.cuda or sys.platform != "linux":
        return "the CUDA emulator needs Linux and a CPU build of torch"
    if _library().exists():
        return None
    home, unfinished = Path(torch.__file__).resolve().parent, _library().with_suffix(f".{os.getpid()}")
    command = ["g++", "-std=c++20", "-O0", "-w", "-fno-access-control", "-shared", "-fPIC", _SOURCE, "-o", unfinished]
    command += [f"-I{home}/include", f"-I{home}/include/torch/csrc/api/include"]
    command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        return "the CUDA emulator needs g++"
    except subprocess.CalledProcessError as error:
        return f"the CUDA emulator does not compile against torch {torch.__version__}: {error.stderr[:300]}"
    unfinished.rename(_library())
    return None


@functools.cache
def _server():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", *ROOT.glob("tests/*/")]))}
    command = [sys.executable, _SOURCE.with_name("server.py"), _library()]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    atexit.register(server.communicate)
    return server
