"""A row of the user's data as it was read, and the limits on one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UsageError

_MAX_ROW_CHARACTERS = 2**24
_MAX_NESTING = 64
_MAX_MESSAGES = 2000


class _BadRow(UsageError):
    """What is wrong with one row. Whoever knows the row's place adds it, or skips the row."""


@dataclass(slots=True)
class _Row:
    value: Any  # usually a dict of columns; a `_BadRow` if the row could not be read
    place: str  # for messages: "data.jsonl, line 7"
    image_folder: Path = Path()  # where the row's image paths start
    repeat: int = 1  # times to train on it
    continues: bool = False  # a further piece of the previous row's text or list of messages


def _column_name(name: object) -> str:
    """The spelling in which names of columns, keys and roles are compared."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").lower().split())
