"""The GPU check's own code, on a CPU, and the counts that stand in for timings."""

import subprocess
import sys

import torch
from runs import ROOT
from tiny_models import CONFIGS

from benchmarks import step_counts


def test_a_toy_run_passes_every_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--toy", "--minutes", "10", "--output_dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and "**0 failed, 0 skipped**" in report, report
    assert "Resident over Trainer's QLoRA" in report and "streaming" in report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "report.md"]


def test_rounding_to_bf16_moves_at_most_24_bytes_a_parameter():
    assert step_counts.count_rounding(torch.bfloat16)[1] <= 24


def test_only_a_streamed_step_uploads_the_weights():
    config = CONFIGS["llama"]()
    blocks = 2 * 4 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64)
    resident, streamed = (step_counts.count_step(config, 16, step_counts.SETTINGS[n]) for n in ("Resident", "Streamed"))
    assert resident["uploaded"] < blocks / 10 and streamed["uploaded"] > 1.5 * blocks
