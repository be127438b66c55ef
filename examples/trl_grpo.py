"""Reinforcement learning of every weight: TRL's GRPOTrainer with LeanOptimizer. Needs `pip install trl`.

    python -m examples.trl_grpo --output_dir outputs/grpo

The model completes "The sum of 3 and 9 is", and is rewarded for the right number. Replace `prompts` and `is_right`
with a task of your own. docs/optimizer.md has this run's results.

Sampling from offloaded weights (--frozen_device) is slow: every new token takes a pass over all of them.
"""

import argparse
import re
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from common.base.memory import peak_memory
from common.optim import LeanOptimizer


def prompts() -> Dataset:
    return Dataset.from_list(
        [{"prompt": f"The sum of {a} and {b} is", "total": a + b} for a in range(10) for b in range(10)]
    )


def is_right(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """The reward of each completion. TRL passes the data's other columns by name."""
    return [
        float(bool(re.match(rf" {number}(?![.,]?\d)", text))) for text, number in zip(completions, total, strict=True)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--max_steps", type=int, default=25)
    parser.add_argument("--learning_rate", type=float, default=2e-5)
    parser.add_argument("--frozen_device", choices=["cpu", "disk"], help="where the weights are offloaded")
    parser.add_argument("--baseline", choices=["adamw", "lora"], help="train as TRL would, to compare the memory")
    parser.add_argument("--resume_from_checkpoint", help="a checkpoint folder")
    args = parser.parse_args(argv)
    if args.baseline and args.frozen_device:
        parser.error("--frozen_device has no effect with --baseline")

    has_gpu = torch.cuda.is_available()
    bf16 = has_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.max_steps,
        learning_rate=args.learning_rate,  # the baselines'. Trainer takes an optimizer's rate from the optimizer
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=4,
        bf16=bf16,
        use_cpu=not has_gpu,
        logging_steps=5,
        report_to="none",
    )
    # AdamW needs fp32 weights. LeanOptimizer rounds its updates into 16-bit ones without bias.
    dtype = torch.bfloat16 if bf16 and args.baseline != "adamw" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=dtype)
    method: dict[str, Any] = {}
    if args.baseline == "lora":
        from peft import LoraConfig

        method["peft_config"] = LoraConfig(r=16, target_modules="all-linear")
    elif not args.baseline:
        offload_dir = args.output_dir if args.frozen_device == "disk" else None
        optimizer = LeanOptimizer(model, args.learning_rate, frozen_device=args.frozen_device, offload_dir=offload_dir)
        method["optimizers"] = (optimizer, None)  # Trainer adds its schedule, and clips

    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    trainer = GRPOTrainer(model, is_right, config, prompts(), processing_class=tokenizer, **method)
    trainer.train(args.resume_from_checkpoint)
    print(f"Peak memory: {peak_memory(config.device) / 1e9:.2f} GB")
    trainer.save_model()


if __name__ == "__main__":
    main()
