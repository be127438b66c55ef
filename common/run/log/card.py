"""Writes the model card. It is meant for sharing, so it names nothing that is on this machine."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from common.args import TrainingArguments, VisionArguments
from common.args.parsing import as_values
from common.base.files import read_record
from common.data.splits import HELD_OUT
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
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["fine-tuned", script], **args.licence}
    title, base = "A fine-tuned model", "A local model"
    if args.model_revision:  # only a model from the Hub has one
        header["base_model"] = args.model_name_or_path
        title, base = f"{_text(args.model_name_or_path.rpartition('/')[2])}, fine-tuned", _text(args.model_name_or_path)
        base += f" at commit {args.model_revision[:12]}"
    data = dict.fromkeys(_text(name) if _is_hub_id(name) else "local data" for name in as_values(args.dataset))
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {title}\n",
        f"{base}, trained with {_text(script)}.py for {summary['steps']} steps on {summary['train_rows']:,} rows of "
        f"{' and '.join(data)}.\n",
    ]
    if averaged:
        lines.append("These weights are the run's moving average; the `ema_` results are theirs.\n")
    if method := args.describe_method():
        lines.append(f"Method: {method}.\n")
    if "coverage" in summary:
        lines.append(f"Coverage: {summary['coverage']:.0%} of the modules trained.\n")
    if args.load_best_model_at_end and "best_step" in summary:
        lines.append(f"These are the weights of step {summary['best_step']}, the best.\n")
    lines += [
        f"![The loss, and what trained at each step]({PICTURE})\n",
        "## Use\n",
        "Run this in the model's folder, or put its path or Hub id in place of the dot.\n",
        f"```python\nfrom transformers import pipeline\n\n{_snippet(args)}\n```\n",
        *_results(summary),
        "## Settings that are not defaults\n",
        "\n".join(["```yaml", *_settings(args), "```\n"]),
        f"Library versions: {json.dumps(summary['versions'])}\n",
    ]
    return "\n".join(lines)


def _snippet(args: TrainingArguments) -> str:
    folder = Path(args.output_dir)
    tokenizer = read_record(folder / "tokenizer_config.json")
    chats = (folder / "chat_template.jinja").exists() or tokenizer.get("chat_template")
    code = _BY_TASK[str(args.task)] if isinstance(args, VisionArguments) else _CHAT if chats else _TEXT
    return code.replace("MODEL", '"."' + ", trust_remote_code=True" * args.trust_remote_code)


def _results(summary: dict[str, Any]) -> list[str]:
    """Each data set's own loss is named after its file, so the card has only the scores of all rows."""
    names = [key for key in summary if "eval_" in key and not re.search(r"eval_.+_loss(_before)?$", key, re.DOTALL)]
    rows = [f"| {_text(name)} | {summary[name]:.6g} |" for name in names]
    title = "Held-out results" if summary.get("scored_on") == HELD_OUT else "Results on training rows"
    return [f"## {title}\n", "| Measure | Value |", "|---|---|", *rows, ""] if rows else []


def _settings(args: TrainingArguments) -> list[str]:
    """A line of YAML for each, but for those that say where something is."""
    values, lines = run_config(args), []
    for field in dataclasses.fields(args):
        value = values.get(field.name, field.default)
        text = json.dumps(value, default=str)
        locates = field.metadata.get("group") in ("Model", "Data", "Replay") or field.name == "output_dir"
        is_private = '"' in text and (locates or "/" in text or "\\" in text or os.path.exists(str(value)))
        if value != field.default and (field.name == "add_tokens" or not is_private):
            shown = yaml.safe_dump(value).partition("\n")[0] if isinstance(value, float) else text
            lines.append(f"{field.name}: {shown}".replace("`", r"\u0060"))  # so that no value ends the block
    return lines


def _is_hub_id(name: str) -> bool:
    is_id = name == "demo" or re.fullmatch(r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)*", name)
    return bool(is_id) and not os.path.lexists(name.partition("/")[0])


def _text(text: str) -> str:
    """Shown by Markdown as it is. An underscore inside a word marks nothing."""
    return re.sub(r"[^\w ./-]|\b_+|_+\b", lambda mark: "".join(f"&#{ord(one)};" for one in mark[0]), text)
