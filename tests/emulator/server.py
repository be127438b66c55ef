"""python server.py LIBRARY: reads folders from stdin, runs the call in each in a child, and prints its exit code."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

_IMPORTED_ONCE = ["preloaded", "emulator"]


def _call(folder):
    with (folder / "output").open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    function, card, environment = pickle.loads((folder / "call").read_bytes())
    os.environ.update(environment, ACCELERATE_USE_CPU="false")
    emulated_device.use_card(card)
    (folder / "result").write_bytes(pickle.dumps(function()))


if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1])  # before torch, which looks for CUDA's hooks only once
    replies, sys.stdout = sys.stdout, sys.stderr
    import emulated_device

    emulated_device.install(sys.argv[1])
    for module in _IMPORTED_ONCE:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=_call, args=(Path(line.strip()),))
        child.start()
        child.join()
        print(child.exitcode, file=replies, flush=True)
