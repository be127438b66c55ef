"""Guards the output folder: one live run at a time, and nothing replaced unasked."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from common.args import TrainingArguments
from common.base import UsageError
from common.base.files import SCRATCH_PREFIX, remove_path, write_atomically

_LOCK = ".lock"
_LOGS = ["summary.json", "metrics.jsonl", "layer_norms.jsonl", "param_groups.json", "generations", "runs"]
_MODEL = ["config.json", "README.md", "model.safetensors*", "model-*-of-*.safetensors", "ema"]
_MODEL += ["generation_config.json", "*processor_config.json", "tokenizer.json", "tokenizer.model"]
_MODEL += ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    existed = folder.exists()
    lock = filelock.FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=6)  # the loader workers of a killed run hold on for up to five seconds
    except filelock.Timeout:
        raise UsageError(f"--output_dir {folder} is in use by a live run. Stop it, or choose another folder.") from None
    except OSError as error:
        raise UsageError(f"--output_dir {folder} cannot be written to ({error}). Choose another folder.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def require_shared(folder: Path) -> None:
    if not folder.is_dir() or _LOCK not in os.listdir(folder):
        raise UsageError(f"--output_dir {folder} is not the same folder on every machine. Use a shared file system.")


def checkpoint_folders(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)), key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def require_free(folder: Path, args: TrainingArguments) -> None:
    """For a run that does not continue the one in `folder`."""
    found = [*checkpoint_folders(folder), *_matching(folder, ["run_config.yaml", *_LOGS, *_MODEL])]
    if not found:
        return
    # A run that was killed before its first checkpoint starts again, but no other run may replace its export.
    restarts = (
        args.resume_from_checkpoint == "auto"
        and (folder / "run_config.yaml").exists()
        and not (folder / "summary.json").exists()
        and (not (folder / "config.json").exists() or _has_same_flags(folder, args))
    )
    if args.overwrite_output_dir or restarts:
        for flag in ("model_name_or_path", "tokenizer", "chat_template", "dataset", "eval_dataset"):
            source = Path(os.path.realpath(getattr(args, flag) or os.devnull))
            holds_model = flag in ("model_name_or_path", "tokenizer") and source == folder.resolve()
            if holds_model or any(source.is_relative_to(path.resolve()) for path in found):
                raise UsageError(f"Replacing {folder} would delete --{flag} {source}. Choose another --output_dir.")
    elif _matching(folder, ["run_config.yaml", "checkpoint-*", "*.safetensors"]):
        resume = "--resume_from_checkpoint auto to continue it, " if checkpoint_folders(folder) else ""
        raise UsageError(
            f"--output_dir {folder} already holds a run or a model ({found[0].name}). "
            f"Pass {resume}--overwrite_output_dir to replace it, or choose another folder."
        )
    else:
        raise UsageError(f"--output_dir {folder} holds {found[0].name}, which a run would replace. Choose another.")


def _has_same_flags(folder: Path, args: TrainingArguments) -> bool:
    with contextlib.suppress(OSError, yaml.YAMLError):
        return yaml.safe_load((folder / "run_config.yaml").read_bytes()) == run_config(args)
    return False


def holds_finished(folder: Path, args: TrainingArguments, fingerprint: str) -> bool:
    """Whether `folder` holds this very run, complete."""
    with contextlib.suppress(OSError, ValueError):
        summary = json.loads((folder / "summary.json").read_bytes())
        return summary.get("fingerprint") == fingerprint and _has_same_flags(folder, args)
    return False


def claim_folder(folder: Path, args: TrainingArguments, continues_from: int | None) -> None:
    """Make `folder` this run's. Only what a run writes is ever deleted."""
    for path in _matching(folder, [f"{SCRATCH_PREFIX}*", "summary.json"]):
        remove_path(path)
    if continues_from is None:
        for path in [*checkpoint_folders(folder), *_matching(folder, [*_MODEL, *_LOGS])]:
            remove_path(path)
    else:
        # Resuming from an earlier step: rename later checkpoints so that `auto` skips them.
        for path in checkpoint_folders(folder):
            if _step_of(path) > continues_from:
                copies = len(list(folder.glob(f"set-aside-*-{path.name}")))
                path.rename(folder / f"set-aside-{copies + 1}-{path.name}")
    write_atomically(folder / "run_config.yaml", yaml.safe_dump(run_config(args), sort_keys=False, allow_unicode=True))


def run_config(args: TrainingArguments) -> dict[str, Any]:
    # Reusing the file must not replace or resume anything by itself.
    return dataclasses.asdict(args) | {"overwrite_output_dir": False, "resume_from_checkpoint": None}


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]
