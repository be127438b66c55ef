"""How a run ends: messages and exit codes."""

import contextlib
import errno
import io
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator

import torch

from common.base.errors import RunError, UsageError, is_out_of_memory

_OUT_OF_MEMORY = (
    "Out of memory. Try --gradient_checkpointing, or a smaller --per_device_train_batch_size with more "
    "--gradient_accumulation_steps (both may change on resume). --dry_run shows what takes the memory."
)


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Turn the failures that a user can act on into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log in a narrow encoding must not end the run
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
    if is_out_of_memory(error):
        return f"{_OUT_OF_MEMORY}\n{str(error)[:200]}".strip()
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space, or lower --save_total_limit."
    if isinstance(error, RuntimeError) and re.search("(closed|reset) by peer|remote process exited", str(error)):
        return "Another process ended. Its output gives the cause."
    return None
