"""Chooses the files that a folder or a glob stands for."""

import glob
import itertools
import os
import re
from pathlib import Path
from typing import Any

from common.base.console import quoted
from common.base.errors import UsageError
from common.base.files import RUN_CONFIG

from .image_cells import IMAGE_SUFFIX
from .readers import is_data_file
from .request import Request

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_OTHER_SPLITS = ("testing", "testset", "devset", "valset", "devtest", "evaluation", "holdout", "heldout")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|changelog|notice|copying|authors|makefile|dockerfile)(\.(md|txt|rst|pdf|html))?"
    r"|(readme|licen[cs]e)[\W_].*\.(md|txt)|dataset_infos?\.json|requirements\.txt|thumbs\.db"
    # Media, programs, settings and left-overs.
    rf"|.*({IMAGE_SUFFIX}|\.(svg|ico|mp[34]|wav|flac|ogg|m4a|avi|mov|mkv|webm|pyc?|ipynb|sh|sbatch|bat|jinja|ya?ml|toml"
    r"|ini|cfg|cff|bib|log|lock|md5|sha256|bak|tmp)|~|:zone.identifier)",
    re.IGNORECASE,
)
_WRITTEN_BY_A_RUN = re.compile(
    r"checkpoint-\d+.*|ema|adapter|best|generations|runs|lean_finetune|(metrics|layer_norms)\.jsonl|(merges|vocab)\.txt"
    r"|(\w*config|summary|plan|param_groups|.*\.index)\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken)\.json|.*\.(safetensors|model)"
)
_GENERATIONS = re.compile(r"(ema_)?step-\d+\.jsonl")
_OWN_KEYS = {"summary.json": b'"eval_rows"', "plan.json": b'"total_params"'}
_FILLER = re.compile(r"\d+|of|data|dataset|set|split|part|shard")  # words that leave a split's name plain


def _natural_order(path: Path) -> list[Any]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", str(path)))]


def _is_output(path: Path, root: Path, request: Request) -> bool:
    """Whether this run or an earlier one wrote a file found under `root`."""

    def is_run_folder(folder: Path) -> bool:
        return folder.resolve() in request.own_folders or (folder / RUN_CONFIG).exists()

    inner = path.relative_to(root)
    if any(is_run_folder(root / folder) for folder in inner.parents if folder.parts):
        return True
    # The data may also lie in the output folder itself, so there only the names can tell.
    if is_run_folder(root) and _WRITTEN_BY_A_RUN.fullmatch(inner.parts[0]):
        return True
    return _is_score_or_plan(path)


def _is_score_or_plan(path: Path) -> bool:
    """--eval_only and --dry_run write these, and leave no run's config beside them."""
    if path.name in _OWN_KEYS and path.stat().st_size < 2**20:
        return _OWN_KEYS[path.name] in path.read_bytes()
    return path.parent.name == "generations" and _GENERATIONS.fullmatch(path.name) is not None


def glob_files(pattern: str, request: Request) -> list[Path]:
    # A folder on the way may have brackets in its name.
    matches = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    root = Path(*itertools.takewhile(lambda part: not re.search(r"[*?[]", part), Path(pattern).parts))
    files = (Path(match) for match in matches if os.path.isfile(match))
    return sorted((path for path in files if not _is_output(path, root, request)), key=_natural_order)


