"""`checkpoint.json`: a checkpoint's format version, settings and checksums."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
import xxhash

from common.args import TrainingArguments
from common.base import UsageError
from common.base.files import MANIFEST, checksums, file_checksum, saved_manifest, settle, sync_path, write_atomically

from .migration import migrated

_FORMAT_VERSION = 1


class DamagedCheckpoint(UsageError):
    """A checkpoint that is not as it was written."""


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    """Seal a checkpoint whose other files are all written."""
    settle(folder)
    content = content | {"files": checksums(folder)}
    sealed = {"format_version": _FORMAT_VERSION, **content, "checksum": content_checksum(content)}
    write_atomically(folder / MANIFEST, json.dumps(sealed))
    sync_path(folder)


def verified_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint that has been checked to be whole and safe to load, with today's records."""
    if (folder / "trainer_state.json").exists() and not (folder / MANIFEST).exists():
        raise UsageError(
            f"transformers' Trainer wrote {folder}, and these scripts cannot resume it. To go on from its weights, "
            "give it as --model_name_or_path, with another --output_dir."
        )
    damaged = f"The checkpoint {folder} is damaged:"
    content = saved_manifest(folder)
    version, checksum = content.pop("format_version", None), content.pop("checksum", None)
    if not isinstance(version, int):
        raise DamagedCheckpoint(f"{damaged} {MANIFEST} is missing or unreadable.")
    if version > _FORMAT_VERSION:
        raise UsageError(
            f"The checkpoint {folder} has format version {version}, and this code reads up to version "
            f"{_FORMAT_VERSION}. Update the code to resume it."
        )
    if checksum != content_checksum(content):
        raise DamagedCheckpoint(f"{damaged} {MANIFEST} has changed.")
    for name, expected in content["files"].items():
        if not (folder / name).is_file() or file_checksum(folder / name) != expected:
            raise DamagedCheckpoint(f"{damaged} {name} is missing, cut short or changed.")
    # Accelerate unpickles registered objects without restriction, so let only plain data through.
    for path in folder.glob("custom_checkpoint_*.pkl"):
        try:
            torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise DamagedCheckpoint(f"{damaged} {path.name} holds more than tensors and plain values.") from error
    return migrated(content)


def changed_settings(saved: dict[str, Any], current: dict[str, Any], args: TrainingArguments) -> dict[str, str]:
    """Each difference in words, by name. A flag that is newer than the checkpoint was at its default."""
    defaults = {f"--{field.name}": field.default for field in dataclasses.fields(args)}
    saved = {name: default for name, default in defaults.items() if name in current} | saved
    return {
        name: _difference(saved[name], current.get(name, "not a setting of this script"))
        for name in saved
        if name not in current or saved[name] != current[name]
    }


def _difference(then: Any, now: Any) -> str:
    is_checksum = re.search(r"\b(?=\d*[a-f])[0-9a-f]{12,}\b", f"{then} {now}")
    return "the content differs" if is_checksum else f"was {then}, is now {now}"


def content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
