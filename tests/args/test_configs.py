"""Every shipped config works with the program that it is for."""

import math
import re
import subprocess

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from PIL import Image
from runs import ROOT, metrics, needs_posix, run, run_ranks, saved_weights
from tiny_models import write_rows

from common.args import UsageError, parse_args
from train_random_linear import Arguments

CONFIGS = ROOT / "configs"
RECIPES = sorted(path.stem for path in CONFIGS.glob("*.yaml") if not path.name.endswith("_rules.yaml"))
TINY_MODELS = {"gpt2": "gpt2", "mistral": "windowed", "retrieval": "clip", "vlm": "idefics3", "": "llama"}


@pytest.fixture(scope="module")
def alpaca_rows(tmp_path_factory):
    rows = [{"instruction": "Add.", "input": f"{number}+1", "output": str(number + 1)} for number in range(16)]
    return write_rows(tmp_path_factory.mktemp("alpaca") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def image_rows(tmp_path_factory):
    """With the columns of the configs' data sets."""
    folder = tmp_path_factory.mktemp("image_rows")
    for number in range(16):
        Image.new("RGB", (32, 32), (16 * number, 0, 0)).save(folder / f"{number}.png")
    chats = [{"image": f"{number}.png", "question": "Red?", "answer": str(number)} for number in range(16)]
    captions = [{"image": f"{number}.png", "original_alt_text": [f"red {number}", f"{number}"]} for number in range(16)]
    return {"idefics3": write_rows(folder / "chat.jsonl", chats), "clip": write_rows(folder / "clip.jsonl", captions)}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_trains_a_tiny_model(name, model_folder, vision_flags, alpaca_rows, image_rows, tmp_path):
    text = (CONFIGS / f"{name}.yaml").read_text()
    config = yaml.safe_load(text)
    (script,) = re.findall(rf"(\w+)\.py --config configs/{name}\.yaml", text)
    assert "# Ours" in text
    assert script != "train_lisa" or name.startswith(config.get("method", "lisa"))

    # Only the model, the data and the sizes are replaced.
    kind = next(kind for word, kind in TINY_MODELS.items() if word in name)
    base = vision_flags(kind)["model_name_or_path"] if kind in image_rows else model_folder(kind)
    flags = {"config": CONFIGS / f"{name}.yaml", "model_name_or_path": base, "output_dir": tmp_path / "out"}
    flags |= {"dataset": image_rows.get(kind, alpaca_rows), "eval_dataset_split": "none", "eval_dataset_size": 2}
    flags |= {"max_steps": 2, "logging_steps": 1, "report_to": "none"}
    most = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_length": 64, "max_new_tokens": 2}
    most |= {"image_size": 32, "dataloader_num_workers": 0}
    flags |= {key: min(config[key], most[key]) for key in config.keys() & most}
    out = (run_ranks if config.get("fsdp") else run)(script, **flags)

    assert [line["step"] for line in metrics(out) if math.isfinite(line["loss"])] == [1, 2]
    before, after = saved_weights(base), saved_weights(out)
    assert before.keys() == after.keys() and all(weight.isfinite().all() for weight in after.values())
    assert any((after[key] != before[key].to(after[key].dtype)).any() for key in before)


@pytest.mark.parametrize("name", ["configs/recommended.yaml", "recommended.yaml", "recommended"])
def test_a_shipped_config_is_found_from_anywhere_unless_the_user_has_that_file(name, tmp_path, monkeypatch, capsys):
    def optimizer(config):
        return parse_args(Arguments, ["--config", config, "--model_name_or_path", "any", "--dry_run"]).optim

    monkeypatch.chdir(tmp_path)
    assert optimizer(name) == "spectral" and str(CONFIGS / "recommended.yaml") in capsys.readouterr().err
    with pytest.raises(UsageError, match="cannot be read"):
        optimizer(f"mine/{name}")
    (tmp_path / "configs").mkdir()
    (tmp_path / name).write_text("optim: adafactor")
    assert optimizer(name) == "adafactor"


@pytest.mark.parametrize(("name", "kind"), [("multi_gpu.yaml", "MULTI_GPU"), ("fsdp2.yaml", "FSDP")])
def test_accelerate_reads_its_config(name, kind):
    assert load_config_from_file(str(CONFIGS / "accelerate" / name)).distributed_type == kind


def test_make_and_nox_run_the_same_demo():
    flags = (
        re.search(r"train_random_linear.*?--overwrite_output_dir", (ROOT / name).read_text(), re.S)
        for name in ("Makefile", "noxfile.py")
    )
    assert len({tuple(found[0].replace("\\", "").split()) for found in flags}) == 1


@needs_posix
def test_slurm_script_is_valid_shell():
    subprocess.run(["bash", "-n", CONFIGS / "slurm.sbatch"], check=True)
