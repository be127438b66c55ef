"""What a run makes of the cores and the GPU that it finds. GPUs are mocked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import ROOT
from tiny_models import CONFIGS

from common.args import TrainingArguments
from common.base.devices import precision_hints
from common.run import threads


def with_gpu(monkeypatch, gpu):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation or gpu != "T4")


@pytest.mark.parametrize(
    ("gpu", "run", "planned"), [("A100", "bf16", "bf16"), ("T4", "fp16", "fp16"), (None, "no", "bf16")]
)
@pytest.mark.parametrize("given", ["auto", None])
def test_auto_precision(monkeypatch, gpu, run, planned, given):
    def chosen(**flags):
        return TrainingArguments(model_name_or_path="m", mixed_precision=given, **flags).mixed_precision

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # as `accelerate launch` sets it by default
    with_gpu(monkeypatch, gpu)
    assert (chosen(dataset="d", output_dir="o"), chosen(dry_run=True)) == (run, planned)
    assert chosen(dry_run=True, dry_run_device="cpu") == "no"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert chosen(dataset="d", output_dir="o") == "no"


def test_a_stored_run_resumes_on_a_gpu_in_the_precision_that_it_had(monkeypatch):
    with_gpu(monkeypatch, "A100")
    checkpoint = str(Path(__file__).parents[1] / "released/ce89a4c/runs/packed/checkpoint-3")
    args = TrainingArguments(model_name_or_path="m", dataset="d", output_dir="o", resume_from_checkpoint=checkpoint)
    assert args.mixed_precision == "no"


@pytest.mark.parametrize(("gpu", "slow"), [("A100", ["no"]), ("T4", ["no", "bf16"])])
def test_slow_precisions_get_a_hint(monkeypatch, gpu, slow):
    with_gpu(monkeypatch, gpu)
    assert [kind for kind in ("no", "bf16", "fp16") if precision_hints(kind, torch.device("cuda"))] == slow
    assert not precision_hints("no", torch.device("cpu"))


@pytest.mark.parametrize(
    ("launcher", "flags", "environment", "expected"),
    [
        ("accelerate", ["launch"], {}, [4]),
        ("torchrun", [], {}, [4]),
        ("accelerate", ["launch", "--num_cpu_threads_per_process", "1"], {}, []),
        ("torchrun", [], {"OMP_NUM_THREADS": "1"}, []),
        ("shell", [], {}, []),
    ],
)
def test_cores_are_shared_unless_the_user_set_a_number(
    tmp_path_factory, monkeypatch, launcher, flags, environment, expected
):
    script = tmp_path_factory.mktemp("bin") / launcher
    script.write_text("import os; os.environ['OMP_NUM_THREADS'] = '1'; print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script, *flags], env=environment, cwd=ROOT, **pipes) as parent:
        parent.stdout.readline()
        counts = []
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
        monkeypatch.setattr(os, "getppid", lambda: parent.pid)
        monkeypatch.setattr(threads, "_cores", lambda: 8)
        monkeypatch.setattr(torch, "set_num_threads", counts.append)
        threads.use_cores()
        parent.communicate(b"\n")
    assert counts == expected


def test_what_cannot_work_on_a_gpu_is_refused_in_the_plan(tmp_path, refusal):
    config = CONFIGS["llama"]()
    config.vocab_size = 2**31 // config.hidden_size
    config.save_pretrained(tmp_path)
    plan = {"model_name_or_path": tmp_path, "dry_run": True, "max_length": 8}
    assert "embed_tokens.weight has 2,147,483,648 elements" in refusal("train_lisa", **plan, optim="adamw_8bit")
    assert "is one GPU" in refusal("train_lisa", **plan, secondary_device="cuda:1", dry_run_processes=2)
