"""What the flags ask for one data set."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Request:
    flag: str  # dataset or eval_dataset
    name: str  # the flag's value
    split: str | None
    config: str | None
    known: Collection[str]  # the names of usable columns, which find a table's header
    encoding: str | None
    image_folder: Path | None
    cache_dir: str | None
    own_folders: list[Path]  # the run's output and cache
    eval_splits: list[str]
    notes: dict[str, None] = field(default_factory=dict)  # lines for the summary

    def note(self, line: str) -> None:
        self.notes[line] = None  # a file is read several times
