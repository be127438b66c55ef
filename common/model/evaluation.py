"""Scores a model on held-out rows. Every row counts once, on any number of processes."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device

from common.args import TrainingArguments
from common.base.distributed import sum_over_ranks
from common.data.batches import Batch, evaluation_batches, evaluation_shares
from common.data.splits import Rows
from common.data.text.template import THOUGHT_END
from common.ema import Ema
from common.freezing import Weights

from .loss import TargetLoss

__all__ = ["score_retrieval", "score_text", "score_with_ema"]


def score_text(
    loss: TargetLoss,
    weights: Weights,
    rows: Rows | None,
    tokenizer: Any,
    args: TrainingArguments,
    accelerator: Accelerator,
) -> dict[str, Any]:
    """Cross-entropy and perplexity; with --eval_generate, also exact match and the `answers` themselves."""
    if rows is None:
        return {}
    with _evaluating(weights):
        total, targets = 0.0, 0.0
        with weights.unquantised():  # the loss of the model that is exported
            for batch in evaluation_batches(rows, args, accelerator):
                total, targets = total + float(loss(batch)), targets + batch.targets
        total, targets = sum_over_ranks(total, targets)
        scores: dict[str, Any] = {"eval_loss": total / targets, "eval_perplexity": math.exp(min(total / targets, 700))}
        if args.eval_generate:
            loss.use_attention(joined=False)
            answers = _generate(weights.model, rows, tokenizer, args, accelerator)
            scores |= {"eval_exact_match": sum(row["correct"] for row in answers) / len(answers), "answers": answers}
    return scores


def score_retrieval(
    embed: Callable[[Batch], tuple[torch.Tensor, ...]],
    pair_loss: Callable[..., torch.Tensor],
    weights: Weights,
    rows: Rows | None,
    args: TrainingArguments,
    accelerator: Accelerator,
) -> dict[str, Any]:
    """Recall both ways among the distinct images and captions, and the loss with all held-out rows as negatives.

    `embed` gives the image and text embeddings and ids of all processes' batches; `pair_loss` takes those four.
    """
    if rows is None:
        return {}
    with _evaluating(weights):
        parts = [embed(batch) for batch in evaluation_batches(rows, args, accelerator)]
        images, texts, image_ids, caption_ids = (torch.cat(column) for column in zip(*parts, strict=True))
        scores = {"eval_loss": float(pair_loss(images, texts, image_ids, caption_ids)) / len(images)}
    (images, image_index), (texts, caption_index) = _distinct(images, image_ids), _distinct(texts, caption_ids)
    similarity = images @ texts.T
    matches = torch.zeros_like(similarity, dtype=torch.bool)
    matches[image_index, caption_index] = True
    for direction, dim in (("image_to_text", 1), ("text_to_image", 0)):
        best_match = similarity.masked_fill(~matches, -math.inf).amax(dim, keepdim=True)
        wrong_ahead = (~(similarity < best_match) & ~matches).sum(dim)  # a tie counts against the model
        scores |= {f"eval_{direction}_r{k}": int((wrong_ahead < k).sum()) / len(wrong_ahead) for k in (1, 5, 10)}
    return scores


def score_with_ema(score: Callable[[], dict[str, Any]], ema: Ema) -> dict[str, Any]:
    """The scores of the live weights, and with the prefix `ema_`, of the averaged ones."""
    scores = score()
    if ema.enabled and scores:
        with ema.applied():
            averaged = score() if ema.state_dict()["shadows"] else scores
        scores = scores | {f"ema_{key}": value for key, value in averaged.items()}
    return scores


@contextlib.contextmanager
def _evaluating(weights: Weights) -> Iterator[None]:
    weights.model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        weights.model.train()
        weights.reshard()


def _distinct(embeddings: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    distinct_ids, index = ids.unique(return_inverse=True)
    rows = torch.arange(len(ids), device=ids.device)
    first = rows.new_zeros(len(distinct_ids)).scatter_reduce(0, index, rows, "amin", include_self=False)
    return embeddings[first], index


def _generate(
    model: Any, rows: Rows, tokenizer: Any, args: TrainingArguments, accelerator: Accelerator
) -> list[dict[str, Any]]:
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    padding = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or math.inf
    no_auxiliary_loss = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}
    answers = []
    for share in evaluation_shares(rows, args, accelerator):
        inputs, references = rows.prompts(share or [0])
        width = inputs["input_ids"].shape[1]
        if args.fsdp:
            model.unshard()  # `generate` may run the vision tower outside the model's forward pass
        with accelerator.autocast():
            generated = model.generate(
                **send_to_device(dict(inputs), accelerator.device),
                max_new_tokens=max(1, min(args.max_new_tokens, positions - width)),
                max_length=None,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                eos_token_id=stops,
                pad_token_id=padding,
                use_cache=True,
                disable_compile=True,
                synced_gpus=args.fsdp,
                **no_auxiliary_loss,
            )
        masks = inputs["attention_mask"]
        for index, tokens, mask, reference in zip(share, generated.tolist(), masks, references, strict=False):
            new = tokens[width:]
            end = next((position for position, token in enumerate(new) if token in stops), len(new))
            answer = tokenizer.decode(new[:end], skip_special_tokens=True).strip()
            prompt = tokenizer.decode(tokens[width - int(mask.sum()) : width], skip_special_tokens=True)
            texts = {"prompt": prompt, "reference": reference, "answer": answer}
            answers.append({"row": index, **texts, "correct": _matches(answer, reference)})
    return sorted(gather_object(answers), key=lambda answer: answer["row"])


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
