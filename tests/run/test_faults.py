"""Signals, kills, full disks and diverging runs leave the last checkpoint intact."""

import functools
import os
import pathlib
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from runs import (
    KILLED,
    KILLED_CODE,
    ROOT,
    Job,
    assert_same_run,
    metrics,
    needs_posix,
    run,
    run_ranks,
    saved_weights,
    words,
)

import train_lisa
from common.ema import Ema
from common.freezing import Weights
from common.model import TargetLoss
from common.run import output_dir
from common.run.launch import resume_command


@pytest.fixture(scope="module")
def job(flags, model_folder):
    more = {
        "lisa_step_interval": 2,
        "ema_decay": 0.5,
        "save_steps": 2,
        "eval_steps": 3,
        "resume_from_checkpoint": "auto",
    }
    return flags | more | {"model_name_or_path": model_folder("wide")}


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    return run("train_lisa", **job, output_dir=tmp_path_factory.mktemp("undisturbed"))


def at_step(step, action):
    update = Ema.update

    def update_and_act(ema, number):
        update(ema, number)
        if number == step:
            action()

    return update_and_act


def signal_in_step_3(number, rank="0"):
    if os.environ.get("RANK", "0") == rank:
        Ema.update = at_step(3, lambda: os.kill(os.getpid(), number))


@needs_posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_prints_a_command_that_resumes(job, undisturbed, tmp_path, number):
    stopped = Job(
        "train_lisa", job | {"output_dir": tmp_path / "out"}, prepare=functools.partial(signal_in_step_3, number)
    )
    assert stopped.wait() == [128 + number]
    assert (tmp_path / "out/checkpoint-3").is_dir()
    command = shlex.split(stopped.output().splitlines()[-1])
    train_lisa.main(command[command.index("--config") :])
    assert_same_run(undisturbed, tmp_path / "out")


@needs_posix
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(job, tmp_path):
    prepare = functools.partial(signal_in_step_3, signal.SIGTERM, rank="1")
    stopped = Job("train_lisa", job | {"output_dir": tmp_path / "out", "fsdp": True}, ranks=2, prepare=prepare)
    assert stopped.wait() == [143, 143]
    assert len(list(tmp_path.glob("out/checkpoint-3/training_state/*"))) == 2
    assert "torchrun --nproc_per_node 2" in stopped.output().splitlines()[-1]


SLOW_STEP = """
import os, signal, time
import train_lisa
from common.ema import Ema

update = Ema.update

def slow_update(ema, step):
    update(ema, step)
    if step == 3:
        os.killpg(0, signal.SIGINT)  # as Ctrl-C does
        time.sleep(6)

Ema.update = slow_update
train_lisa.main()
"""


@needs_posix
def test_accelerate_launch_waits_for_a_slow_step_after_ctrl_c(job, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_STEP)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes", "1"]
    command = [*launch, tmp_path / "slow.py", *words(job), "--output_dir", tmp_path / "out"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    stopped = subprocess.run(command, env=environment, start_new_session=True, capture_output=True, timeout=300)
    assert b"Stopped after step 3" in stopped.stdout, stopped.stderr
    assert (tmp_path / "out/checkpoint-3").is_dir()


PAUSING_LAUNCHER = """
import subprocess, sys  # accelerate launch
subprocess.run([sys.executable, "-c", sys.argv[1]])
"""
KILLED_WHILE_SAVING = """
import os, runpy, sys, time, types, psutil
sys.modules["common.base.errors"] = types.SimpleNamespace(**runpy.run_path("common/base/errors.py"))  # without torch
runpy.run_path("common/run/signals.py")["_pause_until_exit"](os.getppid())
time.sleep(0.2)
print(psutil.Process(os.getppid()).status(), flush=True)
os.kill(os.getpid(), 9)
"""


@needs_posix
def test_a_paused_launcher_ends_when_the_script_is_killed():
    command = [sys.executable, "-c", PAUSING_LAUNCHER, KILLED_WHILE_SAVING]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, timeout=30).stdout == b"stopped\n"


def test_the_resume_command_runs_an_example_as_a_module():
    from examples import train_dpo

    args = train_dpo.Arguments(model_name_or_path="m", dataset="d", output_dir="o")
    assert " -m examples.train_dpo --config " in resume_command(args, SimpleNamespace(num_processes=1))