def folder_files(folder: Path, request: Request) -> list[Path]:
    files, others = [], []
    for path in sorted(folder.rglob("*"), key=_natural_order):
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(folder).parts)
        if hidden or _NOT_DATA.fullmatch(path.name) or _is_output(path, folder, request):
            continue
        if is_data_file(path) and path.is_file():
            files.append(path)
        elif not path.is_dir() or (path.is_symlink() and any(map(is_data_file, path.rglob("*")))):
            others.append(path)
    if not files:
        raise UsageError(f"{folder} holds no .json, .jsonl, .csv, .tsv, .parquet or .txt file. Check --{request.flag}.")
    chosen = _split_files(folder, files, request)
    # A workbook beside its export, or an archive beside its content, is read through that.
    stems = {_stem(path) for path in files}
    if skipped := [path for path in others if path.is_dir() or not (_stem(path) in stems or _stem(path).is_dir())]:
        more = f" and {len(skipped) - 1:,} more" * (len(skipped) > 1)
        request.refuse(
            f"--{request.flag} {folder} would skip {skipped[0].relative_to(folder)}{more}. It reads JSON, CSV, TSV, "
            "Parquet, Arrow, .txt and .md files, and follows no link to a folder. "
            f"Convert it, or {_without_others(chosen, request)}"
        )
    return chosen


def _stem(path: Path) -> Path:
    return path.with_name(re.sub(r"(\.tar)?\.\w+(\.gz)?$", "", path.name))


def _without_others(files: list[Path], request: Request) -> str:
    """How to read these files alone."""
    root, suffix = glob.escape(os.path.commonpath(files)), files[0].suffix
    patterns = (str(files[0]), f"{root}/*{suffix}", f"{root}/**/*{suffix}")
    exact = next((one for one in patterns if glob_files(one, request) == files), None)
    return f"leave it out on purpose with --{request.flag} {quoted(exact)}" if exact else "move it out of the folder."


def _split_files(folder: Path, files: list[Path], request: Request) -> list[Path]:
    """The files of one split. A file belongs to the splits that are words of its path within the folder."""
    flag, split = request.flag, request.split
    names = {path: path.relative_to(folder) for path in files}
    words = {path: f" {' '.join(_words(str(name)))} " for path, name in names.items()}

    def named(split: str) -> list[Path]:
        return [path for path in files if f" {' '.join(_words(split))} " in words[path]]

    usual = EVAL_SPLITS + _OTHER_SPLITS
    held_out = {path for name in usual for path in named(name)} - set(named("train"))
    if split:
        chosen = named(split)
        if not chosen:
            raise UsageError(f"--{flag}_split {split}: no file in {folder} has that word in its name. Check it.")
    elif flag == "dataset":
        others = held_out.union(*map(named, request.eval_splits))
        chosen = [path for path in files if path not in others] or files
    else:
        chosen = next(filter(None, map(named, usual)), files)
    doubtful = _doubtful([names[path] for path in files if path in held_out], names)
    if doubtful and not split and (chosen != files or len(doubtful) < len(files)):
        raise UsageError(
            f"--{flag} {folder}: it is unclear from its name whether {doubtful[0]} is held out. If it is, rename it as "
            f"in test.jsonl, or move it into a folder `test`. If not, rename it, or give a glob: '{folder}/*'."
        )
    if left_out := sorted(str(names[path]) for path in set(files) - set(chosen)):
        shown = ", ".join(left_out[:5]) + (", …" if len(left_out) > 5 else "")
        request.note(f"{folder}: left out, as another split by name: {shown}. A glob takes every file.")
    return chosen


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", name.lower()))


def _doubtful(held_out: list[Path], names: dict[Path, Path]) -> list[Path]:
    """A split is plain as a whole name, as in test-01.jsonl, or where another file has `train` in its place."""

    def key(name: Path) -> tuple[str, ...]:
        stem = re.sub(r"-\d+-of-\d+-\w+|(\.\w+)(\.gz)?$", "", name.name)  # a Hub shard's name ends in a hash
        parts = [[word for word in _words(part) if not _FILLER.fullmatch(word)] for part in (*name.parent.parts, stem)]
        splits = (*EVAL_SPLITS, *_OTHER_SPLITS, "training", "trainset")
        return tuple(" ".join("train" if word in splits else word for word in part) for part in parts)

    twins = set(map(key, set(names.values()) - set(held_out)))
    return [name for name in held_out if "train" not in key(name) and key(name) not in twins]
