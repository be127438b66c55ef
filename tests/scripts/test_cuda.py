"""The paths that only a GPU takes: its kernels, the loss scaler, device moves and NCCL.

They run on a GPU where there is one, and otherwise on the emulator.
"""

import pytest
import torch
from emulator import count_steps, on_emulator, run_emulated
from runs import ROOT, assert_same_weights, metrics, run, run_ranks, summary

from common.freezing.copies import Copier
from common.freezing.streaming import Streamer
from common.model import attention

ON_GPU = {"ACCELERATE_USE_CPU": "false", "NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}  # as RTX 40 cards need
STEADY = {"lisa_step_interval": 2, "adam_epsilon": 1e-4, "ema_decay": 0.5}


def run_on_gpu(script, **flags):
    if torch.cuda.is_available():
        return run_ranks(script, 1, environment=ON_GPU, **flags)
    return run_emulated(script, **flags)


def _varlen_works():
    return attention._varlen_works(torch.device("cuda", 0), torch.bfloat16, 64)


def test_variable_length_attention_matches_row_by_row():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernel needs Ampere or newer")
    assert _varlen_works() if torch.cuda.is_available() else on_emulator(_varlen_works)


@pytest.mark.parametrize(
    "more",
    [
        {"mixed_precision": "no"},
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
    on_cpu = run("train_lisa", **flags | more | {"ema_device": "cpu"}, output_dir=tmp_path / "cpu")
    on_gpu = run_on_gpu("train_lisa", **flags | more, output_dir=tmp_path / "gpu")
    resume = {"resume_from_checkpoint": on_gpu / "checkpoint-5", "output_dir": tmp_path / "resumed"}
    resumed = run_on_gpu("train_lisa", **flags | more | resume)
    for folder in (on_gpu, resumed):
        assert summary(folder)["eval_loss"] == pytest.approx(summary(on_cpu)["eval_loss"], abs=0.03)
    assert len({line["optimizer_state_bytes"] for line in metrics(on_gpu) if line["grad_norm"]}) == 1


@pytest.mark.parametrize("model", ["llava", "clip"])
def test_the_vision_script_trains_on_a_gpu_as_on_the_cpu(vision_flags, tmp_path, model):
    flags = vision_flags(model) | {"max_steps": 3, "adam_epsilon": 1e-4, "mixed_precision": "no"}
    on_cpu = run("train_vlm_layerdecay", **flags, output_dir=tmp_path / "cpu")
    assert_same_weights(on_cpu, run_on_gpu("train_vlm_layerdecay", **flags, output_dir=tmp_path / "gpu"), 1e-4)


def test_only_a_streamed_step_uploads_the_weights(flags, tmp_path):
    flags = flags | {"max_steps": 2, "mixed_precision": "bf16", "freeze_embeddings": True}
    resident, streamed = (
        count_steps("train_lisa", **flags | more, output_dir=tmp_path / str(len(more)))[0]
        for more in ({}, {"frozen_device": "cpu"})
    )
    frozen_blocks = 2 * 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64)
    uploaded = [counts["up async bytes"] + counts["up blocking bytes"] for counts in (resident, streamed)]
    assert uploaded[0] < frozen_blocks / 10 and uploaded[1] > 1.5 * frozen_blocks


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_gpus_over_nccl_equal_one(flags, tmp_path, fsdp):
    one = run_on_gpu("train_lisa", **flags | STEADY, output_dir=tmp_path / "one")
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
    resident = run_on_gpu("train_random_linear", **flags, output_dir=tmp_path / "resident")
    streamed = run_on_gpu("train_random_linear", **flags | waiting, output_dir=tmp_path / "out")
    assert_same_weights(resident, streamed, tolerance=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
def test_copies_stay_in_order_at_a_real_layer_size():
    """The GPU is kept busy, so that a buffer that is reused too early would be overwritten before it is read."""
    sources = {f"block{number}": torch.full((8192, 8192), float(number)) for number in range(6)}
    streamer = Streamer(Copier(torch.device("cuda", 0)), [[name] for name in sources] + [[]])
    streamer.sources, work, ranges = sources, torch.ones(8192, 8192, device="cuda"), []
    for name in [*sources] * 3:
        weight = streamer.fetch(name)
        torch.mm(work, work)
        ranges.append(torch.stack(weight.aminmax()))
    assert torch.stack(ranges).tolist() == [[number, number] for number in range(6)] * 3
