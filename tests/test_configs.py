"""Every shipped config is accepted by the program that it is for."""

import importlib
import subprocess
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from common.args import parse_args

CONFIGS = Path(__file__).parent.parent / "configs"
SCRIPTS = dict.fromkeys(["lisa_", "lora_", "full_"], "train_lisa")
SCRIPTS |= {
    "random_linear_": "train_random_linear",
    "recommended": "train_random_linear",
    "vlm_": "train_vlm_layerdecay",
}
RECIPES = sorted(path.name for path in CONFIGS.glob("*.yaml") if not path.name.endswith("_rules.yaml"))


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_parses_and_says_where_its_values_come_from(name, tmp_path):
    (script,) = [script for prefix, script in SCRIPTS.items() if name.startswith(prefix)]
    argv = ["--config", str(CONFIGS / name), "--output_dir", str(tmp_path)]
    if name in ("recommended.yaml", "vlm_recommended.yaml"):
        argv += ["--model_name_or_path", "any", "--dataset", "any"]
    args = parse_args(importlib.import_module(script).Arguments, argv)
    if script == "train_lisa":
        assert name.startswith(args.method)
    text = (CONFIGS / name).read_text()
    assert f"{script}.py --config configs/{name}" in text
    assert "# Ours" in text


@pytest.mark.parametrize(("name", "kind"), [("multi_gpu.yaml", "MULTI_GPU"), ("fsdp2.yaml", "FSDP")])
def test_accelerate_reads_its_config(name, kind):
    assert load_config_from_file(str(CONFIGS / "accelerate" / name)).distributed_type == kind


def test_slurm_script_is_valid_shell():
    subprocess.run(["bash", "-n", CONFIGS / "slurm.sbatch"], check=True)
