"""Turns conversations and plain text into rows of tokens with their targets."""

import hashlib
import itertools
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from common.base.errors import UsageError
from common.data.read.formats import PlainText

from .chat import Rendered
from .control_tokens import FILLER, tokenizer_for
from .template import shared_start

_HEADER = struct.Struct("<II")
_EXTRA = b"\xff"  # no UTF-8 text has this byte
_PIECE = 2**14  # characters of plain text in one call of the tokenizer, whose memory grows with it
_PIECES_AT_ONCE = 2**18
_CHARACTERS_A_TOKEN = 32  # far more than any tokenizer averages
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "cross_attention_mask")  # of a processor's further inputs
_LAST_WORD_BREAK = re.compile(r".*[^\W\d_](?= [^\W\d_])|.*\w(?=\s)|.*\S(?=\s)|.*\w(?=\W)", re.DOTALL)


@dataclass(slots=True)
class TokenRow:
    ids: np.ndarray
    is_target: np.ndarray
    prompt_length: int = 0  # tokens before the last answer
    reference: str = ""  # that answer, whole
    extra: dict[str, Any] = field(default_factory=dict)  # JSON: the row's own `labels`, `weights` and kept `columns`

    def pack(self) -> bytes:
        arrays = self.ids.astype("<u4").tobytes() + np.packbits(self.is_target).tobytes()
        extra = _EXTRA + json.dumps(self.extra).encode() if self.extra else b""
        return _HEADER.pack(len(self.ids), self.prompt_length) + arrays + self.reference.encode() + extra

    @classmethod
    def unpack(cls, record: bytes) -> "TokenRow":
        length, prompt_length = _HEADER.unpack_from(record)
        bits, text = _HEADER.size + 4 * length, _HEADER.size + 4 * length + (length + 7) // 8
        is_target = np.unpackbits(np.frombuffer(record[bits:text], np.uint8), count=length).astype(bool)
        reference, _, extra = record[text:].partition(_EXTRA)
        ids = np.frombuffer(record, "<u4", length, _HEADER.size)
        return cls(ids, is_target, prompt_length, reference.decode(), json.loads(extra) if extra else {})

    def shown(self, tokenizer: Any) -> str:
        """The row as a line of the start-up summary."""
        pieces = []
        for is_target, positions in itertools.groupby(range(len(self.ids)), key=self.is_target.__getitem__):
            text = tokenizer.decode(self.ids[list(positions)].tolist(), clean_up_tokenization_spaces=False)
            text = text if len(text) <= 400 else f"{text[:200]} … {text[-200:]}"
            text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
            pieces.append(f"⟦{text}⟧" if is_target else text)
        pieces = pieces if len(pieces) <= 7 else [*pieces[:4], " … ", *pieces[-3:]]
        return "Example, with targets in ⟦ ⟧: " + "".join(pieces)


@dataclass(slots=True)
class Encoded:
    """A conversation's tokens, before they are cut to length."""

    ids: list[int]
    ranges: list[tuple[int, int]]
    answers: list[str]
    masked: list[tuple[int, int]] = field(default_factory=list)

    def row(self, max_length: int, train_on_prompt: bool, weight: float = 1.0) -> TokenRow | None:
        """None if no target is left."""
        ids = np.array(self.ids[:max_length])
        is_target = np.full(len(ids), train_on_prompt)
        for start, end in self.ranges:
            is_target[start:end] = True
        for start, end in self.masked:
            is_target[start:end] = False
        if not self.ranges or not is_target[1:].any():  # nothing predicts the first token
            return None
        last = max((index for index, (start, _) in enumerate(self.ranges) if start < len(ids)), default=0)
        extra = {} if weight == 1 else {"weights": weight}
        return TokenRow(ids, is_target, min(self.ranges[last][0], len(ids)), self.answers[last], extra)


