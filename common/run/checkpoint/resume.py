"""Chooses the checkpoint that a run resumes from, and checks that it fits the run."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

from common.args import TrainingArguments
from common.base import UsageError
from common.base.console import quoted, say
from common.base.distributed import on_main
from common.base.files import MODEL_SETTING, RUN_CONFIG, checkpoint_folders, saved_flags
from common.data.batches import global_batch
from common.data.splits import Splits
from common.model.loading import model_fingerprint
from common.run import output_dir

from . import manifest, migration
from .changes import changed_data_flag, changed_model, modified_data_file

_ROWS = "the training rows (--dataset, its flags, --tokenizer, --chat_template)"


def run_settings(args: TrainingArguments, data: Splits, ranks: int) -> dict[str, Any]:
    """What a resumed run must not change. The keys are part of the checkpoint format."""
    rows_a_step = global_batch(args, ranks)
    fixed = [field.name for field in dataclasses.fields(args) if not field.metadata.get("may_change")]
    return {f"--{name}": getattr(args, name) for name in fixed} | {
        MODEL_SETTING: on_main(lambda: model_fingerprint(args)),
        _ROWS: data.fingerprint,
        "rows a step (--per_device_train_batch_size × --gradient_accumulation_steps × processes)": rows_a_step,
    }


def is_finished(args: TrainingArguments, settings: dict[str, Any], steps: int) -> bool:
    """Whether --output_dir holds this very run, complete, and the flags do not ask to train it again."""
    folder = Path(args.output_dir)
    only_uploads = args.push_to_hub and (not args.overwrite_output_dir or (folder / output_dir.PENDING_UPLOAD).exists())
    if not (args.resume_from_checkpoint == "auto" or only_uploads):
        return False
    known = saved_flags(folder)  # a flag that is newer than the run is not in its fingerprint
    then = {name: value for name, value in settings.items() if not name.startswith("--") or name[2:] in known}
    is_same = output_dir.finished_fingerprint(folder, args) == manifest.content_checksum(then)
    return is_same and not migration.was_lengthened(folder, steps)


def is_own(checkpoint: Path, args: TrainingArguments) -> bool:
    return Path(args.output_dir).resolve() in _parents(checkpoint)


def _parents(checkpoint: Path) -> list[Path]:
    """The folder that lists a checkpoint, and the one that holds it. They differ if it is a link."""
    return [checkpoint.parent.resolve(), checkpoint.resolve().parent]


def find_checkpoint(args: TrainingArguments) -> tuple[Path | None, dict[str, Any]]:
    """The checkpoint that --resume_from_checkpoint means, if any, and its manifest."""
    wanted, folder = args.resume_from_checkpoint, Path(args.output_dir)
    if wanted and wanted != "auto":
        if not Path(wanted).is_dir() or checkpoint_folders(Path(wanted)):
            raise UsageError(
                f"--resume_from_checkpoint {wanted} is no checkpoint. Give a checkpoint-N folder, or `auto`."
            )
        if not is_own(Path(wanted), args):
            output_dir.require_free(folder, args)
        return Path(wanted), manifest.verified_manifest(Path(wanted))
    candidates = checkpoint_folders(folder) if wanted else []
    for candidate in reversed(candidates):
        try:
            return candidate, manifest.verified_manifest(candidate)
        except manifest.DamagedCheckpoint as damage:
            if candidate == candidates[0]:
                raise UsageError(f"{damage} There is no earlier one. To start again, remove the checkpoints.") from None
            say(f"warning: {damage} Falling back to the one before.")
    output_dir.require_free(folder, args)
    return None, {}


def with_todays_rows(
    checkpoint: Path, saved: dict[str, Any], settings: dict[str, Any], args: TrainingArguments, data: Splits
) -> dict[str, Any]:
    """The manifest `saved`, with the fingerprints of the tokens that this release makes of the same data."""
    changes = manifest.changed_settings(saved["settings"], settings, args)
    remade = {name: settings[name] for name in changes.keys() & settings if re.search(r"\(--(eval_)?dataset", name)}
    held_out = getattr(data.eval, "fingerprint", lambda: None)()
    competes = args.load_best_model_at_end and saved["history"].get("held_out", held_out) != held_out
    if saved["run_version"] == args.run_version or changes.keys() - remade or not (remade or competes):
        return saved
    evidence = changed_data_flag(checkpoint, args)
    if not evidence and (modified := modified_data_file(checkpoint, args, data)):
        evidence = f"{modified} If it was only copied, give it that file's time with `touch -r`."
    if evidence:
        say(f"The data has changed: {evidence}", sys.stderr)
        return saved
    say(
        f"warning: an earlier release wrote {checkpoint}, and this one makes other tokens of the same data. "
        "The run goes on with those, so its losses may step, and some rows of this epoch may come twice or not at all."
    )
    history = saved["history"] | ({"held_out": held_out} if competes else {})
    return saved | {"settings": saved["settings"] | remade, "history": history}


def require_resumable(
    checkpoint: Path,
    saved: dict[str, Any],
    settings: dict[str, Any],
    args: TrainingArguments,
    data: Splits,
    steps: int,
    shards: int,
) -> None:
    """`saved` is the checkpoint's manifest; the rest describes the run that would resume from it."""
    if changes := manifest.changed_settings(saved["settings"], settings, args):
        if _ROWS in changes:
            evidence = changed_data_flag(checkpoint, args) or modified_data_file(checkpoint, args, data)
            changes[_ROWS] = evidence or changes[_ROWS]
        if MODEL_SETTING in changes:
            changes[MODEL_SETTING] = changed_model(checkpoint, args) or changes[MODEL_SETTING]
        lines = [f"The checkpoint {checkpoint} comes from a run with other settings:"]
        lines += [f"  {name}: {difference}" for name, difference in changes.items()]
        path = quoted(checkpoint)
        if (config := checkpoint.parent / RUN_CONFIG).exists():
            own = ["--config", config, "--output_dir", args.output_dir, "--resume_from_checkpoint", checkpoint]
            lines.append(f"To resume, restore any file that has changed, and use only these flags: {quoted(*own)}")
        lines.append(
            f"To start a new run from its weights, give --model_name_or_path {path} and another --output_dir"
            + (f", after `python -m common.consolidate {path}`." if saved["shards"] > 1 else ".")
        )
        raise UsageError("\n".join(lines))
    if saved.get("model_revision") not in (None, args.model_revision):
        raise UsageError(
            f"The checkpoint {checkpoint} comes from commit {saved['model_revision']} of {args.model_name_or_path}, "
            f"and --model_revision names {args.model_revision}. Remove the flag, or start a new run."
        )
    if saved["step"] > steps:
        raise UsageError(f"{checkpoint} is past the run's {steps} steps. Raise --max_steps or --num_train_epochs.")
    if args.optim == "adamw_8bit" and saved["shards"] != shards:
        raise UsageError(
            f"{checkpoint} holds 8-bit Adam state in {saved['shards']} shard(s), which cannot be "
            "resharded. Resume with the same --fsdp and, if that is on, the same number of ranks."
        )


def best_checkpoint(resumed: Path | None, done: int, best_step: int | None) -> Path | None:
    """Where the best checkpoint so far lies, for a run that keeps it."""
    if resumed is None or best_step is None:
        return None
    places = [resumed] if best_step == done else [parent / f"checkpoint-{best_step}" for parent in _parents(resumed)]
    for place in places:
        if place.is_dir():
            return place
    raise UsageError(f"--load_best_model_at_end needs {places[0]}, the best checkpoint so far. Put it back.")
