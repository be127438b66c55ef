"""Notes SIGTERM, SIGHUP and Ctrl-C instead of dying of them, so that the step can end and be saved."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from typing import Any

import psutil

from common.base.errors import STOP_SIGNALS


class StopSignal:
    def __init__(self) -> None:
        self._number = 0
        self._undo = contextlib.ExitStack()
        launched = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
        self._launcher = os.getppid() if launched else None

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                continue  # under nohup, the run is meant to outlive its terminal
            self._undo.callback(signal.signal, number, signal.signal(number, self._note))
        # A handler waits for the backward pass to end. A thread that reads the wake-up socket hears at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._undo.enter_context(writer)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()

    def close(self) -> None:
        self._undo.close()

    def received(self) -> int:
        # Some versions of `accelerate launch` die of SIGTERM without passing it on.
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._number or (signal.SIGTERM if orphaned else 0)

    def _note(self, number: int, frame: Any) -> None:
        self._number = self._number or number

    def _watch(self, reader: socket.socket) -> None:
        with reader:
            while heard := reader.recv(1):
                if heard[0] not in STOP_SIGNALS:
                    continue
                # On Windows, the launcher notices nothing until this process has ended.
                if self._launcher is not None and "TORCHELASTIC_RUN_ID" not in os.environ and os.name == "posix":
                    _pause_until_exit(self._launcher)
                if os.environ.get("RANK", "0") == "0":
                    with contextlib.suppress(OSError):
                        os.write(1, b"\nStopping once this step is saved.\n")


def _pause_until_exit(launcher: int) -> None:
    """With one rank, `accelerate launch` kills it five seconds after a signal: too soon for a step and a save."""
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(launcher)
        words = " ".join(process.cmdline()[:4])
        if launcher == os.getppid() and "accelerate" in words and "launch" in words:
            # The shell wakes the launcher once its input closes, which is when this process ends, even by kill -9.
            reader, _never_closed = os.pipe()
            subprocess.Popen(["sh", "-c", f"read _; kill -CONT {launcher}"], stdin=reader, start_new_session=True)
            process.suspend()
