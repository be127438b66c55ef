"""Tokens that the model has yet to learn: those of --add_tokens, and a chat template's end token."""

import functools
import os
from collections.abc import Collection
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import AutoTokenizer

from common.args import TrainingArguments, UsageError, VisionArguments
from common.args.parsing import as_values
from common.base.hub import Source
from common.data.demo import demo_conversations
from common.data.read.data_sets import open_data
from common.data.read.formats import PlainText
from common.data.text.template import usable_template


def read_tokenizer(source: Source, tokens: Collection[str], template: str | None) -> tuple[Any, dict[int, list[int]]]:
    """The tokenizer with `tokens`, and the id of each with the ids that spelt it before. A known one spells itself."""
    tokenizer = source.load(AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # without its files, transformers builds an empty one
        raise UsageError(f"{source} has no tokenizer files. Name a tokenizer with --tokenizer.")
    if not all(map(str.strip, tokens)):
        raise UsageError("--add_tokens has a token that is empty, or only space. Remove it.")
    if not tokens:
        return tokenizer, {}
    known = tokenizer.get_vocab()
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens}
    new = [token for token in tokens if token not in tokenizer.get_added_vocab()]
    # Decoding drops special tokens by default, so only those that open or end a turn become special.
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    if chat := usable_template(tokenizer, template):
        tokenizer.add_tokens([token for token in new if token in chat.turn_tokens], special_tokens=True)
    # Other special tokens in a row's text are read as text. This is saved, for later runs from the export.
    tokenizer.init_kwargs["kept_in_rows"] = sorted({*tokens, *tokenizer.init_kwargs.get("kept_in_rows", ())})
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}
    return tokenizer, {id_: [id_] if token in known else pieces[token] for token, id_ in ids.items()}


def added_tokens(args: TrainingArguments) -> dict[int, list[int]]:
    """The id of each of --add_tokens, with the ids that spelt it before."""
    return _pieces(args.tokenizer_source(), tuple(args.add_tokens)) if args.add_tokens else {}


def new_stops(args: TrainingArguments) -> dict[int, str]:
    """The tokens that end an answer or a call, if the base was not trained to stop at the end of an answer."""
    tokens = tuple(args.add_tokens or ())
    stops = _new_stops(args.source(), args.tokenizer_source(), tokens, args.chat_template)
    return {} if stops and _is_plain_text(args, stops.values()) else stops


def added_rows(model: Any, trainable: Collection[str], args: TrainingArguments) -> dict[str, list[int]]:
    """The rows that must train in those embeddings and heads that are not `trainable` as a whole.

    A base model's unused tokens have nearly the same row in the head, so no change to the blocks can single out the
    one that ends an answer.
    """
    frozen = {name: table for name, table in token_tables(model).items() if name not in trainable}
    rows = [*added_tokens(args), *new_stops(args)] if frozen else []
    found = {name: [row for row in dict.fromkeys(rows) if row < len(table)] for name, table in frozen.items()}
    return {name: rows for name, rows in found.items() if rows}


def describe_tokens(model: Any, always: Collection[str], args: TrainingArguments) -> list[str]:
    """Start-up lines on the rows that train."""
    added, lines = added_tokens(args), []
    if added:
        known = sum(pieces == [id_] for id_, pieces in added.items())
        lines.append(f"Added tokens: {len(added) - known} new and {known} known, whose embeddings will train")
    if token_tables(model).keys() & always and (stops := new_stops(args)):
        lines.append(f"End token: {', '.join(stops.values())} is new to the model, so its embedding will train")
    return lines


def token_tables(model: Any) -> dict[str, torch.Tensor]:
    """The parameters that have a row for each token: the embeddings, Gemma's for each layer too, and the head."""
    if model.get_output_embeddings() is None:
        return {}
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    modules += [module for name, module in model.named_modules() if name.endswith("embed_tokens_per_layer")]
    tables = {parameter for module in modules for parameter in module.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if parameter in tables}


def grow_tables(model: Any, ids: Collection[int]) -> None:
    if ids and max(ids) >= len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)


@torch.no_grad()
def start_embeddings(model: Any, added: dict[int, list[int]], dtype: torch.dtype) -> None:
    """Each token starts at the mean of its pieces. So the tokens differ, and none gets an outlying logit.

    Rounding to `dtype` gives the same start whether the model is in its files' type or in that of training.
    """
    grow_tables(model, added)
    for table in token_tables(model).values():
        for id_, pieces in added.items():
            if id_ < len(table):
                table[id_] = table[pieces or slice(None)].to(dtype).mean(dim=0, dtype=torch.float32).to(dtype)


@functools.lru_cache(maxsize=1)  # the planner asks many times
def _pieces(source: Source, tokens: tuple[str, ...]) -> dict[int, list[int]]:
    return read_tokenizer(source, tokens, None)[1]


@functools.lru_cache(maxsize=1)
def _new_stops(model: Source, source: Source, tokens: tuple[str, ...], template: str | None) -> dict[int, str]:
    try:
        tokenizer, _ = read_tokenizer(source, tokens, template)
    except UsageError:  # --dry_run needs only a config, and a run reports this when it loads its tokenizer
        return {}
    tokenizer.chat_template = source.json("chat_template.json").get("chat_template") or tokenizer.chat_template
    chat = usable_template(tokenizer, template)
    if chat is None or not chat.end_token:
        return {}
    config = model.json("config.json")
    settings = [model.json("generation_config.json"), config, config.get("text_config") or {}]
    stops = [one.get("eos_token_id") for one in settings]
    known = {id_ for stop in stops for id_ in (stop if isinstance(stop, list) else [stop])}
    if not tokenizer.chat_template or known == {None}:  # a base may list the stops of its chat version, as Gemma's do
        known = {tokenizer.eos_token_id}
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in chat.stops}
    return {} if ids[chat.end_token] in known else {id_: token for token, id_ in ids.items() if id_ not in known}


def _is_plain_text(args: TrainingArguments, stops: Collection[str]) -> bool:
    """Whether the data does without the template, judging by its first rows. --dry_run downloads none."""
    is_at_hand = not args.dry_run or all(map(os.path.exists, as_values(args.dataset)))
    if args.chat_template or isinstance(args, VisionArguments) or not is_at_hand:
        return False
    try:
        first = [selection.first_example() for selection in open_data(args, demo_conversations)[0]]
    except UsageError:  # loading the data reports it, unless a fork reads these rows in its own way
        return False
    return bool(first) and all(
        isinstance(row, PlainText) and not any(stop in row.text for stop in stops) for row in first
    )
