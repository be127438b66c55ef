"""A row of the user's data as it was read, and the limits on one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from common.base.errors import UsageError

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
MAX_MESSAGES = 2000
MAX_WEIGHT = 1e9  # far larger ones overflow the gradient's norm
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"
WEIGHT = ("weight", "weights", "sample_weight", "example_weight", "row_weight", "loss_weight", "loss_scale")
_WRAPPERS = {"instances", "data", "rows", "records", "examples", "items"}  # keys under which an object lists rows
SHARED = {"instruction", "definition", "prompt", "context", "system", "system_prompt", "tools"}  # apply to those rows


class BadRow(UsageError):
    """What is wrong with one row. Whoever knows the row's place adds it, or skips the row."""


@dataclass(slots=True)
class Row:
    value: Any  # usually a dict of columns; a `BadRow` if the row could not be read
    place: str  # for messages: "data.jsonl, line 7"
    image_folder: Path = Path()  # where the row's image paths start
    repeat: int = 1  # times to train on it
    continues: bool = False  # a further piece of the previous row's text or list of messages


def column_name(name: object) -> str:
    """The spelling in which names of columns, keys and roles are compared."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").lower().split())


def limited_lines(file: TextIO) -> Iterator[str]:
    """A line over the limit on a row comes in pieces, so that it cannot fill the memory."""
    return iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")


def wrapped_rows(outer: dict[str, Any]) -> list[Any] | None:
    """The rows that an object lists, if it does, each with the instruction and the like that it gives for all."""
    lists = [cell for key, cell in outer.items() if isinstance(cell, list) and column_name(key) in _WRAPPERS]
    lists = [rows for rows in lists if not rows or isinstance(rows[0], dict | BadRow)]
    if not lists:
        return None
    shared = {column_name(key): cell for key, cell in outer.items() if column_name(key) in SHARED}
    if "definition" in shared:  # the instruction, in Super-NaturalInstructions
        shared.setdefault("instruction", shared.pop("definition"))

    def completed(row: dict[str, Any]) -> dict[str, Any]:
        own = set(map(column_name, row))
        return {name: cell for name, cell in shared.items() if name not in own} | row

    return [completed(row) if shared and isinstance(row, dict) else row for rows in lists for row in rows]
