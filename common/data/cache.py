"""Prepared rows on disk: written once under a lock, then memory-mapped by every process."""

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

from filelock import FileLock
from huggingface_hub import constants

from common.base.errors import RunError, UsageError

_OFFSET = struct.Struct("<Q")


class Records(Sequence[bytes]):
    """Byte strings by index, and the `info` that their builder returned. Pickles as a path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        summary = json.loads((folder / "info.json").read_text())
        self.info: dict[str, Any] = summary["info"]
        self.digest: str = summary["digest"]  # of the records' content
        self._count: int = summary["count"]
        self._data, self._offsets = _map(folder / "records.bin"), _map(folder / "offsets.bin")
        if len(self._offsets) != (self._count + 1) * _OFFSET.size or len(self._data) != self._offset(self._count):
            raise ValueError(f"{folder} is incomplete")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < self._count:
            raise IndexError(index)
        return self._data[self._offset(index) : self._offset(index + 1)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._folder,)

    def _offset(self, index: int) -> int:
        return _OFFSET.unpack_from(self._offsets, int(index) * _OFFSET.size)[0]


def cached_records(
    cache_dir: str | None, key: Any, build: Callable[[Callable[[bytes], None]], dict[str, Any]]
) -> Records:
    """The records stored under `key`, which is JSON. The first caller builds them, and the others wait.

    `build(append)` passes each record to `append`, and returns JSON to keep with them.
    """
    base = cache_dir or os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets"
    root = Path(base).expanduser().absolute() / "lean_finetune"
    name = hashlib.sha256(json.dumps([_code_version(), key], sort_keys=True, default=str).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError, KeyError):
        return Records(root / name)
    lock = FileLock(root / f"{name}.lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise UsageError(f"Prepared data cannot be kept in {root}: {error}. Pass another --cache_dir.") from None
    partial = root / f"{name}.partial"
    try:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return Records(root / name)
        for stale in (partial, root / name):
            shutil.rmtree(stale, ignore_errors=True)
        _write(partial, build)
        partial.rename(root / name)
        return Records(root / name)
    except OSError as error:
        raise RunError(f"Preparing data in {root} failed: {error}. Free space, or pass another --cache_dir.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()


def _code_version() -> str:
    """People edit this code, and must not get rows that its earlier form prepared."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _write(folder: Path, build: Callable[[Callable[[bytes], None]], dict[str, Any]]) -> None:
    folder.mkdir()
    digest, count, size = hashlib.sha256(), 0, 0
    with (folder / "records.bin").open("wb") as data, (folder / "offsets.bin").open("wb") as offsets:

        def append(record: bytes) -> None:
            nonlocal count, size
            count, size = count + 1, size + data.write(record)
            offsets.write(_OFFSET.pack(size))
            digest.update(_OFFSET.pack(size) + record)

        offsets.write(_OFFSET.pack(0))
        info = build(append)
    (folder / "info.json").write_text(json.dumps({"count": count, "digest": digest.hexdigest(), "info": info}))


def _map(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
