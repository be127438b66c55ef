"""Tells the user what has changed since a checkpoint, which knows its rows and its model only by their checksums."""

import os
from pathlib import Path

from common.args import TrainingArguments
from common.args.parsing import as_values
from common.base.files import MANIFEST, RUN_CONFIG, RUN_FLAGS, matching, saved_flags
from common.data import Splits

_CHOOSE_ROWS = ["dataset_config", "dataset_split", "dataset_weights", "eval_dataset_split", "eval_dataset_size"]
_CHOOSE_ROWS += ["max_train_samples", "split_special_tokens"]
_NAME_FILES = ["dataset", "eval_dataset", "tokenizer", "chat_template", "image_folder"]
_NAME_COLUMNS = ["prompt_column", "response_column", "text_column", "prompt_template", "response_template"]
_COPY_SECONDS = 1  # files that were copied together differ this much in age


def changed_data_flag(checkpoint: Path, args: TrainingArguments) -> str | None:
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
    return None


def modified_data_file(checkpoint: Path, args: TrainingArguments, data: Splits) -> str | None:
    records = [checkpoint / MANIFEST, *matching(checkpoint.absolute().parent, [RUN_FLAGS, RUN_CONFIG])]
    oldest = min(records, key=os.path.getmtime)
    tokenizer = matching(Path(args.tokenizer_source().name), ["*token*", "*chat_template*"])
    for path in [*data.files, *tokenizer, *filter(os.path.isfile, as_values(args.chat_template))]:
        if os.path.getmtime(path) > os.path.getmtime(oldest) + _COPY_SECONDS:
            return f"{path} was modified after {oldest} was written."
    return None


def changed_model(checkpoint: Path, args: TrainingArguments) -> str | None:
    then, now = saved_flags(checkpoint.absolute().parent).get("model_name_or_path"), args.model_name_or_path
    return f"the files in {now} have changed" if then == now else then and f"was {then}, is now {now}"


def _is_same_file(then: str, now: str) -> bool:
    """One that is no longer there may have moved."""
    if os.path.exists(then):
        return os.path.exists(now) and os.path.samefile(then, now)
    return then == now or (os.path.exists(now) and os.path.basename(then) == os.path.basename(now))
