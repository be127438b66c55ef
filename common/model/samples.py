"""The rows on which a model is to stay as it was: text and chats that it writes itself, or the user's."""

import copy
import dataclasses
import math
import random
import re
from typing import Any, NamedTuple

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoTokenizer

from common.args import TrainingArguments, UsageError
from common.base.progress import progress_bar
from common.data import Rows, load_text_data
from common.data.lengths import length_limit
from common.data.read.columns import CONVERSATIONS, PROMPTS, RESPONSES, TEXTS
from common.data.read.messages import role_of
from common.data.read.rows import column_name
from common.data.text.template import usable_template
from common.optim.sampling import continue_prompts

WRITTEN_TOKENS = 40  # of a text, or of an answer
QUESTION_TOKENS = 20
LONGEST_ROW = 256  # of the user's, and of a sample with a long system prompt
# Left alone, a model asks only long questions of a few kinds, and short ones are the first that it forgets.
_OPENERS = ["", "", "What is the", "What is", "Who", "Which", "How many", "How do I", "Why", "When", "Where", "Is"]
_OPENERS += ["Can you", "Write a", "Give me", "Tell me", "Explain", "Name", "Translate", "Hi", "I", "Please"]
_QUESTION = "QUESTION"
_SHORT_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


class Sample(NamedTuple):
    ids: list[int]
    first_target: int