def padded(rows: list[np.ndarray], pad_id: int, side: str, **inputs: Any) -> dict[str, Any]:
    """A model's inputs for rows of ids. Of a processor's `inputs`, those for each token are cut and padded alike."""
    ids = [torch.from_numpy(row.astype(np.int64)) for row in rows]
    lines = {key: inputs[key] for key in inputs.keys() & _PER_TOKEN}
    for key, values in (lines | {"input_ids": ids, "attention_mask": map(torch.ones_like, ids)}).items():
        cut = [line[: len(row)] for line, row in zip(values, rows, strict=True)]
        padding = pad_id if key == "input_ids" else 0
        inputs[key] = pad_sequence(cut, batch_first=True, padding_value=padding, padding_side=side)
    return inputs


def target_tensors(rows: list[TokenRow]) -> dict[str, torch.Tensor]:
    """The `labels` of a batch, padded on the right, and its `weights` if a row has any."""
    shape = len(rows), max(len(row.ids) for row in rows)
    labels, weights = np.full(shape, -100), np.ones(shape, np.float32)
    for line, row in enumerate(rows):
        labels[line, : len(row.ids)] = np.where(row.is_target, row.extra.get("labels", row.ids.astype(int)), -100)
        weights[line, : len(row.ids)] = row.extra.get("weights", 1)
    has_weights = any("weights" in row.extra for row in rows)
    return {"labels": torch.from_numpy(labels)} | ({"weights": torch.from_numpy(weights)} if has_weights else {})


