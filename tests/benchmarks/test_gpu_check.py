"""The GPU check's own code, on the emulator."""

import sys

import pytest
import torch
from emulator import on_emulator
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu_check.__main__ import main
from common.freezing.storage import round_into


def _toy_check(folder):
    sys.argv[1:] = ["--toy", "--minutes", "20", "--output_dir", str(folder)]
    with pytest.raises(SystemExit) as end:
        main()
    return end.value.code


def test_a_toy_run_passes_every_part(tmp_path):
    exit_code = on_emulator(_toy_check, tmp_path)
    report = (tmp_path / "report.md").read_text("utf-8")
    assert exit_code == 0 and "**0 failed, 0 skipped**" in report, report
    assert "| Emulated, " in report and "Resident over Trainer's QLoRA" in report and "--frozen_device cpu" in report
    assert "\n| int8 | " in report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "report.md"]


def test_rounding_to_bf16_moves_at_most_24_bytes_a_parameter():
    moved = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            read = args[1:] if op is torch.ops.aten.copy_.default else args
            moved.extend(one.nbytes for one in (*read, result) if torch.is_tensor(one) and not op.is_view)
            return result

    target, source = torch.empty(4096, dtype=torch.bfloat16), torch.randn(4096)
    with Count():
        round_into(target, source, "seed")
    assert 6 * 4096 <= sum(moved) <= 24 * 4096