class Writer:
    """Has the base model write. Call it on every rank: they share the work, and all get the result."""

    def __init__(self, model: Any, args: TrainingArguments) -> None:
        self._model, self._args = model, args
        self.tokenizer = args.tokenizer_source().load(AutoTokenizer)  # with the base's own template, or none
        self._positions = _longest_row(model)
        self._room = self._positions - WRITTEN_TOKENS  # for a prompt
        self.template = usable_template(self.tokenizer)
        # Some base models come with a template, but were never taught to end a turn.
        known = model.generation_config.eos_token_id
        self._stops = set(known if isinstance(known, list) else [known])
        if self.template and self._stops.isdisjoint(self.tokenizer.convert_tokens_to_ids(self.template.stops)):
            self.template = None
        self._system: list[dict[str, str]] = []
        if self.template and self.template.shows_system and not self._fits_chats():
            self._system = [_SHORT_SYSTEM]  # some templates' own has hundreds of tokens
        if self.template and not self._fits_chats():
            self.template = None

    def samples(self, seeds: list[str], length: int = WRITTEN_TOKENS) -> list[Sample]:
        """Plain text, or from a chat model, a question and its answer."""
        if not self.template:
            start = self.tokenizer.bos_token_id if self.tokenizer.bos_token else self.tokenizer.eos_token_id
            texts = self._continued([[start]] * len(seeds), min(length, self._positions - 1), seeds)
            return [Sample([start, *text], 1) for text in texts]
        openers = [random.Random(seed).choice(_OPENERS) for seed in seeds]
        before = self._rendered(_QUESTION).partition(_QUESTION)[0]
        rests = self._continued([self._encoded(before + opener) for opener in openers], QUESTION_TOKENS, seeds)
        questions = [self._question(opener, rest) for opener, rest in zip(openers, rests, strict=True)]
        return self._answered(list(map(self.prompt, questions)), length, [f"{seed}/answer" for seed in seeds])

    def given(self, rows: Rows, count: int) -> list[Sample]:
        """`count` of the user's rows. Plain text stays as it is, and a prompt gets the model's own answer."""
        texts, prompts = [], []
        for index in random.Random(self._args.seed).sample(range(len(rows)), count):
            prompt = rows.prompts([index])[0]["input_ids"][0].tolist()
            if prompt:
                prompts.append(prompt)
            else:
                texts.append(Sample(rows.batch([index])["input_ids"][0].tolist(), 1))
        seeds = [f"{self._args.seed}/given/{number}" for number in range(len(prompts))]
        samples = texts + self._answered(prompts, WRITTEN_TOKENS, seeds)
        return random.Random(self._args.seed).sample(samples, len(samples))

    def prompt(self, question: str) -> list[int]:
        return self._encoded(self._rendered(question))[-self._room :]

    def _fits_chats(self) -> bool:
        return len(self._encoded(self._rendered(_QUESTION))) + 2 * QUESTION_TOKENS <= self._room

    def _rendered(self, question: str) -> str:
        assert self.template
        return self.template.apply([*self._system, {"role": "user", "content": question}], add_generation_prompt=True)

    def _encoded(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def _question(self, opener: str, rest: list[int]) -> str:
        """Up to the end of the turn or of its first question. One that runs on ends with its last whole sentence."""
        text = opener + self.tokenizer.decode(self._until_stop(rest), skip_special_tokens=True)
        whole = re.match(r"[^?]*\?|.*[.!](?=\s|$)", text, re.DOTALL)
        return (whole[0] if whole else text).strip()

    def _answered(self, prompts: list[list[int]], length: int, seeds: list[str]) -> list[Sample]:
        answers = self._continued(prompts, length, seeds)
        return [Sample(one + self._until_stop(answer), len(one)) for one, answer in zip(prompts, answers, strict=True)]

    def _until_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in self._stops), None)]

    def _continued(self, prompts: list[list[int]], new_tokens: int, seeds: list[str]) -> list[list[int]]:
        state, order = PartialState(), sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        ranks = 1 if self._args.fsdp else state.num_processes  # shards take part in every forward pass
        count = ranks * math.ceil(len(order) / ranks / self._args.sampling_batch_size)
        batches = [order[len(order) * n // count : len(order) * (n + 1) // count] for n in range(count)]
        own = [rows for rows in batches[state.process_index % ranks :: ranks] if rows]
        written: list[tuple[int, list[int]]] = []
        for rows in progress_bar(own, desc="Sampling", leave=False, shown=state.is_main_process):
            rests = continue_prompts(self._model, [prompts[n] for n in rows], new_tokens, [seeds[n] for n in rows])
            written += zip(rows, rests, strict=True)
        by_row = dict(gather_object(written))
        return [by_row[row] for row in range(len(prompts))]


def load_replay_rows(args: TrainingArguments, model: Any) -> Rows:
    """--replay_dataset, read as --dataset is, but with none of that one's flags."""
    own = copy.copy(args)
    for field in dataclasses.fields(args):
        if field.metadata.get("group") == "Data" or field.name in ("eval_steps", "eval_generate", "add_tokens"):
            setattr(own, field.name, field.default)
    own.dataset, own.eval_dataset_size = args.replay_dataset or "", 0
    own.max_length = max(2, _longest_row(model) - WRITTEN_TOKENS)
    own.encoding, own.skip_bad_rows = args.encoding, args.skip_bad_rows
    try:
        return load_text_data(own, args.tokenizer_source().load(AutoTokenizer), model, _with_answer).train
    except UsageError as error:
        raise UsageError(f"--replay_dataset, which is read with no flag of --dataset: {error}") from error


def _longest_row(model: Any) -> int:
    return min(length_limit(None, model.config).tokens, LONGEST_ROW)


def _with_answer(row: Any) -> Any:
    """A row needs one in order to be read. The model's own takes its place."""
    if not isinstance(row, dict):
        return row
    names = {column_name(name): name for name in row}
    for name in map(names.__getitem__, names.keys() & CONVERSATIONS):
        turns = row[name]
        if isinstance(turns, list) and turns and isinstance(turns[-1], dict) and role_of(turns[-1]) == "user":
            return row | {name: [*turns, {"role": "assistant", "content": "."}]}
    has_only_prompt = names.keys() & PROMPTS and not names.keys() & {*RESPONSES, *CONVERSATIONS, *TEXTS}
    return row | {"response": "."} if has_only_prompt else row
