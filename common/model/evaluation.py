"""Scores a model on held-out rows. Every row counts once, on any number of processes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from common.args import TrainingArguments
from common.base.distributed import sum_over_ranks
from common.data.batches import Batch, evaluation_batches
from common.data.mix import MixedRows
from common.data.splits import Rows
from common.ema import Ema
from common.freezing import Weights

from .generation import generate_answers
from .loss import TargetLoss

_QUERIES_AT_ONCE = 256  # so that memory is linear in the rows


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
    with evaluating(weights), weights.unquantised():  # the loss of the model that is exported
        sums = {name: _summed_loss(loss, part, args, accelerator) for name, part in _sources(rows).items()}
    total, targets = map(sum, zip(*sums.values(), strict=True))
    scores: dict[str, Any] = {"eval_loss": total / targets, "eval_perplexity": math.exp(min(total / targets, 700))}
    if len(sums) > 1:
        scores |= {f"eval_{name}_loss": summed / count for name, (summed, count) in sums.items()}
    if args.eval_generate:
        rows = rows.with_answers() if isinstance(rows, MixedRows) else rows
        with evaluating(weights):
            answers = generate_answers(weights.model, rows, tokenizer, args, accelerator)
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
    with evaluating(weights), weights.unquantised():
        parts = [embed(batch) for batch in evaluation_batches(rows, args, accelerator)]
        images, texts, image_ids, caption_ids = (torch.cat(column) for column in zip(*parts, strict=True))
        scores = {"eval_loss": float(pair_loss(images, texts, image_ids, caption_ids)) / len(images)}
    if len(sources := _sources(rows)) > 1:
        for name, part in sources.items():
            own = score_retrieval(embed, pair_loss, weights, part, args, accelerator)
            scores[f"eval_{name}_loss"] = own["eval_loss"]
    (images, image_index), (texts, caption_index) = _distinct(images, image_ids), _distinct(texts, caption_ids)
    for direction, wrong_ahead in (
        ("image_to_text", _wrong_ahead(images, texts, image_index, caption_index)),
        ("text_to_image", _wrong_ahead(texts, images, caption_index, image_index)),
    ):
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


def _sources(rows: Rows) -> Mapping[str, Rows]:
    return rows.by_source() if isinstance(rows, MixedRows) else {"": rows}


def _summed_loss(loss: TargetLoss, rows: Rows, args: TrainingArguments, accelerator: Accelerator) -> Sequence[float]:
    """The loss and the number of targets, each summed over all processes."""
    total, targets = 0.0, 0.0
    for summed, count in loss.evaluate(evaluation_batches(rows, args, accelerator)):
        total, targets = total + summed, targets + count
    return sum_over_ranks(total, targets)


evaluating = Weights.evaluating


def _distinct(embeddings: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    _, first, index = np.unique(ids.cpu().numpy(), return_index=True, return_inverse=True)
    return embeddings[first], torch.as_tensor(index, device=ids.device)


def _wrong_ahead(
    queries: torch.Tensor, candidates: torch.Tensor, query_index: torch.Tensor, candidate_index: torch.Tensor
) -> torch.Tensor:
    """How many wrong candidates each query ranks before its best match. The indices list the pairs that match."""
    counts = query_index.new_empty(len(queries))
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        stop = start + _QUERIES_AT_ONCE
        similarity = queries[start:stop] @ candidates.T
        pairs = (start <= query_index) & (query_index < stop)
        matches = torch.zeros_like(similarity, dtype=torch.bool)
        matches[query_index[pairs] - start, candidate_index[pairs]] = True
        best_match = similarity.masked_fill(~matches, -math.inf).amax(dim=1, keepdim=True)
        counts[start:stop] = (~(similarity < best_match) & ~matches).sum(dim=1)  # a tie counts against the model
    return counts
