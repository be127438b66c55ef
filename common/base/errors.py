"""The two ways a run can fail that are reported without a traceback."""

import re
import signal

# These end a run in good order, once its step is saved.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_NO_MEMORY = re.compile("allocate memory|out of memory|not enough memory|paging file is too small|STATUS_ALLOC_FAILED")


class UsageError(Exception):
    """The user's input is wrong (exit code 2). The message names the flag, or the file and row, and the remedy."""


class RunError(Exception):
    """The run failed (exit code 1). The message gives the cause and what to try."""


def is_out_of_memory(error: Exception) -> bool:
    said = _NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(said)
