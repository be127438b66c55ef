"""Records are built once, and are complete or absent."""

import pickle
import shutil
import time
from pathlib import Path

import pytest
from runs import processes

from common.base import RunError, UsageError
from common.data import cache
from common.data.cache import cached_records

RECORDS = [b"one", b"", b"three"]


def build(append):
    for record in RECORDS:
        append(record)
    return {"note": 1}


def test_records_come_back_without_being_built_again(tmp_path):
    cached_records(str(tmp_path), "key", build)
    records = pickle.loads(pickle.dumps(cached_records(str(tmp_path), "key", None)))
    assert (list(records), records.info) == (RECORDS, {"note": 1})


def read_as_a_rank(folder, together):
    def build_slowly(append):
        with (folder / "builds").open("a") as log:
            log.write("built\n")
        time.sleep(0.5)
        return build(append)

    together.wait(60)
    assert list(cached_records(str(folder), "key", build_slowly)) == RECORDS


def test_several_processes_build_once(tmp_path):
    together = processes.Barrier(3)
    ranks = [processes.Process(target=read_as_a_rank, args=(tmp_path, together)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert (tmp_path / "builds").read_text() == "built\n"


def test_a_failed_or_damaged_build_is_done_again(tmp_path):
    def full_disk(append):
        append(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(RunError, match=r"No space left.*--cache_dir"):
        cached_records(str(tmp_path), "key", full_disk)
    assert list(cached_records(str(tmp_path), "key", build)) == RECORDS
    next(tmp_path.rglob("records.bin")).write_bytes(b"on")
    assert list(cached_records(str(tmp_path), "key", build)) == RECORDS


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Pass another --cache_dir"):
        cached_records(str(tmp_path / "file"), "key", build)


@pytest.mark.parametrize("module", ["read/readers.py", "text/chat.py", "vision/images.py"])
def test_records_are_built_again_after_a_change_to_the_reading_code(tmp_path, monkeypatch, module):
    code = shutil.copytree(Path(cache.__file__).parent, tmp_path / "code")
    monkeypatch.setattr(cache, "__file__", str(code / "cache.py"))
    cached_records(str(tmp_path), "key", build)
    assert cached_records(str(tmp_path), "key", lambda _: {"note": 2}).info == {"note": 1}
    (code / module).write_text((code / module).read_text() + "# edited\n")
    assert cached_records(str(tmp_path), "key", lambda _: {"note": 2}).info == {"note": 2}
