"""Imports the library of 8-bit and 4-bit kernels."""

import functools
import importlib
import logging
import sys
from typing import Any


@functools.cache
def bitsandbytes() -> Any:
    """Slow to import, so only on demand. On some CPUs its import would download a kernel that nothing here uses."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it reports going without
    downloader, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if downloader:
            sys.modules["kernels"] = downloader
