"""Opens each --dataset and --eval_dataset with the flags that apply to it."""

import functools
import itertools
import re
from pathlib import Path

from common.args.flags import TrainingArguments
from common.args.parsing import as_values, refuse_unused
from common.base.errors import UsageError

from .columns import KNOWN_COLUMNS
from .formats import RowParser
from .request import Request
from .rows import column_name
from .selection import Selection
from .sources import Demo, Source, open_source


def open_data(args: TrainingArguments, demo: Demo, images: bool = False) -> tuple[list[Selection], list[Selection]]:
    """All rows of each training set, and of each evaluation set that a flag names. `demo` gives the demo's rows."""
    try:
        "".encode(args.encoding or "utf-8")
    except LookupError:
        raise UsageError(f"--encoding {args.encoding} is not known. Try utf-8, cp1252 or gb18030.") from None
    flags = {"prompt": args.prompt_column, "response": args.response_column, "text": args.text_column}
    wanted = [(part, column_name(name)) for part, names in flags.items() for name in as_values(names)]
    image_folder = getattr(args, "image_folder", None)
    request = functools.partial(
        Request,
        known=KNOWN_COLUMNS.union(name for _, name in wanted),
        encoding=args.encoding,
        image_folder=Path(image_folder).expanduser() if image_folder else None,
        cache_dir=args.cache_dir,
        own_folders=[Path(one).resolve() for one in (args.output_dir, args.cache_dir) if one],
        eval_splits=as_values(args.eval_dataset_split),
        resumes=bool(args.resumed),
    )
    names, eval_names = as_values(args.dataset), as_values(args.eval_dataset)
    is_mixed = len(names) > 1 or len(eval_names) > 1
    if not is_mixed and (repeated := [part for part, values in flags.items() if len(as_values(values)) > 1]):
        raise UsageError(f"--{repeated[0]}_column is given several times, for a single --dataset. Keep one.")

    def select(flag: str, label: str, names: list[str], configs: list[str | None]) -> list[Selection]:
        selections, splits = [], _for_each(args, f"{flag}_split", names)
        for name, short_name, split, config in zip(names, _short_names(names), splits, configs, strict=False):
            source = open_source(request(flag, name, split, config), demo)
            chosen = _columns_present(wanted, source) if is_mixed else dict(wanted)
            parser = RowParser(chosen, images, args.train_on_prompt)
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
    for part, name in wanted:
        if not any(one.parser.chosen.get(part) == name for one in train + held_out):
            raise UsageError(f"--{part}_column {name} applies to none of the data sets. Check it, or remove the flag.")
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


def _columns_present(wanted: list[tuple[str, str]], source: Source) -> dict[str, str]:
    """In mixed data, a column that a flag names applies to the data sets that have it in their first rows."""
    rows = (row.value for row in itertools.islice(source.read(), 25 if wanted else 0))
    present = {column_name(key) for row in rows if isinstance(row, dict) for key in row}
    return {part: name for part, name in reversed(wanted) if name in present}
