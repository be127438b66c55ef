"""The data of the text scripts: from the flags to cached rows of tokens."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import xxhash

from common.args.flags import TrainingArguments
from common.args.parsing import refuse_unused
from common.base.errors import UsageError
from common.data.demo import demo_conversations
from common.data.prepare import prepare_splits
from common.data.read.data_sets import open_data
from common.data.read.formats import Conversation, PlainText, Tokens
from common.data.read.rows import BadRow
from common.data.read.selection import Selection
from common.data.splits import Splits

from .chat import use_template
from .encoder import COLUMN_TYPES, NeedsTemplate, TextEncoder


def load_text_data(
    args: TrainingArguments,
    tokenizer: Any,
    model: Any = None,
    edit_row: Callable[[Any], Any] | None = None,
    keep_columns: dict[str, Any] | None = None,
) -> Splits:
    """Call on every rank. Gives the tokenizer the template in use, if it is --chat_template or the default.

    The `model`, which needs no weights, limits the length of a row and the ids of its tokens.
    `edit_row` turns each row, as it was read, into a known shape, or raises `BadRow`.
    `keep_columns`, such as `{"reward": float}`, names the columns that `Rows.columns` gives, with their types.
    """
    keep_columns = keep_columns or {}
    if not all(kind in COLUMN_TYPES for kind in keep_columns.values()):
        raise UsageError("The types of `keep_columns` are str, int, float, list[int] and list[float].")
    train_sets, eval_sets = (
        [_for_script(one, edit_row, tuple(keep_columns)) for one in sets]
        for sets in open_data(args, demo_conversations, edit_row=edit_row)
    )
    kinds = {type(one.first) for one in train_sets + eval_sets}
    if kinds == {PlainText}:
        refuse_unused(args, ["train_on_prompt", "chat_template", "eval_generate"], "on plain text")
    if kinds == {Tokens}:
        refuse_unused(args, ["train_on_prompt", "split_special_tokens"], "on rows that are already tokens")
    encoder = TextEncoder(args, tokenizer, model, keep_columns)
    has_template = args.chat_template or (Conversation in kinds and tokenizer.chat_template)
    if not has_template:
        with contextlib.suppress(NeedsTemplate):
            return prepare_splits(args, encoder, train_sets, eval_sets)
    encoder.renderer = use_template(encoder, args, tokenizer)
    return prepare_splits(args, encoder, train_sets, eval_sets)


def _for_script(selection: Selection, edit_row: Callable[[Any], Any] | None, keep: tuple[str, ...]) -> Selection:
    source = selection.source
    if edit_row:  # it may depend on flags, files or other code, so the cache's key is what it returns
        content = xxhash.xxh3_128()
        for row in source.read():
            try:
                value = row.value if isinstance(row.value, BadRow) else edit_row(row.value)
            except BadRow as problem:
                value = problem
            content.update(json.dumps(value, default=_spelt_out).encode())
        source = replace(source, signature=[source.signature, content.hexdigest()])
    selection = replace(selection, source=source, parser=replace(selection.parser, keep=keep))
    return replace(selection, first=selection.first_example())


def _spelt_out(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)  # an array's `repr` leaves out its middle
