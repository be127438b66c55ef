"""--compare_with_base: what a run got, for the console. The answers hold the user's rows, and are stored nowhere."""

import copy
import itertools
import math
import textwrap
from typing import Any

import numpy as np
from accelerate import Accelerator

from common.args import TrainingArguments
from common.base.console import quoted
from common.data import Splits
from common.data.text.tokens import padded
from common.freezing import Weights
from common.model.generation import generate_answers
from common.model.samples import Writer

_QUESTION, _SENTENCE = "What is the capital of France?", "The capital of France is"  # with and without a template
_ROWS, _OPENING_TOKENS, _ANSWER_TOKENS, _SECONDS = 2, 24, 40, 30
_TRIED_ROWS, _SHORT_PROMPT = 100, 512  # the second in tokens
_DRIFT_WORDS = {0.05: "has hardly changed", 0.25: "has changed a little", 1.0: "has clearly changed"}


class _Prompts(list[list[int]]):
    """As much of `Rows` as generation needs."""

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        return padded([np.array(self[index]) for index in indices], 0, "left"), [""] * len(indices)


class Comparison:
    def __init__(
        self,
        weights: Weights,
        writer: Writer,
        data: Splits,
        tokenizer: Any,
        args: TrainingArguments,
        accelerator: Accelerator,
    ) -> None:
        self._weights, self._tokenizer, self._accelerator, self._args = weights, tokenizer, accelerator, copy.copy(args)
        self._args.max_new_tokens, self._args.per_device_eval_batch_size = _ANSWER_TOKENS, _ROWS + 1
        self._prompts: Any = _Prompts()
        rows = data.eval or data.train
        # A run that recomputes its activations may have no room for a long prompt's keys and values.
        longest = _SHORT_PROMPT if args.gradient_checkpointing else math.inf
        prompts = (rows.prompts([index])[0]["input_ids"][0].tolist() for index in range(min(_TRIED_ROWS, len(rows))))
        for index, prompt in itertools.islice((pair for pair in enumerate(prompts) if len(pair[1]) <= longest), _ROWS):
            opening = rows.batch([index])["input_ids"][0].tolist()[:_OPENING_TOKENS]  # plain text has no prompt
            self._prompts.append(prompt or opening)
        self._prompts.append(writer.prompt(_QUESTION) if writer.template else writer.tokenizer(_SENTENCE).input_ids)
        self._answers: dict[int, list[dict[str, Any]]] = {}  # by step

    def ask(self, step: int) -> None:
        """Call it on every rank."""
        with self._weights.evaluating():
            self._answers[step] = generate_answers(
                self._weights.model, self._prompts, self._tokenizer, self._args, self._accelerator, max_time=_SECONDS
            )

    def describe(self, summary: dict[str, Any], training: tuple[float, float] | None, step: int) -> list[str]:
        """Of the model of `step`. A resumed run no longer has the answers from before it stopped."""
        lines = []
        if "eval_loss_before" in summary:
            lines.append("Loss on {scored_on}: {eval_loss_before:.3f} before, {eval_loss:.3f} after".format(**summary))
        elif training:
            lines.append("Training loss: {:.3f} at first, {:.3f} at the end".format(*training))
        lines.append(describe_drift(summary["drift"]))
        before, after = self._answers.get(0, []), self._answers.get(step, [])
        opening, _, closing = after[-1]["prompt"].rpartition(_QUESTION) if after else ("", "", "")
        for number, row in enumerate(after):
            prompt = row["prompt"].removeprefix(opening).removesuffix(closing) if opening else row["prompt"]
            prompt = " ".join(prompt.split())
            lines.append(f"> {'…' * (len(prompt) > 200)}{prompt[-200:]}")
            lines += [f"  before: {_line(one['answer'])}" for one in before[number : number + 1]]
            lines.append(f"  after:  {_line(row['answer'])}")
        return lines

    def chat_command(self) -> str:
        trust = ["--trust_remote_code"] * self._args.trust_remote_code
        return f"To try it: python -m common.chat {quoted(self._args.output_dir, *trust)}"


def describe_drift(drift: float) -> str:
    words = next((words for limit, words in _DRIFT_WORDS.items() if drift < limit), "has changed a lot")
    advice = ". It may have forgotten things: try it, and if so, raise --replay_weight" * (drift >= 0.25)
    return f"Drift: {drift:.2f} nats a token. On text unlike your data, the model {words}{advice}"


def _line(text: str) -> str:
    return textwrap.shorten(text, 200, placeholder="…") or "(nothing)"
