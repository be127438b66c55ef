"""Prints text that may come from the user's data, to a terminal or pipe that may be gone."""

import contextlib
import os
import re
import shlex
import sys
from typing import TextIO

from tqdm import tqdm

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # a terminal would act on these
verbose = False  # --verbose, on rank 0


class Detail(str):
    """A line that only a bug report or a fork's author needs. `say` prints it under --verbose alone."""


def say(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Print one message above any progress bar. A failure never ends the run.

    Control characters are spelt out and further lines are indented, so a row or a file's name cannot pose as a message.
    """
    if isinstance(text, Detail) and not verbose:
        return
    stream = stream or sys.stdout
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], re.sub(r"\n(?=[^\n ])", "\n  ", text))
    try:
        with tqdm.external_write_mode(stream):
            print(shown, file=stream, end=end, flush=True)
    except BlockingIOError:
        pass  # the reader is only slow
    except OSError:
        # Otherwise the next print would fail too, and Python's last flush would change the exit code.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def quoted(*words: object) -> str:
    """Words to paste into this system's shell. On Windows, only double quotes suit both cmd and PowerShell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(word if re.fullmatch(r"[\w.:/\\-]+", word) else _double_quoted(word) for word in map(str, words))


def _double_quoted(word: str) -> str:
    word = re.sub(r'(\\+)("|$)', r"\1\1\2", word)  # a backslash is special only before a quote
    return '"' + word.replace('"', '""') + '"'
