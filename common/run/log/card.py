"""Writes the model card."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from common.args import TrainingArguments
from common.args.parsing import as_values
from common.run.output_dir import run_config

PICTURE = "training.png"
_CHAT = """chat = pipeline("text-generation", model=MODEL)
print(chat([{"role": "user", "content": "Hello!"}], max_new_tokens=100)[0]["generated_text"][-1]["content"])"""
_TEXT = """write = pipeline("text-generation", model=MODEL)
print(write("Hello!\\n", max_new_tokens=100)[0]["generated_text"])"""
_BY_TASK = {
    "chat": """chat = pipeline("image-text-to-text", model=MODEL)
question = [{"type": "image", "image": "photo.png"}, {"type": "text", "text": "What is this?"}]
print(chat(text=[{"role": "user", "content": question}], max_new_tokens=100)[0]["generated_text"][-1]["content"])""",
    "retrieval": """match = pipeline("zero-shot-image-classification", model=MODEL)
print(match("photo.png", candidate_labels=["a cat", "a dog"], hypothesis_template="{}"))""",
}


def model_card(args: TrainingArguments, script: str, summary: dict[str, Any], averaged: bool) -> str:
    folder = Path(args.output_dir, "ema" if averaged else "")
    defaults = {field.name: field.default for field in dataclasses.fields(args)} | {"output_dir": args.output_dir}
    settings = {key: value for key, value in run_config(args).items() if value != defaults[key]}
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["fine-tuned", script]}
    if not Path(args.model_name_or_path).exists():  # the Hub accepts only its own ids here
        header["base_model"] = args.model_name_or_path
    results = [f"| {key} | {value:.6g} |" for key, value in summary.items() if "eval_" in key]
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {Path(args.model_name_or_path).name}, fine-tuned\n",
        f"`{args.model_name_or_path}`, trained with `{script}.py` for {summary['steps']} steps on "
        f"{summary['train_rows']:,} rows of `{'`, `'.join(as_values(args.dataset))}`."
        + (" These weights are the run's moving average; the `ema_` results are theirs.\n" if averaged else "\n"),
        *([f"Method: {method}.\n"] if (method := args.describe_method()) else []),
        *([f"Coverage: {summary['coverage']:.0%} of the modules had a turn.\n"] if "coverage" in summary else []),
        *(
            [f"These are the weights of step {summary['best_step']}, the best.\n"]
            if args.load_best_model_at_end
            else []
        ),
        f"![The loss, and what trained at each step]({PICTURE})\n",
        "## Use\n",
        _snippet(args, folder),
        *(["## Held-out results\n\n| Measure | Value |\n|---|---|", *results, ""] if results else []),
        "## Settings that are not defaults\n",
        f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}```\n",
        f"Library versions: {json.dumps(summary['versions'])}\n",
    ]
    return "\n".join(lines)


def _snippet(args: TrainingArguments, folder: Path) -> str:
    code = _BY_TASK.get(getattr(args, "task", ""), _CHAT if (folder / "chat_template.jinja").exists() else _TEXT)
    model = json.dumps(str(folder), ensure_ascii=False) + ", trust_remote_code=True" * args.trust_remote_code
    return f"```python\nfrom transformers import pipeline\n\n{code.replace('MODEL', model)}\n```\n"
