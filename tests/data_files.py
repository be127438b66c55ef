"""Writes data files and reads them through the product, for the tests of the data modules."""

import json

from common.args import VisionArguments
from common.data.read.data_sets import open_data


def arguments(dataset, **flags):
    return VisionArguments(model_name_or_path="model", output_dir="out", dataset=str(dataset), **flags)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def selection(dataset, images=False, **flags):
    return open_data(arguments(dataset, **flags), list, images)[0][0]


def examples(dataset, images=False, **flags):
    return [example for _, example in selection(dataset, images, **flags).examples()]


def pairs(dataset, **flags):
    """The text of each row's messages."""
    return [tuple(message["content"] for message in one.messages) for one in examples(dataset, **flags)]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns
