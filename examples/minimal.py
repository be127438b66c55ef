"""The whole method in a plain loop: read this file first. All but `LeanOptimizer` is stock.

    python -m examples.minimal --dataset common/data/demo.jsonl --output_dir outputs/minimal

Each row has `messages`, and the last one is the answer to learn. On the same rows and at the same rate, this gives the
weights of train_random_linear.py with configs/recommended.yaml and no replay. That script adds the data readers,
held-out scores, checkpoints, the memory plan and several GPUs.
"""

import argparse
import math

import numpy as np
import torch
from accelerate import Accelerator
from datasets import load_dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from common.optim import LeanOptimizer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", required=True, help="a JSON Lines file")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--learning_rate", type=float, help="(default: measured in the first steps)")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--frozen_device", choices=["cpu", "disk"], help="where the weights are offloaded")
    args = parser.parse_args(argv)

    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    accelerator = Accelerator(mixed_precision="bf16" if bf16 else "no")
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenize(row: dict) -> dict:
        *question, answer = row["messages"]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        targets = [*tokenizer.encode(answer["content"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + targets, "labels": [-100] * len(prompt) + targets}

    rows = load_dataset("json", data_files=args.dataset, split="train")
    rows = rows.map(tokenize, remove_columns=rows.column_names)
    steps = args.epochs * math.ceil(len(rows) / args.batch_size)
    rate = {"lr": "auto", "total_steps": steps} if args.learning_rate is None else {"lr": args.learning_rate}

    # The model loads into RAM. The optimizer moves it to the GPU, but for the weights that are offloaded.
    model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype="bfloat16" if bf16 else "float32")
    optimizer = LeanOptimizer(
        model,
        **rate,
        budget="15%linear",  # only these linear layers have gradients in a step, beside embeddings, norms and head
        frozen_device=args.frozen_device,
        max_grad_norm=1.0,
    )
    # For mixed precision. `prepare` would also wrap the model in DDP, which fixes what trains.
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True).train()
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=steps, power=0.5)

    for epoch in range(args.epochs):
        shuffled = rows.shuffle(generator=np.random.default_rng([42, epoch]))
        for batch in DataLoader(shuffled, args.batch_size, collate_fn=DataCollatorForSeq2Seq(tokenizer)):
            loss = model(**batch.to(accelerator.device), use_cache=False).loss
            accelerator.backward(loss)
            # Updates the layers that are active, freezes them, and draws the next. No layer has a second turn before
            # all have had one. The update keeps a number for each row and column of a matrix, and no fp32 copy.
            optimizer.step()
            schedule.step()
            print(f"step {schedule.last_epoch} of {steps}: loss {loss.item():.3f}")

    model.save_pretrained(args.output_dir)
    tokenizer.save_pretrained(args.output_dir)


if __name__ == "__main__":
    main()
