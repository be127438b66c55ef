"""The benchmarks' arithmetic and tables. Nothing here is timed."""

from argparse import Namespace

import peft
import pytest
import torch
import transformers
from runs import EVAL_ROWS, TRAIN_ROWS
from tiny_models import write_rows
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import tables
from benchmarks.contenders import parse_contender
from benchmarks.flops import Workload
from benchmarks.ledger import Ledger
from benchmarks.peer import _embedding_optimizer
from benchmarks.quality import load_task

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


def test_validation_rows_choose_the_trial_and_a_missing_clock_stays_blank():
    def run(name, rate, seed, validation, test, **more):
        key = {"name": name, "label": name, "steps": 2, "flags": {"learning_rate": rate}, "seed": seed}
        return key | {"validation_loss": validation, "test_loss": test} | more

    runs = [run("a", *values, train_seconds=7) for values in [(0.1, 0, 1, 3), (0.2, 0, 2, 0.5), (0.1, 1, 9, 4)]]
    results = tables.quality_results([*runs, run("b", 0.1, 0, 1, 5)])
    assert tables.quality_table(results).splitlines()[2:] == [
        "| a | 2 | 2 | 3.500 (3.000–4.000) | 7 |",
        "| b | 2 | 1 | 5.000 |  |",
    ]
    assert "| a | 2 | learning_rate=0.2 | 2.000 | 0.500 |" in tables.trials_table(results)


def test_loras_embeddings_train_at_their_own_rate_and_stay_tied():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG.to_dict() | {"tie_word_embeddings": True}))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    args = Namespace(learning_rate=0.1, embedding_lr_scale=0.5, embedding_optim="adafactor", adam_beta1=0.9)
    optimizer = _embedding_optimizer(args, model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.1)
    before = model.get_input_embeddings().weight.detach().clone()
    model(torch.arange(LENGTH)[None], labels=torch.arange(LENGTH)[None]).loss.backward()
    optimizer.step()
    change = model.merge_and_unload().lm_head.weight.detach() - before
    assert change.square().mean().sqrt().item() == pytest.approx(0.005, rel=0.1)


def test_a_run_is_finished_only_for_its_own_setup_and_flags(tmp_path):
    key = {"flags": parse_contender("lora16 lora_r=4").flags}
    ledger = Ledger(tmp_path / "runs.jsonl", {"model": "a"})
    ledger.add(key)
    assert ledger.find(key)
    assert not ledger.find({"flags": parse_contender("lora16").flags})
    assert not Ledger(ledger.path, {"model": "b"}).find(key)


def test_our_scripts_and_the_peers_get_the_same_rows_and_none_that_is_scored(model_folder, tmp_path):
    write_rows(tmp_path / "train.jsonl", TRAIN_ROWS)
    write_rows(tmp_path / "test.jsonl", EVAL_ROWS)
    sizes = {"steps": 3, "batch_size": 2, "eval_rows": 4, "answers": None}
    task = load_task(Namespace(model=model_folder("llama"), dataset=str(tmp_path), dataset_config=None, **sizes))
    questions = [row["question"] for row in TRAIN_ROWS]
    assert [row["prompt"] for row in task.rows] == questions[:6] and len(task.in_training_order(6, seed=0)) == 6
    assert [row["prompt"] for row in task.scored["validation_loss"]] == questions[-4:]
