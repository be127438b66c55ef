"""Real processes, joined over gloo, against one process at the same global batch."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf
from runs import (
    ROOT,
    Job,
    assert_same_run,
    assert_same_weights,
    free_port,
    metrics,
    needs_linux,
    run,
    run_ranks,
    saved_weights,
    summary,
    words,
)

from common import consolidate

# A larger epsilon keeps Adam from magnifying the rounding in sums that are taken in another order.
STEADY = {"adam_epsilon": 1e-4, "weight_decay": 0.1, "ema_decay": 0.7, "save_steps": 3, "save_total_limit": 0}
HALF = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
GENERATE = {"eval_generate": True, "max_new_tokens": 3}
CASES = {
    "lisa": ("train_lisa", "gpt2", {"lisa_step_interval": 2, "optimizer_state": "offload", **GENERATE}),
    "lisa_frozen": (
        "train_lisa",
        "llama",
        {"lisa_step_interval": 1, "freeze_embeddings": True, "gradient_checkpointing": True},
    ),
    "lora": ("train_lisa", "llama", {"method": "lora", "lora_r": 3}),
    "mixture": (
        "train_random_linear",
        "mixture",
        {"reshuffle_steps": 2, "max_instant_params": "30%", "churn_percent": 50},
    ),
    "chat": ("train_vlm_layerdecay", "llava", GENERATE),
    "chat_frozen": ("train_vlm_layerdecay", "llava", {"freeze_language": True}),
    "contrastive": ("train_vlm_layerdecay", "clip", {}),
    "sigmoid": ("train_vlm_layerdecay", "siglip", {}),
}


@pytest.fixture
def case(request, flags, vision_flags, model_folder):
    script, model, more = CASES[request.param]
    base = vision_flags(model) if "vlm" in script else flags | {"model_name_or_path": model_folder(model)}
    return script, base | STEADY | more


@pytest.fixture(scope="module")
def run_once(tmp_path_factory):
    """Replicas and shards are compared with the same run."""
    return functools.cache(lambda script, **flags: run(script, **flags, output_dir=tmp_path_factory.mktemp("one")))


def assert_close_runs(first, second):
    assert_same_weights(first, second, tolerance=2e-5)
    assert_same_weights(first / "ema", second / "ema", tolerance=2e-5)
    for one, other in zip(metrics(first, "step"), metrics(second, "step"), strict=True):
        assert one.get("active") == other.get("active")
        compared = [
            key for key in one if "eval" in key or key in ("loss", "grad_norm", "learning_rate", "active_params")
        ]
        assert {key: other[key] for key in compared} == pytest.approx({key: one[key] for key in compared}, rel=1e-3)
    assert summary(first)["train_tokens"] == summary(second)["train_tokens"]


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("case", CASES, indirect=True)
def test_two_ranks_equal_one_process(case, run_once, tmp_path, fsdp):
    script, flags = case
    one = run_once(script, **flags)
    two = run_ranks(script, **flags | HALF, fsdp=fsdp, output_dir=tmp_path / "two")
    assert_close_runs(one, two)
    assert summary(two)["num_processes"] == 2
    assert summary(two)["state_bytes"] <= (0.55 if fsdp else 1) * summary(one)["state_bytes"]
    (log,) = tmp_path.glob("two.*.1.log")
    assert all("[c10d]" in line for line in log.read_text().splitlines())  # torch names each address that fails

    # On one process, from what two wrote.
    assert_close_runs(
        one, run(script, **flags, resume_from_checkpoint=two / "checkpoint-3", output_dir=tmp_path / "on")
    )
    if fsdp:
        last = two / f"checkpoint-{flags['max_steps']}"
        consolidate.main([str(last)])
        auto = hf.AutoModel if "vlm" in script else hf.AutoModelForCausalLM
        torch.testing.assert_close(*(auto.from_pretrained(f).state_dict() for f in (last, two)), rtol=0, atol=0)


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("train_lisa", {"lisa_step_interval": 2, "bf16": True, "adam8bit": True, "optimizer_state": "keep"}),
        ("train_random_linear", {"reshuffle_steps": 2, "churn_percent": 50, "frozen_dtype": "bf16"}),
        ("train_vlm_layerdecay", {"fp16": True}),
    ],
)
def test_resume_is_exact(flags, vision_flags, model_folder, tmp_path, script, more, fsdp):
    base = vision_flags("dual_encoder") if "vlm" in script else flags | {"model_name_or_path": model_folder("wide")}
    flags = base | STEADY | more | {"fsdp": fsdp, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    whole = run_ranks(script, **flags, output_dir=tmp_path / "whole")
    resumed = run_ranks(script, **flags, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "resumed")
    assert_same_run(whole, resumed)
    if "bf16" in more:
        assert {tensor.dtype for tensor in saved_weights(whole).values()} == {torch.bfloat16}


@pytest.mark.parametrize("case", ["lisa"], indirect=True)
def test_three_sharded_ranks_resume_from_one_process(case, tmp_path):
    script, flags = case
    one = run(script, **flags | {"per_device_train_batch_size": 6}, output_dir=tmp_path / "one")
    resume = {"resume_from_checkpoint": one / "checkpoint-3", "output_dir": tmp_path / "three"}
    launcher = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    three = run_ranks(script, ranks=3, environment=launcher, **flags | HALF | resume)
    assert_close_runs(one, three)
    assert len(list(three.glob("checkpoint-8/training_state/*"))) == 3


def fail_on_the_second_rank():
    import train_lisa

    def out_of_memory(*args):
        raise torch.OutOfMemoryError("simulated")

    if os.environ["RANK"] == "1":
        train_lisa.reduce_gradients = out_of_memory


@needs_linux  # elsewhere gloo runs on libuv, and waits for a rank that has ended
def test_an_error_on_one_rank_ends_all(flags, tmp_path):
    job = Job("train_lisa", flags | {"output_dir": tmp_path / "out"}, ranks=2, prepare=fail_on_the_second_rank)
    assert job.wait(60) == [1, 1]
    assert "Out of memory" in job.output(1) and "Another rank ended" in job.output(0)


@needs_linux
def test_accelerate_launch_runs_two_ranks(flags, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / "configs/accelerate/fsdp2.yaml",
    ]
    launcher += ["--num_processes", "2", "--mixed_precision", "no", "--main_process_ip", "127.0.0.1"]
    launcher += ["--main_process_port", str(free_port())]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = words(flags | HALF | {"output_dir": tmp_path})
    result = subprocess.run(
        [*launcher, ROOT / "train_lisa.py", *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 sharded processes") == 1