def tokenizer_signature(tokenizer: Any) -> str:
    """Changes when the tokenizer would give other tokens."""
    probe = tokenizer("A probe,  é 12\n")["input_ids"]  # a call also resets the stored truncation and padding
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    parts = [probe, rules, tokenizer.special_tokens_map, getattr(tokenizer, "split_special_tokens", False)]
    parts += tokenizer.init_kwargs.get("kept_in_rows", [])
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def encode_chats(tokenizer: Any, rendered: list[Rendered], max_length: int | None = None) -> list[Encoded]:
    """Adds no BOS, which is the template's job. A token that lies partly in an answer belongs to it."""
    texts = [_needed_part(tokenizer, one.text, max_length) if max_length else one.text for one in rendered]
    if not tokenizer.is_fast:
        return [_encode_without_offsets(tokenizer, one, text) for one, text in zip(rendered, texts, strict=True)]
    reader = tokenizer_for(tokenizer, texts)
    encoded = reader(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    results = []
    for one, ids, offsets in zip(rendered, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        starts, ends = np.array(offsets).reshape(-1, 2).T
        ranges, masked = (
            [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in spans]
            for spans in (one.spans, one.masked)
        )
        results.append(Encoded(ids, ranges, one.answers, masked))
    return results


def _encode_without_offsets(tokenizer: Any, rendered: Rendered, text: str) -> Encoded:
    def tokens_before(position: int) -> int:
        return shared_start(ids, _encode(tokenizer, [text[:position]], False)[0])

    (ids,) = _encode(tokenizer, [text], False)
    ranges, masked = (
        [(tokens_before(start), tokens_before(end)) for start, end in spans]
        for spans in (rendered.spans, rendered.masked)
    )
    return Encoded(ids, ranges, rendered.answers, masked)


def encode_pairs(tokenizer: Any, pairs: list[Rendered], max_length: int) -> list[Encoded]:
    """Without a template: the prompt, the response, and EOS."""
    eos = _eos_id(tokenizer)
    texts = [[_needed_part(tokenizer, text, max_length) for text in one.halves()] for one in pairs]
    prompts = _encode(tokenizer, [prompt for prompt, _ in texts], True)
    responses = _encode(tokenizer, [response for _, response in texts], False)
    results = []
    for pair, prompt, response in zip(pairs, prompts, responses, strict=True):
        prompt = _one_bos(tokenizer, prompt[:-1] if prompt[-1:] == [eos] else prompt)
        ids = prompt + response + [eos] * (response[-1:] != [eos])
        results.append(Encoded(ids, [(len(prompt), len(ids))], pair.answers))
    return results


def text_blocks(tokenizer: Any, texts: Iterable[PlainText], length: int) -> Iterator[TokenRow]:
    """Documents, each followed by EOS, cut into blocks. The last block may be short."""
    pending: list[int] = []
    for ids in _document_tokens(tokenizer, texts):
        pending += ids
        whole = len(pending) - len(pending) % length
        for start in range(0, whole, length):
            yield TokenRow(np.array(pending[start : start + length]), np.ones(length, bool))
        del pending[:whole]
    if len(pending) > 1:
        yield TokenRow(np.array(pending), np.ones(len(pending), bool))


def in_batches(items: Iterable[Any], text_of: Callable[[Any], str]) -> Iterator[list[Any]]:
    """Group items into calls of the tokenizer."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += len(text_of(item)) + 256
        if total >= _PIECES_AT_ONCE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def character_limit(max_length: int) -> int:
    return max(2**14, _CHARACTERS_A_TOKEN * max_length)


def _needed_part(tokenizer: Any, text: str, max_length: int) -> str:
    """Of a very long text, a start that has well over `max_length` tokens."""
    start = text[: character_limit(max_length)]
    return start if start == text or len(_encode(tokenizer, [start], False)[0]) >= 2 * max_length else text


def _eos_id(tokenizer: Any) -> int:
    if tokenizer.eos_token_id is None:
        raise UsageError("The tokenizer has no EOS token to end a text with. Pass a --tokenizer that has one.")
    return tokenizer.eos_token_id


def _encode(tokenizer: Any, texts: list[str], special: bool) -> list[list[int]]:
    if tokenizer.is_fast or not any(FILLER in text for text in texts):
        encoder = tokenizer_for(tokenizer, texts)
        return encoder(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)["input_ids"]
    # A slow tokenizer cannot remove the filler, so the texts are cut there.
    pieces = (tokenizer(text.split(FILLER), add_special_tokens=False, verbose=False)["input_ids"] for text in texts)
    return [_opening(tokenizer) * special + list(itertools.chain.from_iterable(ids)) for ids in pieces]


def _opening(tokenizer: Any) -> list[int]:
    """BOS, if the tokenizer adds one."""
    plain, marked = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    return marked[: marked.index(plain[0])]


def _one_bos(tokenizer: Any, ids: list[int]) -> list[int]:
    """Text that was formatted beforehand brings a BOS of its own."""
    return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id else ids


def _document_tokens(tokenizer: Any, texts: Iterable[PlainText]) -> Iterator[list[int]]:
    eos, (anchor,), opening = _eos_id(tokenizer), _encode(tokenizer, ["a"], False), _opening(tokenizer)
    for batch in in_batches(_pieces(texts), lambda piece: piece[0]):
        # A word in front keeps the tokenizer from treating the middle of a document as its start.
        encoded = _encode(tokenizer, [text if first else "a" + text for text, first, _ in batch], False)
        for (text, first, last), ids in zip(batch, encoded, strict=True):
            if first:
                ids = _one_bos(tokenizer, opening + ids)
            else:
                ids = ids[len(anchor) :] if ids[: len(anchor)] == anchor else _encode(tokenizer, [text], False)[0]
            yield [*ids, eos] if last and ids[-1:] != [eos] else ids


def _pieces(texts: Iterable[PlainText]) -> Iterator[tuple[str, bool, bool]]:
    """(text, starts a document, ends one). Cuts fall between words, where they change no token."""
    rest, first = "", True
    for text in texts:
        if not text.continues:
            if rest.strip() or not first:
                yield rest, first, True
            rest, first = "", True
        rest, start = rest + text.text, 0
        while len(rest) - start > _PIECE:
            word = _LAST_WORD_BREAK.match(rest, start, start + _PIECE)
            end = word.end() if word else start + _PIECE
            yield rest[start:end], first, False
            start, first = end, False
        rest = rest[start:]
    if rest.strip() or not first:
        yield rest, first, True
