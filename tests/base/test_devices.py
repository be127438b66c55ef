"""What a run makes of the cores and the GPU that it finds. GPUs are mocked."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from runs import ROOT, run
from tiny_models import CONFIGS

from common.args import TrainingArguments
from common.base import gpu as gpus
from common.base.console import quoted
from common.base.gpu import precision_hints
from common.run import threads


def with_gpu(monkeypatch, gpu):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation or gpu != "T4")


@pytest.mark.parametrize(
    ("gpu", "trained", "planned"), [("A100", "bf16", "bf16"), ("T4", "fp16", "fp16"), (None, "no", "bf16")]
)
@pytest.mark.parametrize("given", ["auto", None])
def test_auto_precision(monkeypatch, gpu, trained, planned, given):
    def chosen(**flags):
        return TrainingArguments(model_name_or_path="m", mixed_precision=given, **flags).mixed_precision

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # as `accelerate launch` sets it by default
    with_gpu(monkeypatch, gpu)
    assert (chosen(dataset="d", output_dir="o"), chosen(dry_run=True)) == (trained, planned)
    assert chosen(dry_run=True, dry_run_device="cpu") == "no"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert chosen(dataset="d", output_dir="o") == "no"


@pytest.mark.parametrize(("chip", "precision"), [("gfx1030", "fp16"), ("gfx906:xnack-", "fp16"), ("gfx1100", "bf16")])
def test_an_amd_gpu_gets_bf16_only_if_it_has_it(monkeypatch, chip, precision):
    with_gpu(monkeypatch, "AMD")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(gcnArchName=chip))
    assert gpus.best_precision() == precision


def test_an_intel_gpu_is_found(monkeypatch):
    with_gpu(monkeypatch, None)
    answers = {"is_available": True, "mem_get_info": (7, 12), "memory_reserved": 2, "is_bf16_supported": True}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.xpu, name, lambda answer=answer, **_: answer)
    assert (gpus.gpu_device().type, gpus.gpu_memory(), gpus.best_precision()) == ("xpu", (9, 12), "bf16")


@pytest.mark.parametrize(("free_ram", "usable"), [(20, 12), (5, 6)])
def test_a_macs_gpu_has_no_more_than_its_ram(monkeypatch, free_ram, usable):
    with_gpu(monkeypatch, None)
    for name, answer in {"is_available": True, "recommended_max_memory": 12, "driver_allocated_memory": 1}.items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer)
    monkeypatch.setattr(gpus.psutil, "virtual_memory", lambda: SimpleNamespace(available=free_ram))
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", (shares := []).append)
    gpus.limit_allocator(3)
    assert (gpus.gpu_memory(), shares, gpus.best_precision()) == ((usable, 12), [0.25], "bf16")
    assert gpus.gpu_shares_ram()


def test_a_run_on_the_cpu_beside_a_gpu_says_so_first(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpus, "gpu_module", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "shutil", SimpleNamespace(which=lambda tool: tool == "nvidia-smi"))
    run("train_lisa", **flags | {"max_steps": 1}, output_dir=tmp_path)
    notice, command, *_ = capsys.readouterr().out.splitlines()
    assert "is on the CPU" in notice and "NVIDIA" in notice and "--torch-backend auto torch==2." in command
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.unused_gpu_notice() is None
    monkeypatch.setattr(gpus, "gpu_module", lambda: torch.cuda)
    assert "ACCELERATE_USE_CPU" in gpus.unused_gpu_notice()


def test_quoted_words_come_through_this_systems_shell():
    words = ["my runs/a&b", "C:\\my runs\\", '{{ row["a b"] }}\\n', "it's", "", "a,b;c", "--flag"]
    command = quoted(sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip() == str(words)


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
    as_torchrun = "os.environ['OMP_NUM_THREADS'] = '1'" if os.name == "posix" else "pass"  # Windows would show that
    script.write_text(f"import os; {as_torchrun}; print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = environment | {name: os.environ[name] for name in ("SYSTEMROOT", "PATH") if name in os.environ}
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


def test_a_cpu_run_keeps_few_kernels_unless_told_otherwise(flags, tmp_path, monkeypatch):
    """With the default of 1,024, a run in bf16 grows by a tensor of logits for each new row length."""
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    run("train_lisa", **flags | {"max_steps": 1}, output_dir=tmp_path)
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("32", "7")
