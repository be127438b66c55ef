"""How a run ends: messages, exit codes and signals."""

import contextlib
import errno
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from .errors import RunError, UsageError

_OUT_OF_MEMORY = (
    "Out of memory. Try --gradient_checkpointing, or a smaller --per_device_train_batch_size with more "
    "--gradient_accumulation_steps (both may change on resume). --dry_run shows what takes the memory."
)


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Turn the failures that a user can act on into a message and an exit code."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except SystemExit as stop:
        if stop.code:
            raise
    except Exception as error:
        cause = _explain(error)
        code = 2 if isinstance(error, UsageError) else 1
        if cause is None and not torch.distributed.is_initialized():
            raise
        if os.environ.get("RANK", "0") != "0" and cause is not None:
            time.sleep(3)  # if the first process has the same to say, the launcher ends this one meanwhile
        notes = [error.last_checkpoint] if hasattr(error, "last_checkpoint") else []
        print(traceback.format_exc() if cause is None else "\n".join([f"error: {cause}", *notes]), file=sys.stderr)
        if torch.distributed.is_initialized():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)  # an orderly shutdown would wait for processes that are waiting for this one
        raise SystemExit(code) from None


def _explain(error: Exception) -> str | None:
    if isinstance(error, UsageError | RunError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return f"{_OUT_OF_MEMORY}\n{str(error)[:200]}".strip()
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space, or lower --save_total_limit."
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", str(error)):
        return "Another process ended. Its output gives the cause."
    return None


class _StopSignal:
    """Notes SIGTERM and Ctrl-C instead of dying of them, so that the step can end and be saved."""

    def __init__(self) -> None:
        self._number = 0
        self._previous: dict[signal.Signals, Any] = {}
        launched = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
        self._launcher = os.getppid() if launched else None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def received(self) -> int:
        # With one process, `accelerate launch` dies of SIGTERM without passing it on.
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._number or (signal.SIGTERM if orphaned else 0)

    def _note(self, number: int, frame: object) -> None:
        self._number = number
