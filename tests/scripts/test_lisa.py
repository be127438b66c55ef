import collections
import itertools
import json
import math

import pytest
import torch
import transformers as hf
from runs import EVAL_ROWS, TRAIN_ROWS, assert_same_run, assert_same_weights, metrics, run, saved_weights, summary
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import padded_batch, tiny_model, write_rows
from tiny_tokenizers import CHATML

from train_lisa import Arguments, draw_blocks

BLOCKS = [f"block {number}" for number in range(7)]


def arguments(**flags):
    return Arguments(model_name_or_path="tiny", dry_run=True, **flags)


def reference_training(model, active_by_step, state="reset", outside_scale=1.0):
    """LISA with stock parts: the model's own loss on all rows, and an AdamW of its own for each parameter."""
    optimizers, losses = {}, []
    for step, active in enumerate(active_by_step):
        model.zero_grad()
        trained = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and (".layers." not in name or name.startswith(tuple(f"{a}." for a in active)))
        }
        loss = model(**padded_batch(TRAIN_ROWS)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.5)
        if state == "reset":
            optimizers = {name: optimizers[name] for name in trained.keys() & optimizers.keys()}
        for name, parameter in trained.items():
            fresh = torch.optim.AdamW([parameter], weight_decay=0.1 if parameter.ndim > 1 else 0, eps=1e-5)
            optimizer = optimizers.setdefault(name, fresh)
            scale = 1 if ".layers." in name else outside_scale
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / len(active_by_step)) * scale
            optimizer.step()
        losses.append(loss.item())
    return losses


REFERENCE_FLAGS = {"per_device_train_batch_size": 21, "max_grad_norm": 0.5, "weight_decay": 0.1, "adam_epsilon": 1e-5}


@pytest.mark.parametrize("state", ["reset", "keep", "offload"])
def test_training_equals_lisa_from_stock_parts(flags, tmp_path, state):
    flags = flags | REFERENCE_FLAGS | {"max_steps": 12, "lisa_step_interval": 2, "embedding_lr_scale": 0.5}
    out = run("train_lisa", **flags, optimizer_state=state, output_dir=tmp_path)
    model = tiny_model("llama")
    losses = reference_training(model, [line["active"] for line in metrics(out)], state, outside_scale=0.5)
    assert [line["loss"] for line in metrics(out)] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(saved_weights(out), model.state_dict(), rtol=0, atol=2e-5)


def test_full_training_equals_stock_adamw(flags, tmp_path):
    out = run("train_lisa", **flags | REFERENCE_FLAGS, method="full", output_dir=tmp_path)
    model = tiny_model("llama")
    reference_training(model, [["model.layers"]] * 8)
    torch.testing.assert_close(saved_weights(out), model.state_dict(), rtol=0, atol=2e-5)


def test_lora_equals_peft_merged(flags, tmp_path):
    from peft import LoraConfig, get_peft_model

    flags = flags | REFERENCE_FLAGS | {"method": "lora", "lora_r": 4, "lora_alpha": 8}
    start = run("train_lisa", **flags | {"learning_rate": 0, "max_steps": 1}, output_dir=tmp_path / "start")
    out = run("train_lisa", **flags, output_dir=tmp_path / "out")
    model = get_peft_model(tiny_model("llama"), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    adapters = load_file(start / "checkpoint-1/training_state/rank-00000.safetensors")
    model.base_model.model.load_state_dict({k.removeprefix("master/"): v for k, v in adapters.items()}, strict=False)
    reference_training(model, [["base_model"]] * 8)
    torch.testing.assert_close(saved_weights(out), model.merge_and_unload().state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("gpt2", {}),
        ("gpt2", {"method": "lora", "lora_r": 4}),
        ("wide", {"frozen_dtype": "nf4"}),
        ("mixture", {"frozen_dtype": "int8"}),
        ("balanced_mixture", {"eval_generate": True, "max_new_tokens": 2}),
        ("soft_capped", {"frozen_dtype": "bf16"}),
        ("own_logits", {}),
    ],
)
def test_stock_transformers_computes_the_reported_loss(flags, model_folder, tmp_path, name, more):
    out = run("train_lisa", **flags | {"model_name_or_path": model_folder(name)} | more, output_dir=tmp_path)
    for folder in (out, out / "checkpoint-8"):
        model, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        model.router_aux_loss_coef = 0
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert model(**padded_batch(EVAL_ROWS)).loss.item() == pytest.approx(summary(out)["eval_loss"], abs=1e-4)
    assert summary(out)["eval_loss"] < summary(out)["eval_loss_before"]
    assert len({tensor.dtype for tensor in saved_weights(out).values()}) == 1
    assert hf.AutoTokenizer.from_pretrained(out).eos_token_id == 1


def test_exactly_the_logged_blocks_change(flags, model_folder, tmp_path):
    flags = flags | {"model_name_or_path": model_folder("gpt2"), "lisa_step_interval": 2, "weight_decay": 0.1}
    out = run("train_lisa", **flags, freeze_embeddings=True, save_steps=2, save_total_limit=0, output_dir=tmp_path)
    before = saved_weights(model_folder("gpt2"))
    for line in metrics(out)[1::2]:
        after = saved_weights(out / f"checkpoint-{line['step']}")
        changed = {name for name in after if not after[name].equal(before[name])}
        assert changed == {name for name in after if name.startswith(tuple(line["active"]))}
        assert line["active_params"] == sum(after[name].numel() for name in changed)
        before = after
    assert len({frozenset(line["active"]) for line in metrics(out)}) > 1


