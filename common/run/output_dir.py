"""Guards the output folder, which one live run holds at a time.

One rule holds under every flag: a run deletes or replaces only what a run wrote, and never its own inputs. Any other
file stays, or is renamed if it is in the way. --overwrite_output_dir only lets a new run start where an old one is.
"""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from common.args import TrainingArguments
from common.base import RunError, UsageError
from common.base.files import (
    MANIFEST,
    RUN_CONFIG,
    RUN_FLAGS,
    SCRATCH_PREFIX,
    checkpoint_folders,
    file_checksum,
    files_in,
    matching,
    patiently,
    read_record,
    remove_path,
    saved_flags,
    saved_manifest,
    set_aside,
    step_of,
    write_atomically,
)

from . import model_files

PENDING_UPLOAD = ".pending-upload"
EXPORT = "export"  # within the best checkpoint: the model as it would be exported
_LOCK = ".lock"
_MODEL_PARTS = ["config.json", "tokenizer*", *model_files.WEIGHTS]
_SHARE_THE_FOLDER = ["--dataset", "--eval_dataset", "--image_folder", "--replay_dataset"]  # they skip a run's files
# Flags that do not make it another run.
_SAME_RUN = ["output_dir", "verbose", "skip_bad_rows", "push_to_hub", "hub_model_id", "hub_private_repo"]
_LOGS = ["summary.json", "metrics.jsonl", "layer_norms.jsonl", "param_groups.json"]
_LOGS += ["generations/step-*[0-9].jsonl", "generations/ema_step-*[0-9].jsonl"]
_OUTPUTS = [RUN_CONFIG, *_LOGS, *model_files.PATTERNS, "checkpoint-[0-9]*", "ema", "adapter", "generations"]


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
        for place in model_folders(folder):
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


def require_inputs_outside(folder: Path, args: TrainingArguments, data_files: Iterable[Path] = ()) -> None:
    """Refuse to write over the run's own inputs, or over another run's folder."""
    outputs = [output.resolve() for output in matching(folder, _OUTPUTS)]

    def is_output(path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, outputs))

    if args.ema_decay and (folder / "ema" / RUN_CONFIG).exists():
        raise UsageError(f"--ema_decay would replace the run in {folder / 'ema'}. Choose another --output_dir.")
    named = [(f"--{flag}", Path(os.path.expanduser(value))) for flag, value in args.inputs()]
    for what, path in [*named, *(("the data file", path) for path in data_files)]:
        # A model's files may be the output folder's own, or links to them.
        parts = matching(path, _MODEL_PARTS) if os.path.isdir(path) and what not in _SHARE_THE_FOLDER else []
        if (os.path.exists(path) or "*" in path.name) and any(map(is_output, [path, *parts])):
            raise UsageError(f"A run in {folder} would delete {what} {path}. Choose another --output_dir.")


def require_free(folder: Path, args: TrainingArguments) -> None:
    """For a run that does not continue the one in `folder`."""
    models = [path for place in model_folders(folder) for path in matching(place, model_files.PATTERNS)]
    found = [*checkpoint_folders(folder), *matching(folder, [RUN_CONFIG, *_LOGS]), *models]
    found += matching(folder, ["adapter/adapter_*"])
    if not found:
        return
    if args.eval_only and (holds_run(folder) or matching(folder, model_files.WEIGHTS)):
        raise UsageError(f"--output_dir {folder} already holds a run or a model. Give --eval_only another folder.")
    if args.overwrite_output_dir or _restarts(folder, args, found):
        return
    if holds_run(folder) or matching(folder, ["checkpoint-*", "*.safetensors"]):
        can_resume = matching(folder, [f"checkpoint-*/{MANIFEST}"])
        resume = "--resume_from_checkpoint auto to continue it, " if can_resume else ""
        raise UsageError(
            f"--output_dir {folder} already holds a run or a model ({found[0].name}). "
            f"Pass {resume}--overwrite_output_dir to replace it, or choose another folder."
        )
    names = ", ".join(str(path.relative_to(folder)) for path in found[:4])
    raise UsageError(f"--output_dir {folder} holds {names}, which a run would replace. Choose another folder.")


def _restarts(folder: Path, args: TrainingArguments, found: list[Path]) -> bool:
    """A run that was killed before its first checkpoint starts again, but no other run may replace its model."""
    if args.resume_from_checkpoint != "auto" or (folder / "summary.json").exists():
        return False
    if not holds_run(folder):
        return found == [folder / RUN_CONFIG] and _has_same_flags(folder, args)
    return not matching(folder, ["config.json", *model_files.WEIGHTS]) or _has_same_flags(folder, args)


def holds_run(folder: Path) -> bool:
    """Whether a run wrote here. A config alone proves nothing, since users copy it."""
    return (folder / RUN_CONFIG).exists() and bool(matching(folder, [model_files.RECORD, "param_groups.json"]))


