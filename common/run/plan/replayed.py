"""What replay adds to a run: rows in each step, and the time and memory to sample them first."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from common.data import Splits
from common.data.batches import step_targets
from common.model.replay import HELD_OUT, MOST_GIVEN, PREDICTED_AT_ONCE, pool_size, rows_per_step, written_tokens
from common.model.samples import LONGEST_ROW, QUESTION_TOKENS, WRITTEN_TOKENS, Writer, load_replay_rows

_USUAL_STEPS = 1000  # of a run whose length is not known


@dataclass(frozen=True)
class Replayed:
    """Of one rank."""

    rows: int = 0  # in a step
    length: int = 0  # of each of those, at most
    longest: int = 0  # of all samples
    written: int = 0  # tokens of a row, each of which takes a pass over the weights
    sampled: int = 0  # rows, before the first step
    together: int = 0  # the most of those that can be in one batch

    @property
    def predicted_tokens(self) -> int:
        """At once, as the base model's predictions on its samples are stored."""
        return PREDICTED_AT_ONCE * self.longest

    @classmethod
    def of(cls, model: Any, args: Any, splits: Splits | None, ranks: int, tokens: int, steps: int | None) -> "Replayed":
        """Without data, the model is taken to be no chat model, and all of a step's `tokens` to be targets."""
        if args.eval_only or not (args.replay_weight or args.compare_with_base):
            return cls()
        length, written = 1 + WRITTEN_TOKENS, WRITTEN_TOKENS
        are_chats = False
        if splits:
            writer = Writer(_with_stop_tokens(model, args), args)
            are_chats = bool(writer.template)
        if are_chats:
            written += 2 * QUESTION_TOKENS  # shorter questions wait for the longest
            length = min(LONGEST_ROW, len(writer.prompt("")) + QUESTION_TOKENS + WRITTEN_TOKENS)
        targets = step_targets(splits.train, args, ranks) if splits else ranks * tokens
        rows = rows_per_step(targets, are_chats) if args.replay_weight else 0
        replayed = rows * (steps or _USUAL_STEPS)
        pool = pool_size(replayed)
        if args.replay_dataset:
            given = len(load_replay_rows(args, model)) if splits and not args.resumed else MOST_GIVEN
            length, pool = LONGEST_ROW, min(given, replayed, MOST_GIVEN)
        shorter = WRITTEN_TOKENS - written_tokens(targets, rows) if rows and not args.replay_dataset else 0
        writers = 1 if args.fsdp else ranks
        shares = [0 if args.resumed else math.ceil(count / writers) for count in (HELD_OUT, pool)]
        return cls(math.ceil(rows / ranks), length - shorter, length, written, sum(shares), max(shares))


def _with_stop_tokens(model: Any, args: Any) -> Any:
    """They tell a chat model from a base model with a template, and are read only along with the weights."""
    model = copy.copy(model)
    if saved := args.source().json("generation_config.json"):
        model.generation_config = GenerationConfig(eos_token_id=saved.get("eos_token_id"))
    return model
