"""What a data module hands to a script."""

from dataclasses import dataclass
from typing import Any, Protocol


class Rows(Protocol):
    """Prepared rows, read by index. Picklable, for loader workers."""

    def __len__(self) -> int: ...

    def batch(self, indices: list[int]) -> dict[str, Any]:
        """The rows as CPU tensors: the model's inputs, padded on the right, with `attention_mask`.

        Rows to predict tokens from also have `labels`, not shifted, and -100 where there is no target.
        """

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        """Inputs for `generate`, padded on the left and ending before the last answer; and those answers."""


@dataclass(frozen=True)
class Splits:
    train: Rows
    eval: Rows | None
    dropped_rows: int  # training rows that were skipped as bad, or left without a target
    fingerprint: str  # of the training rows' content: the same wherever the files lie
    report: list[str]  # lines for the start-up summary