def test_optimizer_state_has_one_size_over_50_switches(flags, tmp_path):
    out = run("train_lisa", **flags | {"max_steps": 51}, lisa_step_interval=1, output_dir=tmp_path)
    (size,) = {line["optimizer_state_bytes"] for line in metrics(out)}
    assert size == pytest.approx(8 * metrics(out)[0]["active_params"], rel=0.01)
    assert summary(out)["coverage"] == 1


def test_accumulation_equals_one_large_batch(flags, tmp_path):
    flags = flags | {"lisa_step_interval": 2, "adam_epsilon": 1e-5}
    whole = run("train_lisa", **flags, output_dir=tmp_path / "whole")
    rows = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "per_device_eval_batch_size": 2}
    split = run("train_lisa", **flags | rows, gradient_checkpointing=True, output_dir=tmp_path / "split")
    assert_same_weights(whole, split, tolerance=1e-5)
    assert summary(split)["eval_loss"] == pytest.approx(summary(whole)["eval_loss"], abs=1e-5)


def test_uniform_draws_are_even_and_independent():
    draws = [draw_blocks(BLOCKS, period, arguments()) for period in range(3500)]
    assert all(len(set(draw)) == 2 for draw in draws)
    assert all(900 < count < 1100 for count in collections.Counter(itertools.chain(*draws)).values())
    repeats = sum(len(set(first) & set(second)) for first, second in itertools.pairwise(draws))
    assert repeats / len(draws) == pytest.approx(2 * 2 / 7, abs=0.05)


def test_shuffle_visits_every_block_in_each_cycle():
    draws = [draw_blocks(BLOCKS, period, arguments(sampler="shuffle", lisa_n_layers=3)) for period in range(12)]
    assert all(len(set(draw)) == 3 for draw in draws)
    assert all(set(itertools.chain(*draws[start : start + 3])) == set(BLOCKS) for start in range(0, 12, 3))
    assert draws[:3] != draws[3:6]


def test_generated_answers_are_scored_after_the_marker(flags, tmp_path, capsys):
    taught = [{"question": "a", "answer": "so #### 1,200"}, {"question": "bb", "answer": "Yes"}]
    references = [("a", "hence #### 1200"), ("bb", "Yes "), ("a", "so #### 7")]  # a row that trains is not scored
    asked = [{"question": question, "answer": answer} for question, answer in references]
    data = {
        "dataset": write_rows(tmp_path / "a.jsonl", taught),
        "eval_dataset": write_rows(tmp_path / "b.jsonl", asked),
    }
    flags = flags | data | {"max_steps": 60, "learning_rate": 2e-2, "max_new_tokens": 20, "report_to": "tensorboard"}
    out = run("train_lisa", **flags, eval_generate=True, output_dir=tmp_path / "out")
    answers = [json.loads(line) for line in (out / "generations/step-60.jsonl").read_bytes().splitlines()]
    assert [row["answer"] for row in answers] == ["so #### 1,200", "Yes", "so #### 1,200"]
    assert summary(out)["eval_exact_match"] == 2 / 3 and summary(out)["eval_exact_match_before"] == 0
    assert summary(out)["eval_perplexity"] == pytest.approx(math.exp(summary(out)["eval_loss"]))

    board = EventAccumulator(str(out / "runs/train_lisa")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([m["loss"] for m in metrics(out)])
    assert board.Scalars("train/coverage")[-1].value == summary(out)["coverage"]
    assert board.Tags()["images"] == ["train/which_layers_trained_when"]
    printed = capsys.readouterr()
    assert "Trains:" in printed.out and "\r" not in printed.out + printed.err
    assert "eval_exact_match | 0.666" in (out / "README.md").read_text("utf-8")


@pytest.mark.parametrize("more", [{}, {"method": "lora"}])
def test_layer_norms_are_those_of_the_export(flags, tmp_path, more):
    out = run("train_lisa", **flags | more, output_dir=tmp_path)
    start, end = saved_weights(flags["model_name_or_path"]), saved_weights(out)
    layers = json.loads((out / "layer_norms.jsonl").read_text().splitlines()[-1])["layers"]
    assert len(layers) == 4 + 3
    for layer, logged in layers.items():
        now, then = (torch.cat([w[name].flatten() for name in end if name.startswith(layer)]) for w in (end, start))
        assert logged == pytest.approx({"norm": now.norm().item(), "distance": (now - then).norm().item()}, rel=1e-4)


def test_the_export_stops_where_a_given_template_ends_a_turn(flags, tmp_path):
    out = run("train_lisa", **flags | {"max_steps": 1}, chat_template=CHATML, output_dir=tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    assert tokenizer.convert_ids_to_tokens(hf.GenerationConfig.from_pretrained(out).eos_token_id) == [
        "</s>",
        "<|im_end|>",
    ]
    assert tokenizer.chat_template == CHATML


def test_run_config_repeats_the_run(flags, tmp_path):
    first = run("train_lisa", **flags, sampler="shuffle", seed=3, overwrite_output_dir=True, output_dir=tmp_path / "a")
    second = run("train_lisa", config=first / "run_config.yaml", dataloader_num_workers=1, output_dir=tmp_path / "b")
    assert_same_run(first, second)
    assert "overwrite_output_dir: false" in (first / "run_config.yaml").read_text()
