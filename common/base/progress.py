"""Progress bars, drawn only on a terminal."""

import sys
from typing import Any, TextIO

from tqdm import tqdm


def terminal() -> TextIO | None:
    # `accelerate launch` passes stderr through a pipe, and leaves stdout on the terminal.
    return next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)


def progress_bar(*args: Any, shown: bool = True, **options: Any) -> Any:
    return tqdm(*args, **options, file=terminal(), dynamic_ncols=True, disable=not (shown and terminal()))
