"""Turns each kind of example into rows of tokens, applies the limit on their length, and pads batches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from common.args.flags import TrainingArguments
from common.base.errors import UsageError
from common.data.cache import Records
from common.data.lengths import block_length, length_limit
from common.data.mix import Encoder, Record
from common.data.read.cells import as_structure, as_text, excerpt, is_blank
from common.data.read.formats import Conversation, PlainText, Tokens, is_cut
from common.data.read.messages import message_text
from common.data.read.rows import MAX_WEIGHT, BadRow
from common.data.read.selection import Selection

from .chat import ChatRenderer, Rendered
from .control_tokens import FILLER, ControlTokens
from .tokens import (
    TokenRow,
    encode_chats,
    encode_pairs,
    in_batches,
    padded,
    target_tensors,
    text_blocks,
    tokenizer_signature,
)

COLUMN_TYPES = (str, int, float, list[int], list[float])
_KINDS = {PlainText: "is plain text", Conversation: "has a prompt or messages", Tokens: "is already tokens"}


class NeedsTemplate(Exception):
    """A row is more than a prompt and a response. All rows then use the default template, to look alike."""


class TextEncoder(Encoder):
    def __init__(self, args: TrainingArguments, tokenizer: Any, model: Any, keep_columns: dict[str, Any]) -> None:
        config = getattr(model, "config", None)
        super().__init__(length_limit(args.max_length, config))
        self._tokenizer, self._block_length, self._keep_columns = tokenizer, block_length(args, config), keep_columns
        self._splits_tokens, self._added_tokens = args.split_special_tokens, args.add_tokens or []
        self._vocabulary = len(tokenizer if model is None else model.get_input_embeddings().weight)
        pad_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self._pad_id = next(one for one in pad_ids if one is not None and one < self._vocabulary)
        self._control = ControlTokens(tokenizer, [tokenizer.eos_token or ""])
        self.renderer: ChatRenderer | None = None

    def key(self, selection: Selection) -> Any:
        is_chat = isinstance(selection.first, Conversation)
        template = [self._tokenizer.chat_template, self.template_date] if is_chat else None
        flags = [self._vocabulary, self._keep_columns, self._splits_tokens, self._added_tokens]
        return [tokenizer_signature(self._tokenizer), template, flags]

    def records(self, selection: Selection, info: dict[str, Any]) -> Iterator[Record]:
        kind, tokenizer = type(selection.first), self._tokenizer
        if kind is PlainText:
            rows = text_blocks(tokenizer, self._converted(selection, self._document), self._block_length)
            info["block_length"] = self._block_length
        else:
            rows = self._converted(selection, self._given_row) if kind is Tokens else self._conversation_rows(selection)
        absent = info["absent_tokens"] = {token: tokenizer.convert_tokens_to_ids(token) for token in self._added_tokens}
        for row in rows:
            if (largest := int(row.ids.max())) >= self._vocabulary:
                raise UsageError(
                    f"The data holds the token {tokenizer.decode([largest])!r}, number {largest:,}, but the model has "
                    f"only {self._vocabulary:,} embeddings. Use the model's own --tokenizer, or resize its embeddings."
                )
            absent = info["absent_tokens"] = {token: one for token, one in absent.items() if one not in row.ids}
            info["has_answers"] &= kind is Conversation or row.prompt_length > 0
            yield row.pack(), xxhash.xxh3_64_intdigest(row.ids.tobytes()) >> 1, len(row.ids)

    def read(self, records: Records, position: int) -> TokenRow:
        return TokenRow.unpack(records[position])

    def batch(self, rows: list[TokenRow]) -> dict[str, Any]:
        return padded([row.ids for row in rows], self._pad_id, "right") | target_tensors(rows)

    def columns(self, rows: list[TokenRow]) -> dict[str, list[Any]]:
        return {name: [row.extra["columns"][name] for row in rows] for name in self._keep_columns}

    def prompts(self, rows: list[TokenRow]) -> tuple[dict[str, Any], list[str]]:
        inputs = padded([row.ids[: row.prompt_length] for row in rows], self._pad_id, "left")
        return inputs, [row.reference for row in rows]

    def example(self, row: TokenRow) -> str:
        return row.shown(self._tokenizer)

    def _converted(self, selection: Selection, convert: Callable[..., Iterator[Any]]) -> Iterator[Any]:
        """What `convert` makes of each example. It may raise `BadRow`."""
        kind = type(selection.first)
        for place, example in selection.examples():
            try:
                if not isinstance(example, kind):
                    raise BadRow(f"the row {_KINDS[type(example)]}, and the first {_KINDS[kind]}. Keep one kind")
                if self._keep_columns and is_cut(example):
                    raise UsageError(
                        f"{place}: this script needs columns of each row, which data in blocks cannot keep."
                    )
                yield from convert(selection, place, example)
            except BadRow as problem:
                selection.reject(place, problem)

    def _untemplated(self, selection: Selection, place: str, texts: list[str]) -> list[str]:
        """The texts of a row that gets no template. Their control tokens are text, unless the row is rendered."""
        whole, splits = "\n".join(texts), self._splits_tokens
        if not self._control.pattern.search(whole):
            return texts
        if splits is None:
            splits = not self._control.is_rendered(whole, len(texts) == 1)
        texts, warnings = self._control.escaped(texts, splits, in_answer=not self._splits_tokens)
        selection.warn(place, warnings)
        return texts

    def _document(self, selection: Selection, place: str, example: PlainText) -> Iterator[PlainText]:
        yield replace(example, text=self._untemplated(selection, place, [example.text])[0])

    def _rendered(self, selection: Selection, place: str, example: Conversation) -> Iterator[tuple[str, Any, Rendered]]:
        if renderer := self.renderer:
            parts = self._cut_to_fit(example, renderer) if example.is_stream else [example]
            rows = [one for part in parts for one in renderer.rows(part)]
            selection.notes |= renderer.notes
        elif example.is_pair:
            prompt, answer = self._untemplated(selection, place, list(map(message_text, example.messages)))
            if not self._control.opens_answer(prompt):
                prompt += "\n"
            rows = [Rendered(prompt + answer, [(len(prompt), len(prompt + answer))], [answer.replace(FILLER, "")])]
        else:
            raise NeedsTemplate
        for rendered in rows:
            selection.warn(place, rendered.warnings)
            yield place, example, rendered

    def _conversation_rows(self, selection: Selection) -> Iterator[TokenRow]:
        length, train_on_prompt = self.limit.tokens, selection.parser.train_on_prompt
        encode = encode_chats if self.renderer else encode_pairs
        for batch in in_batches(self._converted(selection, self._rendered), lambda item: item[2].text):
            results = encode(self._tokenizer, [rendered for _, _, rendered in batch], length)
            for (place, example, _), encoded in zip(batch, results, strict=True):
                if not (example.answers and encoded.ranges):
                    selection.drop(place, "it has no answer to learn")
                    continue
                end = len(encoded.ids) if train_on_prompt else encoded.ranges[-1][1]
                row = encoded.row(length, train_on_prompt, example.weight)
                yield from self._finished(selection, place, example, row, end)

    def _cut_to_fit(self, stream: Conversation, renderer: ChatRenderer) -> list[Conversation]:
        """Halve a flat list of messages, before a user's turn, until the parts fit. Each keeps the system message."""
        messages, answers, length = stream.messages, stream.answers, self._block_length
        roles = [message["role"] for message in messages]
        cuts = [cut for cut in range(1, max(answers, default=0)) if roles[cut - 1 : cut + 1] == ["assistant", "user"]]
        if not cuts or len(encode_chats(self._tokenizer, [renderer.render(stream)], length)[0].ids) <= length:
            return [stream]
        cut, system = cuts[len(cuts) // 2], messages[:1] if roles[0] == "system" else []
        halves = [
            Conversation(messages[:cut], [index for index in answers if index < cut]),
            Conversation(system + messages[cut:], [index - cut + len(system) for index in answers if index >= cut]),
        ]
        return [part for half in halves for part in self._cut_to_fit(half, renderer)]

    def _given_row(self, selection: Selection, place: str, example: Tokens) -> Iterator[TokenRow]:
        lists = self._checked_lists(example)
        targets = np.flatnonzero(lists["labels"] != -100)
        # Nothing predicts the first token.
        learnt = np.flatnonzero(((lists["labels"] != -100) & (np.float32(lists.get("weights", 1)) != 0))[1:]) + 1
        if not learnt.size:
            selection.drop(place, "its weights are 0" if targets.any() else "it has no label to learn")
            return
        # The last run of targets is the answer, which evaluation generates.
        start = targets[np.diff(targets, prepend=-2) > 1][-1]
        reference = self._tokenizer.decode(lists["labels"][start : targets[-1] + 1], skip_special_tokens=True)
        cut = {name: values[: self.limit.tokens] for name, values in lists.items()}
        ids, is_target = cut["input_ids"], cut["labels"] != -100
        row = TokenRow(ids, is_target, min(int(start), len(ids)), reference if start else "")
        if (ids != cut["labels"])[is_target].any():
            row.extra["labels"] = cut["labels"].tolist()
        if "weights" in cut:
            row.extra["weights"] = cut["weights"].tolist()
        kept = row if learnt[0] < len(ids) else None
        yield from self._finished(selection, place, example, kept, int(targets[-1]) + 1)

    def _checked_lists(self, example: Tokens) -> dict[str, np.ndarray]:
        """The row's `input_ids`, `labels` and any `weights`, without the padding that its `attention_mask` shows."""
        cells = {name: cell for name, cell in example.cells.items() if name == "input_ids" or not is_blank(cell)}
        lists = {name: _numbers(cell, name, float if name == "weights" else int) for name, cell in cells.items()}
        for name, values in lists.items():
            if values.ndim != 1:
                raise BadRow(f"`{name}` is {excerpt(cells[name])}, not a list of finite numbers. Make it one")
            if name == "weights" and (abs(values) > MAX_WEIGHT).any():
                raise BadRow(f"`weights` holds {max(values, key=abs):g}, beyond ±{MAX_WEIGHT:g}. Scale them down")
            if len(values) != len(lists["input_ids"]):
                raise BadRow(f"`{name}` has {len(values):,} values for {len(lists['input_ids']):,} `input_ids`")
        lists.setdefault("labels", lists["input_ids"])
        for name, ids in (("input_ids", lists["input_ids"]), ("labels", lists["labels"][lists["labels"] != -100])):
            if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
                raise BadRow(f"`{name}` holds {outside[0]}, outside the vocabulary of {self._vocabulary:,} tokens")
        mask = lists.pop("attention_mask", None)
        if mask is not None and not np.isin(mask, (0, 1)).all():
            raise BadRow("`attention_mask` holds more than 0 and 1. Give each sequence a row of its own")
        return lists if mask is None else {name: values[mask == 1] for name, values in lists.items()}

    def _finished(
        self, selection: Selection, place: str, example: Any, row: TokenRow | None, end: int
    ) -> Iterator[TokenRow]:
        """The `row` with its kept columns, unless it is bad or has no target. Uncut, its targets stop at `end`."""
        try:
            columns = {name: _column(example.columns[name], name, kind) for name, kind in self._keep_columns.items()}
        except BadRow as problem:
            selection.reject(place, problem)
            return
        if end > self.limit.tokens and selection.skips_long_row(place, self.limit):
            return
        if row is None:
            selection.drop(place, f"its prompt fills {self.limit}")
            return
        selection.truncated += end > self.limit.tokens
        if columns:
            row.extra["columns"] = columns
        yield row


def _column(cell: Any, name: str, kind: Any) -> Any:
    if kind is str:
        return as_text(cell, f"`{name}`")
    values = _numbers(cell, name, int if kind in (int, list[int]) else float)
    if (values.ndim == 0) != (kind in (int, float)):
        raise BadRow(f"`{name}` is {excerpt(cell)}, not {'a list' if values.ndim == 0 else 'one number'}. Correct it")
    return values.tolist()


def _numbers(cell: Any, name: str, kind: type) -> np.ndarray:
    """A number or a list of them, which a table may hold as text."""
    try:
        values = np.array(as_structure(cell, f"`{name}`"), dtype=float)  # a missing value becomes NaN
    except (ValueError, TypeError, OverflowError):
        values = np.array(np.nan)
    if not np.isfinite(values).all() or (kind is int and ((values != values.round()) | (abs(values) > 2**53)).any()):
        raise BadRow(f"`{name}` is {excerpt(cell)}, and must hold only {'whole ' * (kind is int)}numbers. Correct it")
    return values.astype(kind)
