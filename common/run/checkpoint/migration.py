"""Brings what an earlier release stored up to date. No other code knows of those releases.

Such a run goes on from its own weights, state, step and flags, under today's rules.
"""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from common.args import TrainingArguments
from common.args.parsing import as_values
from common.base.files import (
    MANIFEST,
    RUN_CONFIG,
    RUN_FLAGS,
    file_checksum,
    matching,
    read_record,
    saved_flags,
    saved_manifest,
)
from common.data import Splits
from common.run import model_files, output_dir

_CHOOSE_ROWS = ["dataset_config", "dataset_split", "dataset_weights", "eval_dataset_split", "eval_dataset_size"]
_CHOOSE_ROWS += ["max_train_samples", "split_special_tokens"]
_NAME_FILES = ["dataset", "eval_dataset", "tokenizer", "chat_template", "image_folder"]
_NAME_COLUMNS = ["prompt_column", "response_column", "text_column", "prompt_template", "response_template"]
_COPY_SECONDS = 1  # files that were copied together differ this much in age


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest with today's records. Its `run_version` still says which one wrote it."""
    manifest = copy.deepcopy(manifest)
    if "settings" in manifest and manifest.setdefault("run_version", 1) < 3:  # 0.1 and 0.2
        manifest.setdefault("model_revision", None)
        manifest["skips_bad_rows"] = True  # today's rules refuse some rows that trained then
        settings = manifest["settings"]
        settings.setdefault("--frozen_dtype", settings.get("--mixed_precision", "no").replace("no", "fp32"))
        settings.setdefault("--load_best_model_at_end", False)
        history = manifest["history"]
        if "best" in history:
            last_step, last_scores = history["best"]["last"]
            history["best"]["training"], history["scores"] = [], last_scores if last_step else {}
    return manifest


def only_rows(state: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Where only some `rows` of an embedding train, 0.1 and 0.2 kept a master, state and average of all."""
    return state if len(state) == len(rows) else state[rows]


def is_in_8_bits(name: str, keys: set[str]) -> bool:
    """Such state shares its scales between rows, so the moments of the rows that train start again."""
    return f"optimizer/{name}/qmap1" in keys


def changed_data(checkpoint: Path, args: TrainingArguments, data: Splits) -> str | None:
    """What shows that the user has changed the data since `checkpoint`, if anything does.

    A checkpoint knows its rows by their tokens, and today's rules may make others of the same data. So the evidence
    is the run's flags, and the age of its files.
    """
    stored = saved_flags(checkpoint.absolute().parent)
    for name, then in stored.items():
        now = getattr(args, name, then)
        if name in _NAME_FILES:
            is_same = len(as_values(then)) == len(as_values(now))
            is_same &= all(map(_is_same_file, as_values(then), as_values(now)))
        else:  # today's rules may ask for a column that was guessed before
            is_same = then == now or not (name in _CHOOSE_ROWS or (name in _NAME_COLUMNS and then))
        if not is_same:
            return f"--{name} was {then}, and is now {now}."
    records = [checkpoint / MANIFEST, *matching(checkpoint.absolute().parent, [RUN_FLAGS, RUN_CONFIG])]
    oldest = min(records, key=os.path.getmtime)
    tokenizer = matching(Path(args.tokenizer_source().name), ["*token*", "*chat_template*"])
    for path in [*data.files, *tokenizer, *filter(os.path.isfile, as_values(args.chat_template))]:
        if os.path.getmtime(path) > os.path.getmtime(oldest) + _COPY_SECONDS:
            return f"{path} is newer than {oldest}. If it was only copied, give it that file's time with `touch -r`."
    return None


def _is_same_file(then: str, now: str) -> bool:
    """One that is no longer there may have moved."""
    if os.path.exists(then):
        return os.path.exists(now) and os.path.samefile(then, now)
    return then == now or (os.path.exists(now) and os.path.basename(then) == os.path.basename(now))


def was_lengthened(folder: Path, steps: int) -> bool:
    """0.1 kept a run's flags only in the file in which the user may have raised the length since."""
    return not (folder / RUN_FLAGS).exists() and read_record(folder / "summary.json").get("steps") != steps


def record_model(folder: Path, checkpoint: Path | None) -> None:
    """0.1 kept no record of its files. A checkpoint shows what the small ones held, and the card's end is known."""
    if not output_dir.holds_run(folder) or (folder / model_files.RECORD).exists():
        return
    saved = saved_manifest(checkpoint).get("files", {}) if checkpoint else {}
    for place in reversed(output_dir.model_folders(folder)):  # the folder's own record goes last
        record = {}
        for path in matching(place, model_files.PATTERNS):
            name = path.relative_to(place).as_posix()
            if name in saved and name != "config.json" and not any(map(path.match, model_files.WEIGHTS)):
                record[name] = saved[name]
            elif name != "README.md" or path.read_bytes().rstrip().rpartition(b"\n")[2].startswith(b"Library versions"):
                record[name] = file_checksum(path)
        model_files.write_record(place, record)
