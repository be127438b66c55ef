"""Prepared rows on disk: written once under a lock, then memory-mapped by every rank."""

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from huggingface_hub import constants

from common.base.errors import RunError, UsageError
from common.base.files import patiently

Build = Callable[[Callable[..., None]], dict[str, Any]]


class Records(Sequence[bytes]):
    """Byte strings by index, with their `hashes` and `tokens`, and their builder's `info`. Pickles as a path."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._data = folder, _map(folder / "records.bin")
        self.info, self.digest, count, size = json.loads((folder / "info").read_text())
        if len(self._data) != size:
            raise ValueError(f"{folder} is incomplete")
        self._ends, self.hashes, self.tokens = np.frombuffer(_map(folder / "index.bin"), "<i8").reshape(count, 3).T

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        return self._data[self._ends[index - 1] if index else 0 : self._ends[index]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._folder,)


def cache_folder(cache_dir: str | None) -> Path:
    base = cache_dir or os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets"
    return Path(base).expanduser().absolute() / "lean_finetune"


def cached_records(cache_dir: str | None, key: Any, build: Build) -> Records:
    """The records stored under `key`, which is JSON. The first caller builds them, and the others wait.

    `build(append)` calls `append(record, row_hash, tokens)` for each record, and returns JSON to keep with them.
    """
    root = cache_folder(cache_dir)
    # People edit this code, and must not get rows that its earlier form prepared.
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    folder = root / hashlib.sha256(code + json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        return Records(folder)
    lock, partial = FileLock(folder.with_suffix(".lock")), folder.with_suffix(".partial")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise UsageError(f"Prepared data cannot be kept in {root}: {error}. Pass another --cache_dir.") from None
    try:
        with contextlib.suppress(OSError, ValueError):
            return Records(folder)
        shutil.rmtree(folder, ignore_errors=True)
        _write(partial, build)
        return Records(patiently(partial.rename, folder))
    except OSError as error:
        raise RunError(f"Preparing data in {root} failed: {error}. Free space, or pass another --cache_dir.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()


def _write(folder: Path, build: Build) -> None:
    folder.mkdir(exist_ok=True)
    digest, count, size = hashlib.sha256(), 0, 0
    with (folder / "records.bin").open("wb") as data, (folder / "index.bin").open("wb") as index:

        def append(record: bytes, row_hash: int = 0, tokens: int = 0) -> None:
            nonlocal count, size
            count, size = count + 1, size + data.write(record)
            index.write(struct.pack("<3q", size, row_hash, tokens))
            digest.update(struct.pack("<Q", size) + record)  # checkpoints hold this digest, so it must not change

        info = build(append)
    (folder / "info").write_text(json.dumps([info, digest.hexdigest(), count, size]))


def _map(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
