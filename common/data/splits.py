"""What a data module hands to a script, and the last checks that text and vision data share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from common.args.flags import EVALUATION_FLAGS, TrainingArguments
from common.args.parsing import refuse_unused
from common.base.errors import UsageError

from .cache import cached_records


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
    template_date: str | None = None  # if the chat template prints it
    end_token: str | None = None  # with which the chat template ends an answer


def checked_splits(
    args: TrainingArguments,
    train: Any,
    held_out: Any,
    notes: list[str],
    shared: int,
    example: str,
    unit: str = "rows",
) -> Splits:
    """Refuse empty data, and write the summary. `shared` evaluation rows also occur in training.

    The rows also need `fingerprint()`, and `records` whose `info` has their selection's summary.
    """
    if not train:
        raise UsageError(train.records.info["error_if_empty"])
    if not held_out:
        if args.eval_dataset or args.eval_dataset_split or args.eval_dataset_size:
            raise UsageError(held_out.records.info["error_if_empty"])
        refuse_unused(args, EVALUATION_FLAGS, "with too few rows to hold any out (--eval_dataset_size sets how many)")
    report = notes + [line for rows in (train, held_out) if rows is not None for line in rows.records.info["report"]]
    report.append(f"Data: {len(train):,} {unit} to train on, {len(held_out or ()):,} to evaluate on")
    if shared:
        what = "show an image that is also" if getattr(args, "task", None) == "retrieval" else "also occur"
        report.append(f"Warning: {shared:,} evaluation row(s) {what} in training, so the scores will be too good.")
    report = list(dict.fromkeys([*report, example]))
    info = train.records.info
    return Splits(train, held_out or None, info["left_out"], train.fingerprint(), report, **info.get("template", {}))


def count_shared(args: TrainingArguments, key: Any, train: Iterable[int], held_out: Iterable[int]) -> int:
    """How many hashes of `held_out` are in `train`. Neither is read if the count is cached under `key`."""

    def count(_: Any) -> dict[str, int]:
        wanted = list(held_out)
        found = set(wanted).intersection(train if wanted else ())
        return {"shared": sum(one in found for one in wanted)}

    return cached_records(args.cache_dir, ["shared", key], count).info["shared"]
