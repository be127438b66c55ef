"""The paths that only a GPU takes: its kernels, the loss scaler, device moves and NCCL."""

import pytest
import torch
from runs import ROOT, assert_same_weights, metrics, run_ranks, summary

from common.freezing.streaming import Streamer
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


@pytest.mark.parametrize(
    "waiting",
    [
        {"frozen_device": "cpu"},
        {"frozen_device": "cpu", "offload_active": False},
        {"frozen_device": "disk", "gradient_checkpointing": True, "offload_activations": True, "ema_decay": 0.5},
    ],
    ids=str,
)
def test_streamed_weights_train_as_resident_ones(flags, tmp_path, waiting):
    flags = flags | {"config": ROOT / "configs/recommended.yaml", "mixed_precision": "no", "frozen_dtype": "fp32"}
    resident = run_ranks("train_random_linear", 1, environment=ON_GPU, **flags, output_dir=tmp_path / "resident")
    streamed = run_ranks("train_random_linear", 1, environment=ON_GPU, **flags | waiting, output_dir=tmp_path / "out")
    assert_same_weights(resident, streamed, tolerance=1e-4)


def test_copies_stay_in_order_at_a_real_layer_size():
    """The GPU is kept busy, so that a buffer that is reused too early would be overwritten before it is read."""
    sources = {f"block{number}": torch.full((8192, 8192), float(number)) for number in range(6)}
    streamer = Streamer(torch.device("cuda", 0), [[name] for name in sources] + [[]], block_bytes=1 << 26)
    streamer.sources, work, ranges = sources, torch.ones(8192, 8192, device="cuda"), []
    for name in [*sources] * 3:
        weight = streamer.fetch(name)
        torch.mm(work, work)
        ranges.append(torch.stack(weight.aminmax()))
    assert torch.stack(ranges).tolist() == [[number, number] for number in range(6)] * 3
