"""Reads rows with a `chosen` and a `rejected` answer, as texts or as messages, from any source that --dataset takes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from common.args import TrainingArguments, UsageError, refuse_unused
from common.data import BadRow, Rows, Splits, load_text_data


def load_pairs(args: TrainingArguments, tokenizer: Any, model: Any) -> Splits:
    unused = ["dataset_weights", "prompt_column", "response_column", "text_column", "train_on_prompt", "eval_generate"]
    refuse_unused(args, unused, "on preference pairs")
    chosen, rejected = (load_text_data(args, tokenizer, model, side) for side in (chosen_row, rejected_row))
    held_out = Pairs(chosen.eval, rejected.eval) if chosen.eval and rejected.eval else None
    train = Pairs(chosen.train, rejected.train)
    return replace(chosen, train=train, eval=held_out, fingerprint=train.fingerprint())


def chosen_row(row: Any) -> dict[str, Any]:
    return _sides(row)[0]


def rejected_row(row: Any) -> dict[str, Any]:
    return _sides(row)[1]


def _sides(row: Any) -> list[dict[str, Any]]:
    """Both answers as ordinary rows. A pair with one bad side is bad as a whole, so that the sides stay in step."""
    if not (isinstance(row, dict) and all(_has_text(row.get(side)) for side in ("chosen", "rejected"))):
        raise BadRow("a pair needs an answer under `chosen` and one under `rejected`. Fill them in")
    prompt, answers = row.get("prompt") or row.get("question"), [row["chosen"], row["rejected"]]
    if all(isinstance(answer, list) for answer in answers):  # whole conversations begin with their prompt
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        if shared:
            prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
    if not prompt:
        raise BadRow("the pair has no `prompt`, and its answers are not conversations that begin alike. Add one")
    context = {key: row[key] for key in ("system", "tools") if key in row}
    return [context | {"prompt": prompt, "response": answer} for answer in answers]


def _has_text(answer: Any) -> bool:
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content") or answer[-1].get("value") or answer[-1].get("tool_calls")
    return bool(answer and str(answer).strip())


@dataclass
class Pairs:
    """A batch holds the chosen rows, and then the rejected rows in the same order."""

    chosen: Rows
    rejected: Rows

    def __post_init__(self) -> None:
        # Each side has left out its own bad rows, and the pairs are right only if those were the same rows.
        if len(self.chosen) != len(self.rejected) or not all(map(self._begin_alike, range(len(self)))):
            raise UsageError("Some pairs have only one answer that can be read. Correct those rows, or remove them.")

    def __len__(self) -> int:
        return len(self.chosen)

    def batch(self, indices: list[int]) -> dict[str, torch.Tensor]:
        sides = self.chosen.batch(indices), self.rejected.batch(indices)
        padding = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {
            key: pad_sequence([row for side in sides for row in side[key]], batch_first=True, padding_value=value)
            for key, value in padding.items()
        }

    def fingerprint(self) -> str:
        return self.chosen.fingerprint() + self.rejected.fingerprint()

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        return self.chosen.prompts(indices)

    def _begin_alike(self, index: int) -> bool:
        batch = self.batch([index])
        before_answers = (batch["labels"] != -100).any(dim=0).cumsum(dim=0) == 0
        return torch.equal(*batch["input_ids"][:, before_answers])