def kill_before(method, target):
    original = getattr(pathlib.Path, method)

    def move(source, destination):
        if pathlib.Path(destination).as_posix().endswith(target):
            os.kill(os.getpid(), KILLED)
        return original(source, destination)

    setattr(pathlib.Path, method, move)


@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("replace", "out/run_config.yaml"),
        ("rename", "out/checkpoint-2"),
        ("rename", "out/checkpoint-6"),
        ("rename", "old-checkpoint-2"),
        ("replace", "out/ema/config.json"),
        ("replace", "out/config.json"),
        ("replace", "out/summary.json"),
    ],
)
def test_after_a_kill_the_same_command_gives_the_same_bits(job, undisturbed, tmp_path, method, target):
    job = job | {"output_dir": tmp_path / "out"}
    assert Job("train_lisa", job, prepare=functools.partial(kill_before, method, target)).wait() == [KILLED_CODE]
    out = run("train_lisa", **job)
    assert_same_run(undisturbed, out)
    assert sorted(os.listdir(out)) == sorted(os.listdir(undisturbed))


def fill_the_disk(step):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    Ema.update = at_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))


@needs_posix
def test_a_full_disk_leaves_the_last_checkpoint(job, undisturbed, tmp_path):
    job = job | {"output_dir": tmp_path / "out"}
    failed = Job("train_lisa", job | {"save_total_limit": 1}, prepare=functools.partial(fill_the_disk, 5))
    assert failed.wait() == [1]
    assert "disk is full" in failed.output() and "Traceback" not in failed.output()
    assert f"The last good checkpoint is {tmp_path}/out/checkpoint-4" in failed.output()
    assert not list(tmp_path.glob("out/.partial*"))
    assert_same_run(undisturbed, run("train_lisa", **job))


def spoil_loss(monkeypatch, step, spoil):
    call, calls = TargetLoss.__call__, []

    def spoiled(self, *args):
        calls.extend([1] if self.model.training else [])
        return spoil(call(self, *args)) if self.model.training and len(calls) == step else call(self, *args)

    monkeypatch.setattr(TargetLoss, "__call__", spoiled)


def with_infinite_gradient(loss):
    loss.register_hook(lambda gradient: gradient * torch.inf)
    return loss


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss * torch.nan, "loss is not finite at step 5"),
        (with_infinite_gradient, "gradient is not finite at step 5"),
        (lambda loss: torch.empty(1 << 60, dtype=torch.uint8), "Out of memory"),
    ],
)
def test_a_failed_step_names_the_cause_and_the_last_checkpoint(job, tmp_path, monkeypatch, refusal, spoil, message):
    spoil_loss(monkeypatch, 5, spoil)
    text = refusal("train_lisa", code=1, **job, output_dir=tmp_path)
    assert message in text and f"checkpoint is {tmp_path / 'checkpoint-4'}" in text


def test_a_step_that_fp16_skips_is_no_failure(job, tmp_path, monkeypatch):
    spoil_loss(monkeypatch, 6, with_infinite_gradient)
    out = run("train_lisa", **job | {"save_steps": 1}, fp16=True, save_total_limit=0, output_dir=tmp_path)
    assert metrics(out)[5]["grad_norm"] is None and metrics(out)[6]["grad_norm"] > 0
    scales = [torch.load(out / f"checkpoint-{step}/scaler.pt")["scale"] for step in (5, 6)]
    assert scales[1] == scales[0] / 2
    assert all(tensor.isfinite().all() for tensor in saved_weights(out).values())


@pytest.mark.parametrize("save_steps", [0, 2])
def test_non_finite_weights_are_never_saved(job, tmp_path, monkeypatch, refusal, save_steps):
    write_back = Weights.write_back

    def spoiled(weights, step):
        if step == 8:
            next(iter(weights.masters.values())).view(-1)[0] = torch.inf
        write_back(weights, step)

    monkeypatch.setattr(Weights, "write_back", spoiled)
    assert "nothing was saved" in refusal("train_lisa", code=1, **job | {"save_steps": save_steps}, output_dir=tmp_path)
    assert not (tmp_path / "checkpoint-8").exists() and not (tmp_path / "model.safetensors").exists()


def test_two_live_runs_cannot_share_a_folder(job, tmp_path):
    with output_dir.locked(tmp_path / "out"):
        second = Job("train_lisa", job | {"output_dir": tmp_path / "out"})
        assert second.wait() == [2] and "in use by a live run" in second.output()
    assert (run_ranks("train_lisa", ranks=1, **job, output_dir=tmp_path / "out") / "summary.json").exists()
