"""Scores an exported model with stock transformers, so that one ruler measures every contender."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from .rows import IGNORED, _Row, read_jsonl, tokenize, write_jsonl

_ANSWERS_AT_ONCE = 40
_SAMPLES, _SAMPLE_TOKENS = 24, 64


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


def write_samples(base: Any, tokenizer: Any, path: Path) -> None:
    """Text that the base writes from nothing. No contender has trained on these."""
    transformers.set_seed(0)
    start = torch.full((_SAMPLES, 1), tokenizer.bos_token_id or tokenizer.eos_token_id, device=base.device)
    lengths = {"min_new_tokens": _SAMPLE_TOKENS, "max_new_tokens": _SAMPLE_TOKENS}
    samples = base.generate(start, attention_mask=torch.ones_like(start), do_sample=True, top_k=0, **lengths)
    write_jsonl(path, [{"input_ids": ids} for ids in samples.tolist()])


@torch.inference_mode()
def drift(model: Any, base: Any, samples: list[_Row]) -> float:
    """The KL divergence from the base's predictions, over the whole vocabulary, in nats a token."""
    divergences = []
    for sample in samples:
        ids = torch.tensor([sample["input_ids"]], device=model.device)
        before, after = (one(ids, use_cache=False).logits[0].log_softmax(dim=-1) for one in (base, model))
        divergences.append((before.exp() * (before - after)).sum(dim=-1))
    return torch.cat(divergences).mean().item()


def _load(name: str) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base", required=True, help="the model that it was trained from")
    parser.add_argument("--samples", type=Path, required=True, help="file of the base's samples; written if missing")
    parser.add_argument("--rows", type=Path, required=True, help="folder with a JSON-lines file for each score")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model, base = _load(args.model), _load(args.base)
    if not args.samples.exists():
        write_samples(base, tokenizer, args.samples)
    scores = {
        path.stem: (exact_match if path.stem == "exact_match" else mean_target_loss)(model, tokenizer, read_jsonl(path))
        for path in sorted(args.rows.glob("*.jsonl"))
    }
    args.output.write_text(json.dumps(scores | {"drift": drift(model, base, read_jsonl(args.samples))}))


if __name__ == "__main__":
    main()
