"""What the flags ask for one data set."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from common.base.errors import UsageError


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
    resumes: bool  # the run has begun already
    notes: dict[str, None] = field(default_factory=dict)  # lines for the summary
    losses: list[str] = field(default_factory=list)  # what `refuse` let pass

    def note(self, line: str) -> None:
        self.notes[line] = None  # a file is read several times

    def refuse(self, loss: str) -> None:
        """Stop, as data would be lost that no flag gives up. A run that has begun so must be able to end."""
        if not self.resumes:
            raise UsageError(loss)
        self.losses.append(f"warning: the run goes on, but a new one would stop here. {loss}")
