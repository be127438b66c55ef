"""The notebook's cells run in order, with a tiny model in place of its own."""

import importlib
import json
import re

import pytest
from runs import ROOT, metrics, split_command
from tiny_models import tiny_model, write_rows
from tiny_tokenizers import CHATML, tiny_tokenizer

CELLS = json.loads((ROOT / "examples/quickstart.ipynb").read_text(encoding="utf-8"))["cells"]
INSTALL, SETTINGS, *STEPS = ("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")


def run_cell(source, names):
    """As IPython would, except that a script runs in this process and pip does not run."""

    def shell(command):
        script, *words = split_command(command.format(**names))
        importlib.import_module(script).main(words)

    source = re.sub(r"!(\w.*)", lambda match: f"shell({match[1]!r})", source)
    names["shell"] = shell
    exec(re.sub(r"%pip .*", "", source), names)


def test_the_notebook_plans_trains_and_chats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    with pytest.raises(AssertionError, match="Set REPOSITORY"):
        run_cell(INSTALL, names)
    (tmp_path / "lean-finetune").mkdir()
    run_cell(INSTALL, names)
    run_cell(SETTINGS, names)

    tiny_model("llama").save_pretrained("my model")
    tiny_tokenizer(CHATML).save_pretrained("my model")
    turns = [{"user": f"Say {number}.", "assistant": "Ahoy"} for number in range(24)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn.items()]} for turn in turns]
    names |= {"MODEL": "my model", "DATA": write_rows(tmp_path / "my rows.jsonl", rows)}
    for cell in STEPS:
        run_cell(cell, names)

    out = tmp_path / names["OUTPUT"]
    first, *_, last = metrics(out, "eval_loss")
    assert last["step"] == 40 and last["eval_loss"] < first["eval_loss"]
    reply = names["answer"][0]["generated_text"][-1]
    assert reply["role"] == "assistant" and reply["content"] and reply["content"] in capsys.readouterr().out
