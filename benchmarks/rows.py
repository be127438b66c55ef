"""The rows that all contenders share, and their tokens."""

import json
from pathlib import Path
from typing import Any

_Row = dict[str, Any]
IGNORED = -100  # the label of a token that is not a target
_COLUMNS = [("prompt", "response"), ("question", "answer"), ("input", "output"), ("prompt", "completion")]


def read_jsonl(path: Path) -> list[_Row]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_jsonl(path: Path, rows: list[_Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_split(dataset: str, config: str | None, split: str) -> list[_Row]:
    """Read a JSON-lines file, `split`.jsonl in a folder, or a split of a Hub data set."""
    path = Path(dataset, f"{split}.jsonl") if Path(dataset).is_dir() else Path(dataset)
    if path.is_file():
        return read_jsonl(path)
    if path.suffix == ".jsonl":
        raise SystemExit(f"{path} does not exist.")
    import datasets  # slow to import, and a file does not need it

    return datasets.load_dataset(dataset, config, split=split).to_list()


def load_rows(dataset: str, config: str | None, split: str) -> list[_Row]:
    rows = read_split(dataset, config, split)
    for prompt, response in _COLUMNS:
        if rows and prompt in rows[0] and response in rows[0]:
            return [{"prompt": row[prompt], "response": row[response]} for row in rows]
    raise SystemExit(f"{dataset} needs rows with one of these pairs of columns: {', '.join(map('/'.join, _COLUMNS))}.")


def first_rows(rows: list[_Row], count: int) -> list[_Row]:
    if len(rows) < count:
        raise SystemExit(f"The run needs {count} rows, and the data has {len(rows)}. Lower --steps or --batch_size.")
    return rows[:count]


def text_blocks(texts: list[str], tokenizer: Any, length: int) -> list[_Row]:
    """Documents, each followed by EOS, cut into blocks as the training scripts cut them."""
    ids = [token for each in tokenizer(texts, verbose=False).input_ids for token in [*each, tokenizer.eos_token_id]]
    blocks = [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
    return [{"input_ids": block, "labels": block} for block in blocks]


def tokenize(row: _Row, tokenizer: Any) -> dict[str, list[int]]:
    """Tokenize as the training scripts do, but with none of their code, so that it also checks them."""
    if "input_ids" in row:
        return {"input_ids": row["input_ids"], "labels": row["labels"]}
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
        response = tokenizer.apply_chat_template(turns, return_dict=False)[len(prompt) :]
        # Templates put a line break after the end-of-turn token. It is an input, not a target.
        ends = [index for index, token in enumerate(response) if token in tokenizer.all_special_ids]
        targets = response[: ends[-1] + 1] if ends else response
    else:
        prompt = tokenizer(row["prompt"] + "\n").input_ids
        response = targets = [*tokenizer(row["response"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    labels = [IGNORED] * len(prompt) + targets + [IGNORED] * (len(response) - len(targets))
    return {"input_ids": prompt + response, "labels": labels}
