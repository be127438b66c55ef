"""Promises about saved state, and about processes that do not agree."""

import os

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import Job, assert_same_run, run

from common.args import TrainingArguments
from common.ema import Ema
from common.freezing import Weights


def test_ema_averages_parameters_and_uses_the_live_buffers():
    model = torch.nn.BatchNorm1d(3)
    args = TrainingArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu", ema_decay=0.75)
    weights = Weights(model, args, Accelerator(cpu=True), [])
    AcceleratorState._reset_state(True)
    ema = Ema(weights, ["weight"], args)
    weights.activate(["weight"])
    ema.catch_up()
    model(torch.full((2, 3), 10.0))
    weights.masters["weight"].fill_(5)
    ema.update(1)
    with ema.applied():
        assert model.weight.tolist() == [2, 2, 2] and model.running_mean.tolist() == [1, 1, 1]
    assert model.weight.tolist() == [5, 5, 5]


def test_a_damaged_random_state_file_is_named_and_passed_over(flags, tmp_path, refusal, capsys):
    flags = flags | {"save_steps": 3, "save_total_limit": 0}
    whole, out = (run("train_lisa", **flags, output_dir=tmp_path / name) for name in ("whole", "out"))
    (out / "checkpoint-8/random_states_0.pkl").write_bytes(b"cut short")
    (out / "summary.json").unlink()
    message = refusal("train_lisa", **flags, output_dir=out, resume_from_checkpoint=out / "checkpoint-8")
    assert "random_states_0.pkl is missing, cut short or changed" in message
    assert_same_run(whole, run("train_lisa", **flags, output_dir=out, resume_from_checkpoint="auto"))
    assert "checkpoint-6, after step 6" in capsys.readouterr().out


def draw_by_rank():
    import train_lisa

    train_lisa.draw_blocks = lambda blocks, period, args: [blocks[int(os.environ["RANK"])]]


def test_ranks_that_draw_differently_are_stopped(flags, tmp_path):
    job = Job("train_lisa", flags | {"output_dir": tmp_path / "out"}, ranks=2, prepare=draw_by_rank)
    assert job.wait() == [1, 1] and "chose different parameters" in job.output()


def enter_a_folder_of_its_own():
    folder = os.path.join(os.getcwd(), f"machine-{os.environ['RANK']}")
    os.mkdir(folder)
    os.chdir(folder)


def test_ranks_that_do_not_share_the_output_folder_are_stopped(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job("train_lisa", flags | {"output_dir": "out"}, ranks=2, prepare=enter_a_folder_of_its_own)
    assert job.wait()[1] == 2 and "is not the same folder on every machine" in job.output(1)
