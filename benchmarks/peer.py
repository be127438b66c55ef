"""One run of transformers' Trainer on prompt/response rows, or on rows of tokens."""

import argparse
import json
import random
from functools import partial
from typing import Any

import torch
import transformers

from common.base.devices import flush_allocator
from common.base.memory import configure_allocator, keep_heap

from .meter import Meter, peer_parser, trainer_settings
from .rows import read_jsonl, tokenize

_TRAINER_FLAGS = ["adam_beta1", "warmup_steps", "max_grad_norm", "lr_scheduler_type", "lr_scheduler_kwargs"]


class LisaCallback(transformers.TrainerCallback):
    """LISA as LMFlow does it: the optimizer holds all parameters, and a callback switches their gradients."""

    def __init__(self, blocks: list[torch.nn.Module], n_layers: int, interval: int) -> None:
        self.blocks, self.n_layers, self.interval = blocks, n_layers, interval

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if state.global_step % self.interval == 0:
            drawn = random.sample(self.blocks, self.n_layers)
            for block in self.blocks:
                block.requires_grad_(block in drawn)


class SideBySide(torch.optim.Optimizer):
    """Optimizers of one group each, as the single optimizer that Trainer takes."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers = optimizers
        groups = [{name: each.param_groups[0][name] for name in ("params", "lr")} for each in optimizers]
        super().__init__(groups, {"lr": groups[0]["lr"]})

    def step(self, closure: Any = None) -> Any:
        for optimizer, group in zip(self.optimizers, self.param_groups, strict=True):
            optimizer.param_groups[0]["lr"] = group["lr"]
            optimizer.step()
            self.state.update(optimizer.state)


def _parse_args() -> argparse.Namespace:
    parser = peer_parser(__doc__)
    parser.add_argument("--method", choices=["full", "lora"], required=True)
    parser.add_argument("--lora_r", type=int)
    parser.add_argument("--lora_alpha", type=int)
    parser.add_argument("--load_in_4bit", type=lambda text: text.lower() == "true", default=False)
    parser.add_argument("--embedding_lr_scale", type=float, help="embeddings, head and norms train at this multiple")
    parser.add_argument("--embedding_optim", choices=["adamw", "adafactor"], default="adamw")
    parser.add_argument("--adam_beta1", type=float, default=0.9)
    parser.add_argument("--warmup_steps", type=float, default=0)
    parser.add_argument("--max_grad_norm", type=float, default=1.0)
    parser.add_argument("--lr_scheduler_type", default="linear")
    parser.add_argument("--lr_scheduler_kwargs", type=json.loads, default={})
    return parser.parse_args()


def _load_model(args: argparse.Namespace) -> Any:
    # LoRA updates fp32 tensors of its own, so 16-bit weights cost it no precision.
    small = args.mixed_precision == "bf16" and args.method == "lora"
    dtype = torch.bfloat16 if small else torch.float32
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model_name_or_path,
        dtype=dtype,
        attn_implementation=args.attn_implementation,
        quantization_config=nf4 if args.load_in_4bit else None,
        device_map="cuda" if torch.cuda.is_available() else "cpu",
    )
    if args.method != "lora":
        return model
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=args.lora_r, lora_alpha=args.lora_alpha, target_modules="all-linear"
    )
    return peft.get_peft_model(model, lora)


def _embedding_optimizer(args: argparse.Namespace, model: Any) -> torch.optim.Optimizer:
    """Gives embeddings, head and norms a rate of their own. They train in place, so a tied head stays tied."""
    tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    norms = [each for name, each in model.named_parameters() if each.ndim == 1 and not name.endswith("bias")]
    outside = dict.fromkeys(tables + norms)
    inside = [each for each in model.parameters() if each.requires_grad and each not in outside]
    for parameter in outside:
        parameter.data = parameter.data.float()
        parameter.requires_grad_()
    adamw = partial(torch.optim.AdamW, betas=(args.adam_beta1, 0.999), weight_decay=0.0, fused=True)
    adafactor = partial(transformers.Adafactor, scale_parameter=False, relative_step=False)
    build: Any = adafactor if args.embedding_optim == "adafactor" else adamw
    return SideBySide(
        adamw(inside, lr=args.learning_rate), build(list(outside), lr=args.learning_rate * args.embedding_lr_scale)
    )


def _merged(args: argparse.Namespace, model: Any) -> Any:
    """The model as it trained, in fp32, so that rounding takes nothing from what LoRA learned."""
    if not args.load_in_4bit:
        return model.float().merge_and_unload()
    from bitsandbytes.functional import dequantize_4bit

    merged = transformers.AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=torch.float32)
    for name, layer in model.get_base_model().named_modules():
        if hasattr(layer, "base_layer"):
            base = dequantize_4bit(layer.base_layer.weight.data, layer.base_layer.weight.quant_state)
            merged.get_submodule(name).weight.data.copy_(base.float() + layer.get_delta_weight("default"))
    return merged


def main() -> None:
    args = _parse_args()
    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenize(row, tokenizer) for row in read_jsonl(args.dataset)]
    if not torch.cuda.is_available():
        configure_allocator(torch.device("cpu"))
    model = _load_model(args)
    flush_allocator(model.device)
    keep_heap()  # as our scripts do on a CPU
    settings = trainer_settings(args) | {name: getattr(args, name) for name in _TRAINER_FLAGS}
    optimizer = _embedding_optimizer(args, model) if args.embedding_lr_scale else None
    meter = Meter({})
    transformers.Trainer(
        model,
        transformers.TrainingArguments(**settings, train_sampling_strategy="sequential"),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        rows,
        callbacks=[meter],
        optimizers=(optimizer, None),
    ).train()
    meter.write(args.output_dir, sum(len(row["input_ids"]) for row in rows))
    (_merged(args, model) if args.method == "lora" else model).save_pretrained(args.output_dir)
    tokenizer.save_pretrained(args.output_dir)


if __name__ == "__main__":
    main()
