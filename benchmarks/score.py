"""Scores an exported model with stock transformers, so that one ruler measures every contender."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from .rows import IGNORED, _Row, read_jsonl, tokenize

_ANSWERS_AT_ONCE = 40


@torch.inference_mode()
def mean_target_loss(model: Any, tokenizer: Any, rows: list[_Row]) -> float:
    total, count = 0.0, 0
    for row in rows:
        batch = {name: torch.tensor([ids], device=model.device) for name, ids in tokenize(row, tokenizer).items()}
        targets = int((batch["labels"][:, 1:] != IGNORED).sum())
        total += model(**batch, use_cache=False).loss.item() * targets
        count += targets
    return total / count


def exact_match(model: Any, tokenizer: Any, rows: list[_Row]) -> float:
    """The share of rows whose greedy answer is the response, and ends there."""
    cases = []
    for row in rows:
        tokens = tokenize(row, tokenizer)
        start = next(index for index, label in enumerate(tokens["labels"]) if label != IGNORED)
        cases.append((len(tokens["labels"]) - start, tokens["input_ids"][:start], row["response"]))
    cases.sort()  # answers of like length share a batch, which stops soon after the longest is due
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    right = 0
    for first in range(0, len(cases), _ANSWERS_AT_ONCE):
        lengths, prompts, responses = zip(*cases[first : first + _ANSWERS_AT_ONCE], strict=True)
        batch = tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt").to(model.device)
        ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        output = model.generate(**batch, **ends, do_sample=False, use_cache=True, max_new_tokens=max(lengths) + 2)
        answers = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        right += sum(answer.strip() == response.strip() for answer, response in zip(answers, responses, strict=True))
    return right / len(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=Path, required=True, help="folder with a JSON-lines file for each score")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    scores = {
        path.stem: (exact_match if path.stem == "exact_match" else mean_target_loss)(model, tokenizer, read_jsonl(path))
        for path in sorted(args.rows.glob("*.jsonl"))
    }
    args.output.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
