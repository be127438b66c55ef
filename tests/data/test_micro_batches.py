"""--max_batch_tokens changes the micro-batches, and not the result."""

import random

import pytest
from runs import assert_same_weights, metrics, run, run_ranks
from tiny_models import CONFIGS

from benchmarks.paper_memory import plan
from common.data.micro_batches import fill_micro_batches
from common.model import TargetLoss

STEADY = {"adam_epsilon": 1e-4, "max_steps": 4, "per_device_train_batch_size": 1, "save_steps": 2}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_row_is_in_one_micro_batch_that_fits(ranks, padded):
    for seed in range(100):
        draw = random.Random(seed)
        lengths = {row: draw.randint(1, 60) for row in range(draw.randint(1, 30))}
        limit = draw.randint(30, 300)
        batches = fill_micro_batches(lengths, limit, ranks, padded)
        assert sorted(row for rows in batches for row in rows) == list(lengths)
        assert len(batches) % ranks == 0 and sum(not rows for rows in batches) < ranks
        for sizes in ([lengths[row] for row in rows] for rows in batches if len(rows) > 1):
            assert (len(sizes) * max(sizes) if padded else sum(sizes)) <= limit


def test_micro_batches_are_few_and_even():
    lengths = dict(enumerate([3, 3, 2, 2, 2, 6]))
    assert fill_micro_batches(lengths, 6, 1, padded=False) == [[5], [0, 1], [2, 3, 4]]
    assert [sum(map(lengths.get, rows)) for rows in fill_micro_batches(lengths, 99, 3, padded=False)] == [6, 7, 5]


@pytest.fixture(scope="module")
def row_by_row(flags, tmp_path_factory):
    return run(
        "train_lisa", **flags | STEADY, gradient_accumulation_steps=10, output_dir=tmp_path_factory.mktemp("one")
    )


def assert_close(first, second):
    assert_same_weights(first, second, tolerance=2e-5)
    assert [line["loss"] for line in metrics(second)] == pytest.approx([line["loss"] for line in metrics(first)], 1e-5)


def test_a_resumed_run_may_fill_its_micro_batches(flags, row_by_row, tmp_path, monkeypatch):
    call, tokens = TargetLoss.__call__, []

    def counted(self, batch, *more):
        tokens.extend([batch.tokens] if self.model.training else [])
        return call(self, batch, *more)

    monkeypatch.setattr(TargetLoss, "__call__", counted)
    more = {"gradient_accumulation_steps": 10, "resume_from_checkpoint": row_by_row / "checkpoint-2"}
    assert_close(row_by_row, run("train_lisa", **flags | STEADY | more, max_batch_tokens=100, output_dir=tmp_path))
    assert max(tokens) <= 100 and len(tokens) < 11 / 2


def test_sharded_ranks_agree_with_one_rank(flags, row_by_row, tmp_path):
    """The third step has one row, so one rank runs a filler."""
    more = {"gradient_accumulation_steps": 5, "max_batch_tokens": 60, "fsdp": True, "output_dir": tmp_path / "out"}
    assert_close(row_by_row, run_ranks("train_lisa", **flags | STEADY | more))


def test_the_plan_follows_the_limit():
    def activations(rows, accumulation, **more):
        flags = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation, "max_length": 64}
        planned = plan(CONFIGS["llama"](), flags | {"eval_dataset_size": 0, "max_steps": 1} | more)
        assert planned["activations_from"] == "fake tensors"
        return planned["phases"]["forward and backward"]

    one, two = activations(1, 8), activations(2, 4)
    assert activations(8, 1, max_batch_tokens=10) == one < activations(8, 1, max_batch_tokens=96) < two
    assert activations(1, 8, max_batch_tokens=128) == two


def test_images_are_not_split_by_tokens(vision_flags, refusal, tmp_path):
    flags = vision_flags("clip") | {"max_batch_tokens": 99, "output_dir": tmp_path}
    assert "--max_batch_tokens has no effect" in refusal("train_vlm_layerdecay", **flags)
