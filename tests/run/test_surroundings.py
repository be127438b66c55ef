"""The terminal, the output folder or a loader worker goes away during a run. A notebook, and trackers."""

import ctypes
import functools
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import time
import types
from pathlib import Path
from unittest.mock import Mock

import pytest
from accelerate import tracking
from runs import Job, needs_posix, summary, words
from test_faults import at_step

import train_lisa
from common.ema import Ema


@pytest.fixture
def job(flags, tmp_path):
    return flags | {"max_steps": 5, "save_steps": 2, "output_dir": tmp_path / "out"}


def in_step_3(action, *arguments):
    Ema.update = at_step(3, lambda: action(*arguments))


def hang_up():
    for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
        os.kill(pid, signal.SIGHUP)


def on_a_terminal_that_closes():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    in_step_3(hang_up)


@needs_posix
def test_sighup_saves_and_the_command_resumes_a_folder_named_like_a_flag(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags.yaml").write_text("output_dir: -out")
    flags = job | {"config": "flags.yaml", "output_dir": None, "dataloader_num_workers": 1}
    stopped = Job("train_lisa", flags, prepare=on_a_terminal_that_closes)
    assert stopped.wait() == [129] and (tmp_path / "-out/checkpoint-3").is_dir(), stopped.output()
    command = shlex.split(stopped.output().splitlines()[-1])
    train_lisa.main([*command[command.index("--config") :], "--dataloader_num_workers", "0"])
    assert (tmp_path / "-out/summary.json").exists()


def under_nohup_on_a_terminal():
    terminal, own_end = os.openpty()
    os.dup2(own_end, 1)
    os.dup2(own_end, 2)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_step_3(lambda: (os.close(terminal), hang_up()))


@needs_posix
def test_a_run_outlives_its_terminal(job):
    assert Job("train_lisa", job, prepare=under_nohup_on_a_terminal).wait() == [0]
    assert (job["output_dir"] / "summary.json").exists()


def make_read_only(folder):
    for path in (*folder.rglob("*"), folder):
        path.chmod(0o555)
    if os.getuid() == 0:  # give up root's right to write anywhere
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())


def kill_a_worker(folder):
    multiprocessing.active_children()[0].kill()
    time.sleep(5)


@needs_posix
@pytest.mark.parametrize(
    ("action", "more", "messages"),
    [
        (shutil.rmtree, {"report_to": "tensorboard"}, ["was deleted", "checkpoint-2, which is no longer there"]),
        (shutil.rmtree, {"logging_steps": 100}, ["was deleted"]),
        (make_read_only, {"report_to": "tensorboard"}, ["can no longer be written", "checkpoint-2."]),
        (kill_a_worker, {"dataloader_num_workers": 1}, ["--dataloader_num_workers", "checkpoint-2."]),
    ],
)
def test_the_cause_and_the_last_checkpoint_are_named(job, action, more, messages):
    failed = Job("train_lisa", job | more, prepare=functools.partial(in_step_3, action, job["output_dir"]))
    assert failed.wait() == [1] and "Traceback" not in failed.output(), failed.output()
    assert all(message in failed.output() for message in messages), failed.output()


def test_a_script_that_is_pasted_into_a_notebook_stops_and_resumes(job, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec(Path(train_lisa.__file__).read_text("utf-8").partition("if __name__")[0], vars(notebook))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Ema, "update", at_step(3, lambda: signal.raise_signal(signal.SIGINT)))
        notebook.main(words(job))
    exec(capsys.readouterr().out.partition("To resume:")[2].strip(), vars(notebook))
    assert summary(job["output_dir"])["steps"] == 5


@pytest.mark.parametrize("project", ["mine", ""])
def test_wandb_gets_the_project_of_its_variable(job, monkeypatch, project):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    monkeypatch.setattr(tracking, "_available_trackers", [tracking.LoggerType.WANDB])
    monkeypatch.setenv("WANDB_PROJECT", project)
    train_lisa.main(words(job | {"max_steps": 1, "report_to": "wandb"}))
    wandb.init.assert_called_once_with(project=project or "train_lisa")
