"""Guards the output folder: one live run at a time, and nothing replaced unasked."""

import contextlib
import dataclasses
import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from common.args import TrainingArguments
from common.args.parsing import as_values
from common.base import RunError, UsageError
from common.base.files import MANIFEST, RUN_CONFIG, SCRATCH_PREFIX, matching, remove_path, set_aside, write_atomically

from . import model_files

_LOCK = ".lock"
_LOGS = ["summary.json", "metrics.jsonl", "layer_norms.jsonl", "param_groups.json"]
_LOGS += ["generations/step-*.jsonl", "generations/ema_step-*.jsonl"]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    existed = os.path.exists(folder)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=6)  # the loader workers of a killed run hold on for up to five seconds
    except filelock.Timeout:
        raise UsageError(f"--output_dir {folder} is in use by a live run. Stop it, or choose another folder.") from None
    except OSError as error:
        raise UsageError(f"--output_dir {folder} cannot be written to ({error}). Choose another folder.") from error
    try:
        for place in _model_folders(folder):
            model_files.finish_install(place)
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty


def require_shared(folder: Path) -> None:
    if not folder.is_dir() or _LOCK not in os.listdir(folder):
        raise UsageError(f"--output_dir {folder} is not the same folder on every machine. Use a shared file system.")


def require_usable(folder: Path) -> None:
    """For a run that holds the folder."""
    if not os.path.isdir(folder):
        raise RunError(f"--output_dir {folder} was deleted or moved during the run.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise RunError(f"--output_dir {folder} can no longer be written to. Check its permissions and its disk.")


def checkpoint_folders(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)), key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def require_free(folder: Path, args: TrainingArguments) -> None:
    """For a run that does not continue the one in `folder`."""
    models = [path for place in _model_folders(folder) for path in matching(place, model_files.PATTERNS)]
    found = [*checkpoint_folders(folder), *matching(folder, [RUN_CONFIG, *_LOGS]), *models]
    found += matching(folder, ["adapter/adapter_*"]) if getattr(args, "method", None) == "lora" else []
    if not found:
        return
    if args.eval_only and (_holds_run(folder) or matching(folder, model_files.WEIGHTS)):
        raise UsageError(f"--output_dir {folder} already holds a run or a model. Give --eval_only another folder.")
    if args.overwrite_output_dir or _restarts(folder, args, found):
        _require_sources_outside(folder, args, found)
    elif _holds_run(folder) or matching(folder, ["checkpoint-*", "*.safetensors"]):
        can_resume = matching(folder, [f"checkpoint-*/{MANIFEST}"])
        resume = "--resume_from_checkpoint auto to continue it, " if can_resume else ""
        raise UsageError(
            f"--output_dir {folder} already holds a run or a model ({found[0].name}). "
            f"Pass {resume}--overwrite_output_dir to replace it, or choose another folder."
        )
    else:
        names = ", ".join(str(path.relative_to(folder)) for path in found[:4])
        raise UsageError(f"--output_dir {folder} holds {names}, which a run would replace. Choose another folder.")


def _restarts(folder: Path, args: TrainingArguments, found: list[Path]) -> bool:
    """A run that was killed before its first checkpoint starts again, but no other run may replace its model."""
    if args.resume_from_checkpoint != "auto" or (folder / "summary.json").exists():
        return False
    if not _holds_run(folder):
        return found == [folder / RUN_CONFIG] and _has_same_flags(folder, args)
    return not matching(folder, ["config.json", *model_files.WEIGHTS]) or _has_same_flags(folder, args)


def _require_sources_outside(folder: Path, args: TrainingArguments, found: list[Path]) -> None:
    flags = ("model_name_or_path", "tokenizer", "chat_template", "dataset", "eval_dataset")
    sources = [(flag, name) for flag in flags for name in as_values(getattr(args, flag))]
    for flag, name in sources:
        source = Path(os.path.realpath(os.path.expanduser(name)))
        is_model = flag in ("model_name_or_path", "tokenizer")
        for path in found:
            holds_it = source == path.parent.resolve() and (is_model or path.parent != folder)
            if holds_it or source.is_relative_to(path.resolve()):
                raise UsageError(f"Replacing {folder} would delete --{flag} {source}. Choose another --output_dir.")


