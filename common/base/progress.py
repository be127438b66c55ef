"""Progress bars, drawn only on a terminal."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(*args: Any, shown: bool = True, **options: Any) -> Any:
    # `accelerate launch` passes stderr through a pipe, and leaves stdout on the terminal.
    terminal = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
    return tqdm(*args, **options, file=terminal, dynamic_ncols=True, disable=not (shown and terminal))
