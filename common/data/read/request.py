"""What the flags ask for one data set."""

from collections.abc import Collection
from dataclasses import dataclass, field

from common.args.flags import TrainingArguments


@dataclass
class Request:
    args: TrainingArguments
    flag: str  # dataset or eval_dataset
    name: str  # the flag's value
    split: str | None
    config: str | None
    known: Collection[str]  # the names of usable columns, which find a table's header
    notes: dict[str, None] = field(default_factory=dict)  # lines for the summary

    @property
    def old_rules(self) -> bool:
        """A resumed run of version 0.1 keeps the rows that it had."""
        return self.args.run_version < 2

    def note(self, line: str) -> None:
        self.notes[line] = None  # a file is read several times
