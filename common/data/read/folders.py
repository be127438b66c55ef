"""Chooses the files that a folder or a glob stands for."""

import glob
import itertools
import os
import re
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.args.parsing import as_values
from common.base.errors import UsageError
from common.base.files import RUN_CONFIG

from .readers import is_data_file

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|changelog|notice)(\.\w+)?|(readme|licen[cs]e)[\W_].*\.(md|txt)|dataset_infos?\.json",
    re.IGNORECASE,
)
_WRITTEN_BY_A_RUN = re.compile(
    r"checkpoint-\d+.*|ema|adapter|best|generations|runs|(metrics|layer_norms)\.jsonl|(merges|vocab)\.txt"
    r"|(\w*config|summary|plan|param_groups|.*\.index)\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json"
)


def _natural_order(path: Path) -> list[Any]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _belongs_to_a_run(args: TrainingArguments, root: Path, path: Path) -> bool:
    """Whether a file found under `root` is the output or the cache of this run or of an earlier one."""
    own = [Path(folder).expanduser().resolve() for folder in (args.output_dir, args.cache_dir) if folder]

    def is_run_folder(folder: Path) -> bool:
        return folder.resolve() in own or (folder / RUN_CONFIG).exists()

    inner = path.relative_to(root)
    if any(is_run_folder(root / folder) for folder in inner.parents if folder.parts):
        return True
    # The data may also lie in the output folder itself, so there only the names can tell.
    is_cache = inner.parts[0] == "lean_finetune"
    return is_run_folder(root) and (is_cache or _WRITTEN_BY_A_RUN.fullmatch(inner.parts[0]) is not None)


def glob_files(args: TrainingArguments, pattern: str) -> list[Path]:
    # A folder on the way may have brackets in its name.
    matches = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    root = Path(*itertools.takewhile(lambda part: not re.search(r"[*?[]", part), Path(pattern).parts))
    files = (Path(match) for match in matches if os.path.isfile(match))
    return sorted((path for path in files if not _belongs_to_a_run(args, root, path)), key=_natural_order)


def folder_files(
    args: TrainingArguments, flag: str, folder: Path, split: str | None, notes: dict[str, None]
) -> list[Path]:
    """The data files of one split. A file belongs to the splits that are words of its path within the folder."""
    words = {}
    for path in sorted(folder.rglob("*"), key=_natural_order):
        inner = path.relative_to(folder)
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in inner.parts)
        is_data = is_data_file(path) and path.is_file() and not hidden and not _NOT_DATA.fullmatch(path.name)
        if is_data and not _belongs_to_a_run(args, folder, path):
            words[path] = "_" + "_".join(re.findall(r"[^\W\d_]+|\d+", str(inner).lower())) + "_"
    if not words:
        raise UsageError(
            f"--{flag} {folder} holds no .json, .jsonl, .csv, .tsv, .parquet or .txt file. Check the path."
        )

    def named(name: str) -> list[Path]:
        wanted = "_".join(re.findall(r"[^\W\d_]+|\d+", name.lower()))
        return [path for path in words if f"_{wanted}_" in words[path]]

    if split:
        chosen = named(split)
        if not chosen:
            raise UsageError(f"--{flag}_split {split}: no file in {folder} has that word in its name. Check it.")
    elif flag == "dataset":
        held_out = {path for name in EVAL_SPLITS for path in named(name)} - set(named("train"))
        held_out.update(path for name in as_values(args.eval_dataset_split) for path in named(name))
        chosen = [path for path in words if path not in held_out] or list(words)
    else:
        chosen = next(filter(None, map(named, EVAL_SPLITS)), list(words))
    if left_out := sorted(str(path.relative_to(folder)) for path in words.keys() - set(chosen)):
        shown = ", ".join(left_out[:5]) + (", …" if len(left_out) > 5 else "")
        notes[f"{folder}: left out, as another split by name: {shown}. A glob takes every file."] = None
    return chosen
