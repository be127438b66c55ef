"""A row of the user's data as it was read, and the limits on one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.base.errors import UsageError

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
MAX_MESSAGES = 2000
WRAPPERS = {"instances", "data", "rows", "records", "examples", "items"}  # keys under which an object lists rows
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


def with_shared_columns(outer: dict[str, Any], row: Any) -> Any:
    """A listed row, with the instruction and the like that the object around the list gives for all its rows."""
    if not isinstance(row, dict):
        return row
    shared = {column_name(key): cell for key, cell in outer.items() if column_name(key) in SHARED}
    if "definition" in shared:  # the instruction, in Super-NaturalInstructions
        shared.setdefault("instruction", shared.pop("definition"))
    own = set(map(column_name, row)) if shared else ()
    return {name: cell for name, cell in shared.items() if name not in own} | row
