"""The paths that only a GPU takes: its kernels, the loss scaler, device moves and NCCL."""

import pytest
import torch
from runs import assert_same_weights, metrics, run_ranks, summary

from common.model import attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = {"ACCELERATE_USE_CPU": "false", "NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}  # as RTX 40 cards need
STEADY = {"lisa_step_interval": 2, "adam_epsilon": 1e-4, "ema_decay": 0.5}


def test_variable_length_attention_matches_row_by_row():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernel needs Ampere or newer")
    assert attention._varlen_works(torch.device("cuda", 0), torch.bfloat16, 64)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"bf16": True, "gradient_checkpointing": True},
        {"fp16": True},
        {"bf16": True, "frozen_dtype": "int8", "adam8bit": True},
        {"bf16": True, "frozen_dtype": "nf4", "optimizer_state": "offload"},
        {"bf16": True, "secondary_device": "cpu", "ema_device": "cuda", "flush_allocator": True},
    ],
    ids=str,
)
def test_a_gpu_trains_and_resumes_as_the_cpu_does(flags, tmp_path, more):
    flags = flags | STEADY | {"save_steps": 5}
    on_cpu = run_ranks("train_lisa", 1, **flags | more | {"ema_device": "cpu"}, output_dir=tmp_path / "cpu")
    on_gpu = run_ranks("train_lisa", 1, environment=ON_GPU, **flags | more, output_dir=tmp_path / "gpu")
    resume = {"resume_from_checkpoint": on_gpu / "checkpoint-5", "output_dir": tmp_path / "resumed"}
    resumed = run_ranks("train_lisa", 1, environment=ON_GPU, **flags | more | resume)
    for folder in (on_gpu, resumed):
        assert summary(folder)["eval_loss"] == pytest.approx(summary(on_cpu)["eval_loss"], abs=0.03)
    assert len({line["optimizer_state_bytes"] for line in metrics(on_gpu) if line["grad_norm"]}) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_gpus_over_nccl_equal_one(flags, tmp_path, fsdp):
    one = run_ranks("train_lisa", 1, environment=ON_GPU, **flags | STEADY, output_dir=tmp_path / "one")
    halves = flags | STEADY | {"per_device_train_batch_size": 2, "fsdp": fsdp, "output_dir": tmp_path / "two"}
    assert_same_weights(one, run_ranks("train_lisa", 2, environment=ON_GPU, **halves), tolerance=1e-4)
