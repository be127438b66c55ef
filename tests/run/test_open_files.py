"""Windows moves and deletes nothing that another program has open. Elsewhere, these tests refuse in its place."""

import contextlib
import errno
import os
import sys
from pathlib import Path

import pytest
from runs import assert_same_weights, run, summary

from common.base import files
from common.run import Checkpoints
from common.run.checkpoint import manifest


@pytest.fixture
def job(flags, tmp_path):
    return flags | {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, "output_dir": tmp_path / "out"}


@pytest.fixture
def held(monkeypatch):
    """Files that are open, by path. Waiting closes them all."""
    opened = {}

    def refusing(action):
        def call(path, *more, **options):
            if any(one.is_relative_to(place) for one in opened for place in (path, *more) if isinstance(place, Path)):
                raise PermissionError(errno.EACCES, "The file is in use", str(path))
            return action(path, *more, **options)

        return call

    def close_all(seconds=None):
        while opened:
            opened.popitem()[1].close()

    for name in () if sys.platform == "win32" else ("rename", "replace", "unlink"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    monkeypatch.setattr(files, "time", type("Time", (), {"sleep": close_all}))
    yield opened
    close_all()


def test_an_old_checkpoint_that_is_open_goes_at_a_later_save(job, held, monkeypatch, capsys):
    save, path, seen = Checkpoints.save, job["output_dir"] / "checkpoint-1/model.safetensors", []

    def save_and_look(checkpoints, step):
        save(checkpoints, step)
        seen.append([manifest.verified_manifest(one)["step"] for one in files.checkpoint_folders(job["output_dir"])])
        if step == 1:
            held[path] = path.open("rb")
        elif step == 2:
            held.pop(path).close()

    monkeypatch.setattr(Checkpoints, "save", save_and_look)
    run("train_lisa", **job)
    assert [path.name for path in job["output_dir"].glob("*checkpoint-*")] == ["checkpoint-3"]
    if "checkpoint-1 cannot be removed now" in capsys.readouterr().out:
        assert seen == [[1], [1, 2], [3]]
    else:  # Wine renames a folder that has open files, and those stay as scratch for the time
        assert seen == [[1], [2], [3]] and sys.platform == "win32"


def test_a_scanner_that_opens_each_new_file_delays_saves_and_no_more(job, held, tmp_path, monkeypatch):
    undisturbed, sync, scanned = run("train_lisa", **job | {"output_dir": tmp_path / "alone"}), files.sync_path, []

    def sync_and_scan(path):
        sync(path)
        if path.is_file() and path not in held:
            held[path] = path.open("rb")
            scanned.append(path.name)

    monkeypatch.setattr(files, "sync_path", sync_and_scan)
    assert_same_weights(undisturbed, run("train_lisa", **job))
    assert sorted(os.listdir(job["output_dir"])) == sorted(os.listdir(undisturbed))
    assert scanned.count("model.safetensors") == 4


def test_a_run_replaces_one_that_tensorboard_shows(job, held, monkeypatch):
    job |= {"report_to": "tensorboard", "max_steps": 1, "overwrite_output_dir": True}
    out = run("train_lisa", **job)
    with contextlib.ExitStack() as board:
        held.update({path: board.enter_context(path.open("rb")) for path in out.rglob("events.out.*")})
        monkeypatch.setattr(files, "_WAITS", [])
        assert held and summary(run("train_lisa", **job | {"max_steps": 2}))["steps"] == 2


def test_what_is_not_a_matter_of_open_files_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "time", None)
    monkeypatch.setattr(os, "access", lambda *_: False)

    def refuse():
        raise PermissionError(errno.EACCES, "Permission denied", str(tmp_path))

    with pytest.raises(PermissionError):
        files.patiently(refuse)