def _has_same_flags(folder: Path, args: TrainingArguments) -> bool:
    """A flag that is newer than the run was at its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    defaults["model_revision"] = args.model_revision  # a run that recorded no commit may have had any
    return defaults | saved_flags(folder) | {name: getattr(args, name) for name in _SAME_RUN} == run_config(args)


def finished_fingerprint(folder: Path, args: TrainingArguments) -> str | None:
    """The fingerprint of the complete run with these very flags that `folder` holds, if it holds one."""
    summary = read_record(folder / "summary.json")
    has_model = matching(folder, model_files.WEIGHTS) and (folder / "config.json").exists()
    return summary.get("fingerprint") if has_model and _has_same_flags(folder, args) else None


def claim_folder(folder: Path, args: TrainingArguments, continues_from: Path | None, done: int) -> None:
    """Make `folder` this run's. A model in it stays until the new one is whole."""
    is_a_runs = holds_run(folder)
    for place in model_folders(folder):
        for path in place.glob(f"{SCRATCH_PREFIX}*"):
            remove_path(path)
        if place == folder or (place / model_files.RECORD).exists():
            model_files.claim_model(place, keeps_edits=continues_from is not None)

    if not is_a_runs:
        for path in matching(folder, _LOGS if _has_same_flags(folder, args) else [*_LOGS, RUN_CONFIG]):
            patiently(set_aside, path)
    elif continues_from is None:
        _remove_logs(folder, args)
    for name in ("summary.json", PENDING_UPLOAD):
        patiently(remove_path, folder / name)
    for path in checkpoint_folders(folder):
        if continues_from is None:
            patiently(remove_checkpoint, path)
        elif step_of(path) > done:  # or `auto` would take it
            patiently(set_aside, path)
    _write_flags(folder, run_config(args))


def _write_flags(folder: Path, flags: dict[str, Any]) -> None:
    """A config that the user has edited stays in place if it says what this run does, and is set aside if not."""
    config, written = folder / RUN_CONFIG, yaml.safe_dump(saved_flags(folder), sort_keys=False)
    text = config.read_text("utf-8", "replace") if config.exists() else written
    write_atomically(folder / RUN_FLAGS, json.dumps(flags))
    if text != written:
        with contextlib.suppress(ValueError, yaml.YAMLError):
            if yaml.safe_load(text) == flags:
                return
        patiently(set_aside, config)
    write_atomically(config, yaml.safe_dump(flags, sort_keys=False))


def remove_checkpoint(folder: Path) -> None:
    """What the user has added to it or edited, such as a converted model, is kept. So is another tool's checkpoint."""
    checksums = saved_manifest(folder).get("files")
    if not checksums:
        set_aside(folder)
        return
    for record in folder.glob(f"{EXPORT}/**/{model_files.RECORD}"):  # it may have been added since the manifest
        recorded = read_record(record) | {record.name: file_checksum(record)}
        checksums |= {(record.parent.relative_to(folder) / name).as_posix(): recorded[name] for name in recorded}
    sealed = (folder / MANIFEST).stat().st_mtime_ns

    def is_as_written(name: str) -> bool:
        status = (folder / name).stat()  # its times spare reading the weights, but a copy has new ones
        is_untouched = name.endswith(".safetensors") and max(status.st_mtime_ns, status.st_ctime_ns) < sealed
        return name in checksums and (is_untouched or file_checksum(folder / name) == checksums[name])

    names = [path.relative_to(folder).as_posix() for path in files_in(folder)]
    written = [MANIFEST, *filter(is_as_written, names)]
    if folder.is_symlink() or len(written) == len(names):
        remove_path(folder)
        return
    kept = set_aside(folder)
    for name in written:
        (kept / name).unlink()


def _remove_logs(folder: Path, args: TrainingArguments) -> None:
    scripts = {script_name(args), "train_lisa", "train_random_linear", "train_vlm_layerdecay"}
    logs = matching(folder, _LOGS)
    for path in logs:
        patiently(path.unlink)
    for path in logs + matching(folder, (f"runs/{script}/**/events.out.tfevents.*" for script in scripts)):
        with contextlib.suppress(OSError):  # TensorBoard may hold its file open, and drops the old steps by itself
            path.unlink(missing_ok=True)
            os.removedirs(path.parent)  # as far as they are empty; the folder itself holds the lock


def model_folders(folder: Path) -> list[Path]:
    return [folder, folder / "ema"] if model_files.is_part_of_run(folder / "ema") else [folder]


def script_name(args: TrainingArguments) -> str:
    """Code that is pasted into a notebook has no file."""
    return Path(getattr(sys.modules.get(type(args).__module__), "__file__", "notebook")).stem


def run_config(args: TrainingArguments) -> dict[str, Any]:
    # Reusing the file must not replace or resume anything by itself.
    return dataclasses.asdict(args) | {"overwrite_output_dir": False, "resume_from_checkpoint": None}
