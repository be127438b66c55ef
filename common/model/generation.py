"""Generates greedy answers to held-out prompts. A row's answer does not depend on the rows beside it."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device

from common.args import TrainingArguments, VisionArguments
from common.base.progress import progress_bar
from common.data.mix import batchable
from common.data.splits import Rows
from common.data.text.control_tokens import THOUGHT_END
from common.optim.sampling import greedy_generate

from .probes import fallback_reason, is_close


def generate_answers(
    model: Any, rows: Rows, tokenizer: Any, args: TrainingArguments, accelerator: Accelerator, **options: Any
) -> list[dict[str, Any]]:
    """The prompt, reference and answer of each row of all ranks, and whether the answer is correct."""
    eos = model.generation_config.eos_token_id
    stops = eos if isinstance(eos, list) else [eos]
    padding = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    generate: Callable[..., Any] = functools.partial(
        _generate, model, args, accelerator, eos_token_id=stops, pad_token_id=padding, **options
    )
    added, special = tokenizer.convert_tokens_to_ids(args.add_tokens or []), tokenizer.get_added_vocab()
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    padding_shows = fallback_reason(lambda: _check_padding(model, generate, args))

    own = range(accelerator.process_index, len(rows), accelerator.num_processes)
    lengths = {index: int(rows.prompts([index])[0]["attention_mask"].sum()) for index in own}
    batches = _batches(lengths, 0 if padding_shows else min(positions, _even_width(config)), args)
    batches = [group for batch in batches for group in batchable(rows, batch)]
    if args.fsdp:  # every rank takes part in every call
        batches += [[]] * (max(gather_object([len(batches)])) - len(batches))
    answers = []
    for batch in progress_bar(batches, desc="Generating", leave=False, shown=accelerator.is_main_process):
        inputs, references = rows.prompts(batch or [0])
        width = inputs["input_ids"].shape[1]
        generated = generate(inputs, max_new_tokens=max(1, min(args.max_new_tokens, positions - width)))
        for index, tokens, reference in zip(batch, generated.sequences.tolist(), references, strict=False):
            shown = [*added, *(number for token, number in special.items() if token in reference)]
            written = list(itertools.takewhile(lambda token: token not in stops, tokens[width:]))
            answer = _decode(tokenizer, shown, written).strip()
            prompt = _decode(tokenizer, added, tokens[width - lengths[index] : width])
            texts = {"prompt": prompt, "reference": reference, "answer": answer}
            answers.append({"row": index, **texts, "correct": _matches(answer, reference)})
    return sorted(gather_object(answers), key=lambda answer: answer["row"])


def _batches(lengths: dict[int, int], widest_padded: float, args: TrainingArguments) -> list[list[int]]:
    """Rows of like length, in batches of as many tokens as --per_device_eval_batch_size of the longest have.

    Each new token takes a pass over all the weights, however many rows share it, so fuller batches are faster.
    """
    most_rows = args.per_device_eval_batch_size
    most_tokens = most_rows * (max(lengths.values(), default=0) + args.max_new_tokens)
    waiting, batches = sorted(lengths, key=lambda index: -lengths[index]), []
    while waiting:
        longest = lengths[waiting[0]]
        width = longest + args.max_new_tokens
        # A row's image takes memory too, however short its text is.
        size = most_rows if isinstance(args, VisionArguments) else most_tokens // width
        # Rows are padded to one width only where that changes nothing. Others go with rows of their own length.
        batches.append([index for index in waiting[:size] if width <= widest_padded or lengths[index] == longest])
        del waiting[: len(batches[-1])]
    return batches


def _decode(tokenizer: Any, shown: Collection[int], tokens: list[int]) -> str:
    """Without special tokens, but for those `shown`, which a reference has too."""
    runs = itertools.groupby(tokens, shown.__contains__)
    return "".join(tokenizer.decode(list(run), skip_special_tokens=not is_shown) for is_shown, run in runs)


def _generate(model: Any, args: TrainingArguments, accelerator: Accelerator, inputs: Any, **options: Any) -> Any:
    if args.fsdp:
        model.unshard()  # `generate` may run the vision tower outside the model's forward pass
    with accelerator.autocast():
        inputs = send_to_device(dict(inputs), accelerator.device)
        return greedy_generate(model, **inputs, synced_gpus=args.fsdp, **options)


def _check_padding(model: Any, generate: Callable, args: TrainingArguments) -> str:
    """Some recurrent models read their padding, and some others count it among the positions."""
    ids = len(model.get_input_embeddings().weight) // 4 + torch.arange(8)[None]
    mask = (torch.arange(8)[None] >= 5).long()
    inputs = [{"input_ids": ids[:, start:], "attention_mask": mask[:, start:]} for start in (0, 5)]
    padded, alone = (generate(one, max_new_tokens=1, output_logits=True).logits[0].float() for one in inputs)
    return "" if is_close(padded, alone, 1e-4 if args.mixed_precision == "no" else 5e-2) else "padding shows"


def _even_width(config: Any) -> float:
    """Past this width a batch gets other rotary frequencies, as in Phi-3, or another temperature, as in Llama 4."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings", 0)
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf


def _matches(answer: str, reference: str) -> bool:
    """Exact match but for case, spacing and a final full stop. After `####`, as in GSM8K, commas do not count."""
    answer, reference = (re.split(THOUGHT_END, text)[-1] for text in (answer, reference))  # thoughts do not count
    if "####" in reference:
        if "####" not in answer:
            return False
        answer, reference = (
            text.split("####")[1].strip().partition("\n")[0].replace(",", "") for text in (answer, reference)
        )
    answer, reference = (" ".join(text.split()).casefold().removesuffix(".") for text in (answer, reference))
    return answer == reference
