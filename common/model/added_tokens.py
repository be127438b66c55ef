"""--add_tokens: gives a tokenizer new special tokens, and a model their embeddings."""

from collections.abc import Collection
from typing import Any

import torch

from common.args import TrainingArguments, UsageError
from common.freezing.layers import token_tables


def add_tokens(tokenizer: Any, tokens: list[str]) -> dict[int, list[int]]:
    """Each token's id, with the ids that spelt it before. A token that the tokenizer had spells itself."""
    if not all(map(str.strip, tokens)):
        raise UsageError("--add_tokens has a token that is empty, or only space. Remove it.")
    known = tokenizer.get_vocab()
    pieces = tokenizer(tokens, add_special_tokens=False)["input_ids"]
    tokenizer.add_tokens(tokens, special_tokens=True)
    # Other special tokens in a row's text are read as text. This is saved, for later runs from the export.
    tokenizer.init_kwargs["kept_in_rows"] = sorted({*tokens, *tokenizer.init_kwargs.get("kept_in_rows", ())})
    ids = tokenizer.convert_tokens_to_ids(tokens)
    return {id_: [id_] if token in known else spelt for token, id_, spelt in zip(tokens, ids, pieces, strict=True)}


@torch.no_grad()
def start_embeddings(model: Any, added: dict[int, list[int]], dtype: torch.dtype) -> None:
    """Each token starts at the mean of its pieces. So the tokens differ, and none gets an outlying logit.

    Rounding to `dtype` gives the same start whether the model is in its files' type or in that of training.
    """
    if max(added) >= len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(max(added) + 1, mean_resizing=False)
    for table in map(model.get_parameter, token_tables(model)):
        for id_, pieces in added.items():
            table[id_] = table[pieces or slice(None)].to(dtype).mean(dim=0, dtype=torch.float32).to(dtype)


def added_rows(model: Any, trainable: Collection[str], args: TrainingArguments) -> dict[str, list[int]]:
    """The rows of --add_tokens in those embeddings and heads that are not `trainable` as a whole."""
    tables = token_tables(model) if args.add_tokens else []
    return {name: list(args.added_tokens) for name in tables if name not in trainable}
