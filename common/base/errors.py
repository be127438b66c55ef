"""The two ways a run can fail that are reported without a traceback."""

import re
import signal

# These end a run in good order, once its step is saved.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class UsageError(Exception):
    """The user's input is wrong (exit code 2). The message names the flag, or the file and row, and the remedy."""


class RunError(Exception):
    """The run failed (exit code 1). The message gives the cause and what to try."""


def is_out_of_memory(error: Exception) -> bool:
    said = re.search("allocate memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED", str(error))
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(said)
