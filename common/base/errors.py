"""The two ways a run can fail that are reported without a traceback."""


class UsageError(Exception):
    """The user's input is wrong (exit code 2). The message names the flag, or the file and row, and the remedy."""


class RunError(Exception):
    """The run failed (exit code 1). The message gives the cause and what to try."""