def _holds_run(folder: Path) -> bool:
    """Whether a run wrote here. A config alone proves nothing, since users copy it."""
    return (folder / RUN_CONFIG).exists() and bool(matching(folder, [model_files.RECORD, "param_groups.json"]))


def saved_flags(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        return dict(yaml.safe_load((folder / RUN_CONFIG).read_bytes()))
    return {}


def _has_same_flags(folder: Path, args: TrainingArguments) -> bool:
    """The folder may have moved, and a flag that is newer than the run was at its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    defaults["model_revision"] = args.model_revision  # a run that recorded no commit may have had any
    return defaults | saved_flags(folder) | {"output_dir": args.output_dir} == run_config(args)


def finished_fingerprint(folder: Path, args: TrainingArguments, steps: int) -> str | None:
    """The fingerprint of the complete run with these very flags that `folder` holds, if it holds one."""
    if _has_same_flags(folder, args) and matching(folder, model_files.WEIGHTS) and (folder / "config.json").exists():
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            summary = json.loads((folder / "summary.json").read_bytes())
            # The saved flags prove nothing if the user has raised the length in that very file.
            if summary["steps"] == steps or args.early_stopping_patience:
                return summary["fingerprint"]
    return None


def claim_folder(folder: Path, args: TrainingArguments, continues_from: Path | None, done: int) -> None:
    """Make `folder` this run's. A model in it stays until the new one is whole."""
    is_ours = _holds_run(folder) or (continues_from is not None and (folder / RUN_CONFIG).exists())
    has_record = (folder / model_files.RECORD).exists()
    for place in reversed(_model_folders(folder)):  # the folder's own record goes last
        for path in place.glob(f"{SCRATCH_PREFIX}*"):
            remove_path(path)
        replaceable = []
        if args.overwrite_output_dir:
            replaceable = matching(place, model_files.PATTERNS)
        elif is_ours and not has_record:
            replaceable = model_files.written_without_record(place, continues_from)
        if replaceable or place == folder:
            model_files.adopt(place, replaceable)

    if continues_from is None:
        _remove_run(folder, args)
    else:
        for path in [] if is_ours else matching(folder, _LOGS):  # the checkpoint was copied in among other files
            set_aside(path)
        (folder / "summary.json").unlink(missing_ok=True)
        # Resuming from an earlier step: rename later checkpoints so that `auto` skips them.
        for path in checkpoint_folders(folder):
            if _step_of(path) > done:
                set_aside(path)
    write_atomically(folder / RUN_CONFIG, yaml.safe_dump(run_config(args), sort_keys=False, allow_unicode=True))


def _remove_run(folder: Path, args: TrainingArguments) -> None:
    """Remove the checkpoints and logs. Other files in `generations/` and `runs/` are the user's."""
    scripts = {script_name(args), "train_lisa", "train_random_linear", "train_vlm_layerdecay"}
    events = [f"runs/{script}/**/events.out.tfevents.*" for script in scripts if (folder / RUN_CONFIG).exists()]
    for path in [*matching(folder, [*_LOGS, *events]), *checkpoint_folders(folder)]:
        remove_path(path)
        if path.parent != folder:
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)  # as far as they are empty; the folder itself holds the lock


def _model_folders(folder: Path) -> list[Path]:
    return [folder, folder / "ema"] if model_files.is_part_of_run(folder / "ema") else [folder]


def script_name(args: TrainingArguments) -> str:
    return Path(inspect.getfile(type(args))).stem


def run_config(args: TrainingArguments) -> dict[str, Any]:
    # Reusing the file must not replace or resume anything by itself.
    return dataclasses.asdict(args) | {"overwrite_output_dir": False, "resume_from_checkpoint": None}
