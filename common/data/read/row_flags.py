"""Gives each data set those of the flags for columns and templates that apply to it."""

import contextlib
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from common.args.flags import TrainingArguments
from common.args.parsing import as_values
from common.base.errors import UsageError

from .formats import RowParser
from .row_template import row_template
from .rows import BadRow, column_name
from .sources import Source

_FLAGS = ("prompt_column", "response_column", "text_column", "image_column", "prompt_template", "response_template")
_FIRST_ROWS = 25


class _Flag(NamedTuple):
    part: str
    kind: str  # column or template
    value: str
    columns: Collection[str]  # that it reads

    def __str__(self) -> str:
        return f"--{self.part}_{self.kind} {self.value}"


class RowFlags:
    """In mixed data, a flag applies to the data sets that have its columns in their first rows."""

    def __init__(self, args: TrainingArguments) -> None:
        self._is_mixed = len(as_values(args.dataset)) > 1 or len(as_values(args.eval_dataset)) > 1
        self._train_on_prompt = args.train_on_prompt
        self._flags: list[_Flag] = []
        for flag in _FLAGS:
            values, (part, kind) = as_values(getattr(args, flag, None)), flag.split("_")
            if len(values) > 1 and not self._is_mixed and part != "image":
                raise UsageError(f"--{flag} is given several times, for a single --dataset. Keep one.")
            for value in values if kind == "template" else dict.fromkeys(map(column_name, values)):
                columns = row_template(part, value).columns if kind == "template" else {value}
                self._flags.append(_Flag(part, kind, value, columns))
        self.columns = frozenset(name for flag in self._flags for name in flag.columns)
        self._unused = list(self._flags)
        self._seen: list[str] = []  # columns

    def parser(self, source: Source, images: bool, edit_row: Callable[[Any], Any] | None) -> RowParser:
        if self._is_mixed:
            present = _find_columns(self.columns, source, edit_row, _FIRST_ROWS)
            flags = [flag for flag in self._flags if set(flag.columns) <= set(present)]
        else:
            flags = self._flags
            # A row may lack an image, or a column that a template only tests. A slip would then go unnoticed.
            for flag in (flag for flag in flags if flag.part == "image" or flag.kind == "template"):
                self._seen += _find_columns(set(flag.columns).difference(self._seen), source, edit_row, None)
                if self._seen and (missing := set(flag.columns).difference(self._seen)):
                    shown = ", ".join(repr(name[:40]) for name in list(dict.fromkeys(self._seen))[:30])
                    raise UsageError(f"{flag}: no row of {source.name} has `{min(missing)}`. The columns are {shown}.")
        image_columns = tuple(flag.value for flag in flags if flag.part == "image")
        firsts = {(flag.part, flag.kind): flag for flag in reversed(flags) if flag.part != "image"}.values()
        self._unused = [
            flag for flag in self._unused if flag not in firsts and not (flag.part == "image" and flag in flags)
        ]
        chosen, templates = (
            {flag.part: flag.value for flag in firsts if flag.kind == kind} for kind in ("column", "template")
        )
        return RowParser(
            dict(sorted(chosen.items())), images, self._train_on_prompt, (), templates, image_columns, edit_row
        )

    def refuse_unused(self) -> None:
        for flag in self._unused:
            raise UsageError(f"{flag} applies to none of the data sets. Check it, or remove the flag.")


def _find_columns(
    wanted: Collection[str], source: Source, edit_row: Callable[[Any], Any] | None, limit: int | None
) -> list[str]:
    """The columns of the first rows, of which no more are read than it takes to find those `wanted`."""
    found: dict[str, None] = {}
    for row in itertools.islice(source.read(), limit if wanted else 0):
        with contextlib.suppress(BadRow):
            value = edit_row(row.value) if edit_row and not isinstance(row.value, BadRow) else row.value
            found |= dict.fromkeys(map(column_name, value) if isinstance(value, dict) else ())
        if found.keys() >= set(wanted):
            break
    return list(found)
