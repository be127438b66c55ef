"""--mixed_precision auto: finds out whether a model computes rightly in 16 bits, before any of it is placed."""

import contextlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import PreTrainedModel

from common.args import TrainingArguments
from common.freezing.policy import FLOAT_DTYPES
from common.optim.auto_rate import USUAL_DIVERGENCE

from .attention import use_fused_attention
from .loading import converted_lazily, read_model

_MIXTURE_ALLOWANCE = 10  # any rounding sends some tokens to other experts, which does no harm
_TOKENS = 48


def why_imprecise(empty: PreTrainedModel, args: TrainingArguments, accelerator: Accelerator) -> str:
    """What goes wrong in the 16-bit type of `args`, or nothing. A model that the probe cannot run passes it."""
    if not empty.can_generate():
        return ""
    dtype, noise = FLOAT_DTYPES[str(args.mixed_precision)], 0.0
    # The weights stay in their files, and visit the device one at a time.
    model = converted_lazily(read_model(empty, args, None, "auto"), dtype, accelerator.device)
    if not args.stock_forward:
        use_fused_attention(model)  # as it will train
    with contextlib.suppress(Exception):
        noise = rounding_noise(model, dtype, accelerator.device)
    if not math.isfinite(noise):
        return "this model's activations overflow"
    is_mixture = getattr(empty.config.get_text_config(), "num_experts_per_tok", None)
    if noise > USUAL_DIVERGENCE * (_MIXTURE_ALLOWANCE if is_mixture else 1):  # it would drown what a step changes
        return f"rounding alone moves this model's predictions by {noise:.2g} nats a token"
    return ""


def rounding_noise(model: Any, dtype: torch.dtype, device: torch.device) -> float:
    """The KL divergence between the predictions for two rows whose embeddings differ in their last bit."""
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, buffer.to(device))

    def nudge_second_row(module: torch.nn.Module, inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
        signs = torch.ones(embedded.shape[-1], device=device)
        signs[::2] = -1  # a norm would undo a common factor
        return torch.stack([embedded[0], (embedded[1] * (1 + signs * torch.finfo(dtype).eps / 2)).to(embedded.dtype)])

    config = model.config.get_text_config()
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    generator = torch.Generator().manual_seed(0)
    row = torch.randint(config.vocab_size // 128, config.vocab_size // 8, (length,), generator=generator)
    model.get_input_embeddings().register_forward_hook(nudge_second_row)
    with torch.no_grad(), torch.autocast(device.type, dtype):
        logits = model.eval()(input_ids=row.repeat(2, 1).to(device), use_cache=False).logits
    plain, nudged = logits.float().log_softmax(dim=-1).clamp(min=-1e4)  # some models rule tokens out with -inf
    return float(F.kl_div(nudged, plain, log_target=True, reduction="batchmean"))
