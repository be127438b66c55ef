"""Held-out loss of an exported model, by stock transformers, so that one ruler measures every contender."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from .rows import IGNORED, _Row, read_jsonl, tokenize


@torch.inference_mode()
def mean_target_loss(model: Any, tokenizer: Any, rows: list[_Row]) -> float:
    total, count = 0.0, 0
    for row in rows:
        batch = {name: torch.tensor([ids], device=model.device) for name, ids in tokenize(row, tokenizer).items()}
        targets = int((batch["labels"][:, 1:] != IGNORED).sum())
        total += model(**batch, use_cache=False).loss.item() * targets
        count += targets
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "validation", "test", "output"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    losses = {
        "validation_loss": mean_target_loss(model, tokenizer, read_jsonl(args.validation)),
        "test_loss": mean_target_loss(model, tokenizer, read_jsonl(args.test)),
    }
    args.output.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
