"""What a data module hands to a script, and the last checks that text and vision data share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from common.args.flags import EVALUATION_FLAGS, TrainingArguments
from common.args.parsing import refuse_unused

from .mix import Encoder, MixedRows, Part

HELD_OUT = "held-out rows"


class Rows(Protocol):
    """Prepared rows, read by index. Picklable, for loader workers."""

    def __len__(self) -> int: ...

    def batch(self, indices: list[int]) -> dict[str, Any]:
        """The rows as CPU tensors: the model's inputs, padded on the right, with `attention_mask`.

        Rows to predict tokens from also have `labels`, not shifted, and -100 where there is no target. If a row
        has weights, `weights` has the same shape, and multiplies each target's loss.
        """

    def columns(self, indices: list[int]) -> dict[str, list[Any]]:
        """For each of the `keep_columns` of `load_text_data`, the values of these rows."""

    def fingerprint(self) -> str:
        """Of the rows' content."""

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        """Inputs for `generate`, padded on the left and ending before the last answer; and those answers."""


@dataclass(frozen=True)
class Splits:
    train: Rows
    eval: Rows | None
    dropped_rows: int  # training rows that were skipped as bad, or left without a target
    fingerprint: str  # of the training rows' content: the same wherever the files lie
    report: list[str]  # lines for the start-up summary
    example: str = ""  # the one of those lines that shows a row
    longest_row: int = 0  # in tokens, of the training and the held-out rows
    longest: tuple[Rows, int] | None = None  # where to find that row
    image_bytes: int = 0  # memory that decoding the largest image takes
    template_date: str | None = None  # if the chat template prints it
    end_token: str | None = None  # with which the chat template ends an answer
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # of mixed data: the rows of each data set
    files: tuple[Path, ...] = ()  # the local files that the rows are read from, without images
    scored_on: str = HELD_OUT  # or "training rows", if the flags leave no others for an evaluation set


def checked_splits(
    args: TrainingArguments, train: list[Part], scored: list[Part], encoder: Encoder, notes: list[str]
) -> Splits:
    """Mix the data sets, refuse flags that they cannot use, and write the summary."""
    parts = [part for part in train + scored if part]
    report = [line for part in train + scored for line in part.records.info["report"]] + notes
    for token in args.add_tokens or ():
        if train and all(token in part.records.info["absent_tokens"] for part in train):
            report.append(f"warning: no training row holds {token!r}. --add_tokens takes tokens with spaces between.")
    train_rows, eval_rows = MixedRows(train, encoder, args.dataset_weights), MixedRows(parts[len(train) :], encoder)
    if not eval_rows:
        flags = [*EVALUATION_FLAGS, *(["eval_dataset_size"] if args.eval_dataset_size else [])]
        refuse_unused(args, flags, "with too few rows to hold any out (--eval_dataset_size sets how many)")
    if not eval_rows.with_answers():
        refuse_unused(args, ["eval_generate"], "on plain text, which has no answers")

    total = f"{_counted(len(train_rows), train)} to train on, " if train else ""
    report.append(f"Data: {total}{len(eval_rows):,} to evaluate on")
    sources: dict[str, dict[str, int]] = {}
    if len(train) > 1 or len(scored) > 1:
        for part, count in zip(train, train_rows.counts, strict=True):
            share = f"{count / len(train_rows):.1%} of an epoch, which sees each {count / len(part):.3g} time(s)"
            report.append(f"  {part.name}: {_counted(len(part), [part])} to train on; {share}")
            sources[part.name] = {"train_rows": len(part), "rows_per_epoch": count}
        for part in eval_rows.parts:
            report.append(f"  {part.name}: {_counted(len(part), [part])} to evaluate on")
            sources.setdefault(part.name, {})["eval_rows"] = len(part)
    examples = [MixedRows([part], encoder).example() for part in train or parts]
    tokens = [part.records.tokens[part.positions] for part in parts]
    longest = max(range(len(parts)), key=lambda number: tokens[number].max())
    return Splits(
        train_rows,
        eval_rows or None,
        dropped_rows=sum(part.records.info["left_out"] for part in train),
        fingerprint=train_rows.fingerprint(),
        report=list(dict.fromkeys(report + examples)),
        example=examples[0],
        longest_row=int(tokens[longest].max()),
        longest=(MixedRows([parts[longest]], encoder), int(tokens[longest].argmax())),
        image_bytes=max(part.records.info.get("image_bytes", 0) for part in parts),
        template_date=encoder.template_date,
        end_token=encoder.end_token,
        sources=sources,
    )


def _counted(count: int, parts: list[Part]) -> str:
    blocks = [part.records.info.get("block_length") for part in parts]
    return f"{count:,} blocks of up to {blocks[0]:,} tokens" if all(blocks) else f"{count:,} rows"
