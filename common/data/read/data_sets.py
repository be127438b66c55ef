"""Opens each --dataset and --eval_dataset with the flags that apply to it."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.args.parsing import as_values, refuse_unused
from common.base.errors import UsageError

from .columns import KNOWN_COLUMNS
from .request import Request
from .row_flags import RowFlags
from .selection import Selection
from .sources import Demo, Source, open_source


def open_data(
    args: TrainingArguments, demo: Demo, images: bool = False, edit_row: Callable[[Any], Any] | None = None
) -> tuple[list[Selection], list[Selection]]:
    """All rows of each training set, and of each evaluation set that a flag names. `demo` gives the demo's rows."""
    try:
        "".encode(args.encoding or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding {args.encoding} is not known. Try utf-8, cp1252 or gb18030.") from None
    row_flags = RowFlags(args)
    image_folder = getattr(args, "image_folder", None)
    request = functools.partial(
        Request,
        known=KNOWN_COLUMNS | row_flags.columns,
        encoding=args.encoding,
        image_folder=Path(image_folder).expanduser() if image_folder else None,
        cache_dir=args.cache_dir,
        own_folders=[Path(one).resolve() for one in (args.output_dir, args.cache_dir) if one],
        eval_splits=as_values(args.eval_dataset_split),
        resumes=bool(args.resumed),
    )
    names, eval_names = as_values(args.dataset), as_values(args.eval_dataset)

    def select(flag: str, label: str, names: list[str], configs: list[str | None]) -> list[Selection]:
        selections, splits = [], _for_each(args, f"{flag}_split", names)
        for name, short_name, split, config in zip(names, _short_names(names), splits, configs, strict=False):
            source = open_source(request(flag, name, split, config), demo)
            parser = row_flags.parser(source, images, edit_row)
            selections.append(Selection(source, parser, args.skip_bad_rows, label, short_name))
        _refuse_unused_split(args, f"{flag}_split", [one.source for one in selections])
        return selections

    configs = _for_each(args, "dataset_config", names or eval_names)  # --eval_only needs no --dataset
    train, held_out = select("dataset", "training", names, configs), []
    for one in train:
        one.holds_out = not eval_names and args.eval_dataset_size != 0
    if eval_names and names:
        # A configuration belongs to the --dataset of the same name, unless no --dataset needs one.
        spare = None if any("config" in one.source.uses for one in train) else configs[0]
        configs = [configs[names.index(name)] if name in names else spare for name in eval_names]
    if eval_names:
        held_out = select("eval_dataset", "evaluation", eval_names, configs)
    elif args.eval_dataset_split:
        for one, split in zip(train, select("eval_dataset", "evaluation", names, configs), strict=True):
            if split.source.request.split and "split" in one.source.uses:
                held_out.append(split)
                one.holds_out = False

    used = {flag for one in train + held_out for flag in one.source.uses}
    if "config" not in used:
        refuse_unused(args, ["dataset_config"], "on data that is not a Hub data set")
    if "encoding" not in used:
        refuse_unused(args, ["encoding"], "on data that is not in text files")
    row_flags.refuse_unused()
    return train, held_out


def _for_each(args: TrainingArguments, flag: str, names: list[str]) -> list[str | None]:
    """The value of a flag for each data set. It is given once for all, or once for each."""
    values = as_values(getattr(args, flag)) or [None]
    if len(values) not in (1, len(names)):
        raise UsageError(
            f"--{flag} has {len(values)} values for {len(names)} data set(s). Give one, or one for each, "
            "with `none` for a data set that needs none."
        )
    return [None if value == "none" else value for value in values] * (len(names) // len(values))


def _refuse_unused_split(args: TrainingArguments, flag: str, sources: list[Source]) -> None:
    """A split that is given once needs to apply to only one of the data sets."""
    unused = [source.name for source in sources if source.request.split and "split" not in source.uses]
    if unused and (len(unused) == len(sources) or len(as_values(getattr(args, flag))) > 1):
        refuse_unused(args, [flag], f"on {unused[0]}, which has no splits")


def _short_names(names: list[str]) -> list[str]:
    """The last part of each path, without extensions. One that recurs gets its folder's name, or else a number."""
    paths = []
    for name in names:
        stems = (re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in Path(name).parts)
        paths.append(list(filter(None, stems)) or ["data"])
    last = [path[-1] for path in paths]
    short = ["_".join(path[-2:]) if last.count(path[-1]) > 1 else path[-1] for path in paths]
    return short if len(set(short)) == len(short) else [f"{name}_{number}" for number, name in enumerate(last, 1)]
