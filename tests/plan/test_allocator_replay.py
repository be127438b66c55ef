"""A plan that fits also lasts under the rules of CUDA's caching allocator."""

import pytest
from transformers import LlamaConfig

from benchmarks.plan_replay import MB, SETTINGS, Allocator, plan_and_record
from common.run.plan import hardware


def test_the_allocator_loses_a_split_block_unless_it_is_set_up():
    """A small tensor stays in the place of a large one, and then the large one is asked for again."""
    events = [(0, 1000 * MB), (0, -1000 * MB), (1, 30 * MB), (2, 500 * MB), (2, -500 * MB), (3, 1000 * MB)]
    assert not Allocator(1100 * MB).replay(events)
    assert all(Allocator(1100 * MB, **setting).replay(events) for setting in SETTINGS.values())
    assert not any(Allocator(1020 * MB, **setting).replay(events) for setting in SETTINGS.values())


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=str)
def test_only_a_limit_makes_the_allocator_free_its_cache(setting):
    events = [(0, 400 * MB), (1, 300 * MB), (0, -400 * MB), (2, 600 * MB)]
    limited, unlimited = Allocator(1000 * MB, **setting), Allocator(float("inf"), **setting)
    assert limited.replay(events) and unlimited.replay(events)
    assert (limited.most_reserved, unlimited.most_reserved) == (900 * MB, 1300 * MB)


@pytest.mark.parametrize(("setting", "limit"), list(zip(SETTINGS.values(), (1300, 1400), strict=True)), ids=str)
def test_streamed_steps_last_within_the_limit_that_they_were_fitted_to(tmp_path, monkeypatch, setting, limit):
    """Each limit, in MB, is about the least that the planner accepts."""
    monkeypatch.setitem(hardware._RESERVES, "gpu", (500e6, hardware.GPU_SLACK["expandable" in setting]))
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 16}
    LlamaConfig(**sizes, vocab_size=32000, dtype="bfloat16").save_pretrained(tmp_path)
    flags = [f"--max_memory={limit}MB", "--max_length=1024", "--per_device_train_batch_size=2", "--eval_dataset_size=0"]
    events = plan_and_record(tmp_path, [*flags, "--learning_rate=1e-4"], steps=2)
    assert Allocator(hardware.allocator_bytes(limit * 1e6), **setting).replay(events)
    assert not Allocator(400e6, **setting).replay(events)
