"""The benchmarks' arithmetic and tables. Nothing here is timed."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import tables
from benchmarks.contenders import parse_contender
from benchmarks.flops import Workload
from benchmarks.launch import training_flags
from benchmarks.ledger import Ledger
from benchmarks.ranks import bytes_a_step

LENGTH = 6
CONFIG = transformers.LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2
)


@pytest.mark.parametrize(
    ("active", "trains_embeddings"),
    [(None, True), (["model.layers.1"], True), (["model.layers.1"], False), (["model.layers.2"], False)],
)
def test_useful_flops_are_the_linear_layers_flops_that_torch_counts(active, trains_embeddings):
    model = transformers.LlamaForCausalLM(CONFIG).requires_grad_(trains_embeddings)
    for index, block in enumerate(model.model.layers):
        block.requires_grad_(active is None or f"model.layers.{index}" in active)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(LENGTH)[None]).logits.sum().backward()
    workload = Workload.of(CONFIG, [{"input_ids": [1] * LENGTH, "labels": [1] * LENGTH}])
    assert (workload.tokens, workload.targets, workload.attended_pairs) == (6, 5, 21)
    workload.targets, workload.attended_pairs = LENGTH, 0
    assert workload.useful_flops(active, trains_embeddings) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_speed_table_has_medians_ranges_and_ratios():
    def run(name, seconds, mib):
        common = {"flags": {}, "ours": True, "train_tokens": 1200, "useful_flops": 600, "steps": []}
        return common | {"name": name, "label": name, "train_seconds": seconds, "peak_memory_bytes": mib * 2**20}

    results = tables.speed_results([run("peer", 12, 40), run("a", 4, 9), run("a", 6, 10), run("a", 10, 8)], 200)
    assert tables.speed_table(results, reference="a").splitlines()[2:] == [
        "| a | 200 (120–300) | 3 | 50% | 10 | 1.00× | 1.00× |",
        "| peer | 100 | 1 | 25% | 40 | 2.00× | 0.25× |",
    ]


def test_validation_rows_choose_the_rate_and_a_peer_gets_its_fastest_layout():
    common = {"name": "trainer_lora", "flags": {}, "steps": 2}
    common |= {"train_tokens": 100, "train_seconds": 7, "peak_memory_bytes": 1}
    runs = [
        common | dict(zip(("learning_rate", "seed", "validation_loss", "test_loss"), values, strict=True))
        for values in [(0.1, 0, 1.0, 3.0), (0.2, 0, 2.0, 0.5), (0.1, 1, 9.0, 4.0)]
    ]
    (result,) = tables.quality_results(runs)
    assert (result["learning_rate"], result["test_loss"], result["seconds"]) == (0.1, 3.5, 7)
    speeds = [{"flags": {}, "tokens_per_second": rate} for rate in (10, 20)]
    assert "| 5 (tokens ÷ tokens/s) |" in tables.quality_table(tables.quality_results(runs, speeds))


def test_a_run_is_finished_only_for_its_own_setup_and_flags(tmp_path):
    key = {"flags": parse_contender("lisa lisa_n_layers=4").flags}
    ledger = Ledger(tmp_path / "runs.jsonl", {"model": "a"})
    ledger.add(key)
    assert ledger.find(key)
    assert not ledger.find({"flags": parse_contender("lisa").flags})
    assert not Ledger(ledger.path, {"model": "b"}).find(key)


def test_a_recipe_keeps_its_one_row_a_batch(tmp_path):
    layouts = []
    for rows in (1, 4):
        (tmp_path / "lisa_mine.yaml").write_text(f"per_device_train_batch_size: {rows}\n")
        flags = training_flags(parse_contender(str(tmp_path / "lisa_mine.yaml")), {}, 8, tmp_path)
        layouts.append((flags["per_device_train_batch_size"], flags["gradient_accumulation_steps"]))
    assert layouts == [(1, 8), (8, 1)]


def test_bytes_a_step_leave_out_start_up():
    totals = [
        {"broadcast": 99, "all-reduce": 8},
        {"broadcast": 99, "all-reduce": 16},
        {"broadcast": 99, "all-reduce": 28},
    ]
    assert bytes_a_step(totals) == {"all-reduce": 10}
