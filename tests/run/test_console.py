"""What a run prints, and in which order."""

import re
import subprocess
import sys

import pytest
from runs import ROOT, metrics, run, words

import train_lisa
import train_random_linear
import train_vlm_layerdecay

INTERNALS = ("Head:", "Rows:", "Blocks:", "Micro-batches:", "Trainable in a step:")


def test_the_console_goes_from_the_data_to_the_result(flags, tmp_path, capsys):
    out = run("train_lisa", **flags | {"logging_steps": 5}, max_memory="2GB", output_dir=tmp_path)
    lines = capsys.readouterr().out.splitlines()
    openings = ["Data:", "Example", "Trains:", "Length:", "Runs on:", "step 0,", "step 1/8", "step 5/8", "Done"]
    places = [next(n for n, line in enumerate(lines) if line.startswith(opening)) for opening in openings]
    assert places == sorted(places) and not any(line.startswith(INTERNALS) for line in lines)
    assert [line["step"] for line in metrics(out)] == [5, 8]


def test_verbose_adds_the_internals_and_makes_no_other_run(flags, tmp_path, capsys):
    job = flags | {"max_steps": 1, "resume_from_checkpoint": "auto", "output_dir": tmp_path}
    run("train_lisa", **job, verbose=True)
    printed = capsys.readouterr().out
    assert all(f"\n{opening}" in printed for opening in INTERNALS)
    run("train_lisa", **job)
    assert "nothing to do" in capsys.readouterr().out


def test_the_data_is_shown_before_any_weight_loads(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(train_lisa, "load_model", lambda *_: sys.exit(0))
    run("train_lisa", **flags, output_dir=tmp_path)
    assert "Example, with targets in" in capsys.readouterr().out


def test_an_error_is_the_last_thing_that_the_quiet_launcher_shows(flags, tmp_path):
    job = flags | {"learning_rate": 1e30, "save_steps": 1, "output_dir": tmp_path}
    command = [sys.executable, "-m", "accelerate.commands.launch", "-q", "train_lisa.py", *words(job)]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    *_, checkpoint, error = result.stdout.splitlines()
    assert result.returncode and checkpoint.startswith("The last good checkpoint is")
    assert error.startswith("error: ") and "not finite" in error


@pytest.mark.parametrize("script", [train_lisa, train_random_linear, train_vlm_layerdecay])
def test_help_opens_with_the_recipe_and_ten_flags(script, capsys):
    script.main(["--help"])
    opening, _, rest = capsys.readouterr().out.partition("The flags that most runs need:")
    assert "recommended.yaml" in opening
    first = re.findall(r"^  (--\w+)", rest.partition("\nMethod:")[0], re.MULTILINE)
    assert len(first) == 10 and first[:4] == ["--config", "--model_name_or_path", "--dataset", "--output_dir"]
