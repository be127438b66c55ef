"""Reads rows with a chosen and a rejected answer. Each answer, with the other columns, is read as an ordinary row."""

import functools
import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from common.args import TrainingArguments, UsageError, refuse_unused
from common.args.parsing import as_values
from common.data import BadRow, Rows, Splits, load_text_data
from common.data.read.cells import as_list, texts_in
from common.data.read.columns import CONVERSATIONS, PROMPTS, RESPONSES, THOUGHT
from common.data.read.formats import LABELS, PREFERENCES
from common.data.read.messages import role_of
from common.data.read.row_template import row_template
from common.data.read.rows import column_name


def load_pairs(args: TrainingArguments, tokenizer: Any, model: Any) -> Splits:
    unused = ["dataset_weights", "response_column", "text_column", "train_on_prompt", "eval_generate"]
    refuse_unused(args, unused, "on preference pairs")
    if not all("response" in row_template("response", one).columns for one in as_values(args.response_template)):
        raise UsageError("On preference pairs, --response_template must read `response`, which is each answer in turn.")
    is_named = bool(args.prompt_column or args.prompt_template)

    def load(side: str) -> Splits:
        edit_row = functools.partial(one_side, side=side, prompt_is_named=is_named)
        return load_text_data(args, tokenizer, model, edit_row, keep_columns={"pair": str})

    chosen, template, rejected = load("chosen"), tokenizer.chat_template, load("rejected")
    if tokenizer.chat_template != template:  # a rejected answer needed the default template
        chosen = load("chosen")
    train = _join(chosen.train, rejected.train)
    held_out = _join(chosen.eval, rejected.eval) if chosen.eval and rejected.eval else None
    dropped = len(chosen.train) - len(train)
    reason = "whose answers are the same within --max_length, or of which only one can be used"
    if not train:
        raise UsageError(f"No pair is left, after dropping {dropped:,} {reason}. Raise --max_length, or correct them.")

    report = [line for line in chosen.report if not line.startswith("Data:")]
    others = (line for line in rejected.report if line not in report or line.startswith("Truncated"))
    report += [f"Rejected answers: {line}" for line in others if not line.startswith("Data:")]
    report += [f"Dropped {dropped:,} training pair(s) {reason}"] if dropped else []
    report.append(f"Data: {len(train):,} pairs to train on, {len(held_out or ()):,} to evaluate on")
    return replace(
        max(chosen, rejected, key=lambda side: side.longest_row),
        train=train,
        eval=held_out or None,
        dropped_rows=chosen.dropped_rows + dropped,
        fingerprint=train.fingerprint(),
        report=report,
    )


def one_side(row: Any, side: str, prompt_is_named: bool = False) -> dict[str, Any]:
    """The row with its "chosen" or its "rejected" answer as the response. Both sides have the same `pair`."""
    cells = {column_name(key): cell for key, cell in row.items() if cell is not None} if isinstance(row, dict) else {}
    if thought := next((name for name in cells if THOUGHT.fullmatch(name) and cells[name]), None):
        raise BadRow(f"`{thought}` may belong to either answer. Name it `chosen_{thought}`, or remove it")

    prompt = [] if prompt_is_named else list(as_list(_first(cells, *CONVERSATIONS), "the conversation"))
    last = [prompt.pop()] if prompt and isinstance(prompt[-1], dict) and role_of(prompt[-1]) == "assistant" else None
    chosen = _first(cells, "chosen", *(f"chosen_{name}" for name in RESPONSES), *RESPONSES) or last
    rejected = _first(cells, "rejected", *(f"rejected_{name}" for name in RESPONSES))
    if not (_has_text(chosen) and _has_text(rejected)):
        raise BadRow("a pair needs an answer under `chosen` and one under `rejected`. Fill them in")
    if isinstance(chosen, list) and isinstance(rejected, list):  # whole conversations begin with their prompt
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        prompt, chosen, rejected = chosen[:shared] or prompt, chosen[shared:], rejected[shared:]
        if any(isinstance(one, dict) and role_of(one) == "user" for one in (chosen[0], rejected[0])):
            raise BadRow("the two conversations ask different questions. Give both answers the same prompt")
    if prompt_is_named:  # a flag makes it, from any of the columns
        prompt = []
    elif prompt and str(cells.get("instruction", "")).strip() not in "\n".join(texts_in(prompt)):
        raise BadRow("`instruction` belongs to the prompt, whose messages do not hold it. Write it into them")
    elif not prompt and cells.keys().isdisjoint(PROMPTS):
        raise BadRow(
            "the pair has no `prompt`, and its answers are not conversations that begin alike. "
            "Add one, or name it with --prompt_column or --prompt_template"
        )

    used = {"chosen", *RESPONSES, *LABELS, *(set(PROMPTS) - {"input"} if prompt else ())}
    used.update(() if prompt_is_named else CONVERSATIONS)
    edited = {name: cell for name, cell in cells.items() if name not in used and not PREFERENCES.fullmatch(name)}
    for name in [name for name in edited if THOUGHT.fullmatch(name.removeprefix(f"{side}_"))]:
        edited[name.removeprefix(f"{side}_")] = edited.pop(name)
    edited |= {"prompt": prompt} if prompt else {}
    edited["response"] = chosen if side == "chosen" else rejected
    return edited | {"pair": hashlib.sha256(ascii(row).encode()).hexdigest()[:32]}


def _first(cells: dict[str, Any], *names: str) -> Any:
    return next((cells[name] for name in names if name in cells), None)


def _has_text(answer: Any) -> bool:
    answer = answer[-1] if isinstance(answer, list) and answer else answer
    if isinstance(answer, dict) and role_of(answer):
        answer = answer.get("content") or answer.get("value") or answer.get("tool_calls")
    return answer is not None and bool(str(answer).strip())


@dataclass
class Pairs:
    """A batch holds the chosen rows, and then the rejected rows in the same order."""

    chosen: Rows
    rejected: Rows
    indices: list[tuple[int, int]]  # for each pair, its row on either side

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: list[int]) -> dict[str, torch.Tensor]:
        sides = self.chosen.batch(self._side(indices, 0)), self.rejected.batch(self._side(indices, 1))
        padding = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {
            key: pad_sequence([row for side in sides for row in side[key]], batch_first=True, padding_value=value)
            for key, value in padding.items()
        }

    def columns(self, indices: list[int]) -> dict[str, list[Any]]:
        return self.chosen.columns(self._side(indices, 0))

    def fingerprint(self) -> str:
        return self.chosen.fingerprint() + self.rejected.fingerprint()

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        return self.chosen.prompts(self._side(indices, 0))

    def _side(self, indices: list[int], side: int) -> list[int]:
        return [self.indices[index][side] for index in indices]


def _join(chosen: Rows, rejected: Rows) -> Pairs:
    """Each side has left out its own bad rows, so they are matched by `pair`. Equal answers teach nothing."""
    partners = {rejected.columns([index])["pair"][0]: index for index in range(len(rejected))}
    indices = []
    for index in range(len(chosen)):
        if (partner := partners.get(chosen.columns([index])["pair"][0])) is not None:
            one, other = chosen.batch([index]), rejected.batch([partner])
            if "weights" in one:
                raise UsageError("DPO cannot weigh its pairs. Remove the column of weights.")
            if not torch.equal(one["input_ids"], other["input_ids"]):
                indices.append((index, partner))
    return Pairs(chosen, rejected, indices)
