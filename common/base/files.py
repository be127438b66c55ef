"""Writes files so that a crash leaves each of them whole or absent."""

import contextlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import xxhash
import yaml
from safetensors import SafetensorError

from .console import say
from .errors import RunError

SCRATCH_PREFIX = ".partial-"  # prefix of whatever is being written or deleted
REMOVED_PREFIX = f"{SCRATCH_PREFIX}old-"
RUN_CONFIG = "run_config.yaml"  # every --output_dir has one
RUN_FLAGS = ".flags.json"  # a copy of it, since users edit the original
MANIFEST = "checkpoint.json"  # every checkpoint has one
MODEL_SETTING = "the model (--model_name_or_path)"  # a key of a manifest's settings
_WAITS = [0.1, 0.4, 1.5, *[3.0] * 100]  # in seconds
_T = TypeVar("_T")


def patiently(action: Callable[..., _T], *args: Any) -> _T:
    """Call `action` again, for up to five minutes, while another program holds a file that it needs.

    Windows refuses to move or delete an open file, or a folder that has one, and virus scanners open each new file.
    """
    for attempt, wait in enumerate(_WAITS):
        try:
            return action(*args)
        except PermissionError as error:
            paths = [Path(path) for path in (error.filename, error.filename2) if path and os.path.exists(path)]
            if not (paths and all(os.access(path, os.W_OK) and os.access(path.parent, os.W_OK) for path in paths)):
                raise  # a matter of permissions, which waiting will not mend
            if attempt == 3:
                say(f"Waiting for another program to close {paths[-1]}…")
            time.sleep(wait)
    return action(*args)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(SCRATCH_PREFIX + path.name)
    partial.write_text(text, encoding="utf-8")
    sync_path(partial)
    patiently(partial.replace, path)


@contextlib.contextmanager
def staging(folder: Path, name: str) -> Iterator[Path]:
    """A scratch folder inside `folder`. If writing to it fails, it is removed and the cause is named."""
    scratch = folder / (SCRATCH_PREFIX + name)
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
    except Exception as error:
        free = shutil.disk_usage(folder).free
        shutil.rmtree(scratch, ignore_errors=True)
        # safetensors, tokenizers and torch.save each have their own way to report a failed write.
        if isinstance(error, OSError | SafetensorError) or re.search("os error|inline_container", str(error)):
            raise RunError(
                f"Writing {name} in {folder} failed, with {free / 2**20:,.0f} MiB free on the disk: {error}. "
                "If the disk is full, free some space or lower --save_total_limit."
            ) from error
        raise


def settle(folder: Path) -> None:
    """Get a scratch folder's files onto the disk, with the user's usual permissions: safetensors makes them private."""
    for path in files_in(folder):
        with contextlib.suppress(OSError):  # not every file system has permissions
            path.chmod(folder.stat().st_mode & 0o666)
        sync_path(path)


def move_files(scratch: Path, folder: Path) -> None:
    """Move a staged model into `folder`. Its config goes last, so that half a model never loads."""
    for path in sorted(files_in(scratch), key=lambda path: path.name == "config.json"):
        target = folder / path.relative_to(scratch)
        target.parent.mkdir(exist_ok=True, parents=True)
        patiently(path.replace, target)
    patiently(shutil.rmtree, scratch)
    sync_path(folder)


def checkpoint_folders(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("checkpoint-*") if path.name[11:].isdecimal()), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object that a run wrote, such as its summary. Empty if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def saved_flags(folder: Path) -> dict[str, Any]:
    """Those of the run in an output folder, if there is one."""
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        return read_record(folder / RUN_FLAGS) or dict(yaml.safe_load((folder / RUN_CONFIG).read_bytes()))
    return {}


def saved_manifest(checkpoint: Path) -> dict[str, Any]:
    """As it stands, or {} for a folder that has none. `verified_manifest` also checks it and the files."""
    return read_record(checkpoint / MANIFEST)


def files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_checksum(path) for path in files_in(folder)}


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def set_aside(path: Path) -> Path:
    """Rename a file or folder that is in the way and may not be deleted."""
    names = (path.with_name(f"set-aside-{number}-{path.name}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"warning: {path} is not this run's to delete, so it is kept as {kept.name}")
    return kept


def remove_path(path: Path) -> None:
    """A folder is renamed first, so that a crash leaves no half of it. Its open files may stay as scratch."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if not path.name.startswith(SCRATCH_PREFIX):
        path = path.rename(path.with_name(f"{REMOVED_PREFIX}{path.name}"))
    shutil.rmtree(path, ignore_errors=True)


def sync_path(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows opens no folder, and syncs only what is open for writing
        descriptor = patiently(os.open, path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
