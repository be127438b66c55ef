"""Keeps a model's likeliest tokens at each target, so that another can be held to them without it in memory."""

from typing import Any

import torch
import torch.nn.functional as F

from common.base import UsageError
from common.data.batches import Batch

from .loss import TargetLoss


def log_probs_of(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of the tokens `ids`, and in one more column, that of all other tokens together."""
    others = logits.scatter(1, ids, -1e9).logsumexp(dim=1, keepdim=True)
    log_probs = torch.cat([logits.gather(1, ids), others], dim=1).log_softmax(dim=1)
    return log_probs.clamp(min=-1e4)  # some models rule tokens out with -inf, which would give NaN


def kl_divergence(logits: torch.Tensor, ids: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
    """From the kept predictions at each target, with all but their top tokens counted as one."""
    return F.kl_div(log_probs_of(ids.long(), logits), log_probs, reduction="none", log_target=True).sum(dim=1)


def top_predictions(
    target_loss: TargetLoss, batch: Batch, count: int, vocabulary: int | None = None
) -> dict[int, dict[str, torch.Tensor]]:
    """For each row, on the host: its targets' `positions`, their `count` likeliest `ids`, and `log_probs_of` those."""
    pieces = []

    def keep(logits: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor) -> Any:
        logits = logits[:, :vocabulary]
        ids = logits.topk(min(count, logits.shape[1])).indices
        pieces.append((rows, positions, ids.int().cpu(), log_probs_of(ids, logits).cpu()))
        return logits.new_zeros(len(logits))

    target_loss(batch, keep)
    if not pieces:
        return {}
    rows, positions, ids, log_probs = map(torch.cat, zip(*pieces, strict=True))
    if log_probs.isnan().any():
        raise UsageError("The model's predictions are not finite. Use --mixed_precision bf16 or no.")
    parts = {"positions": positions, "ids": ids, "log_probs": log_probs}
    return {row: {name: part[rows == row] for name, part in parts.items()} for row in batch.indices}
