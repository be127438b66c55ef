"""--replay_weight and --compare_with_base, against stock models."""

import io
import re

import pytest
import torch
import transformers as hf
from runs import (
    EVAL_ROWS,
    TRAIN_ROWS,
    assert_same_run,
    assert_same_weights,
    metrics,
    run,
    run_ranks,
    saved_weights,
    summary,
)
from tiny_models import padded_batch, tiny_model, write_rows
from tiny_tokenizers import CHATML, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from common import chat
from common.args import TrainingArguments
from common.model import replay
from common.model.samples import Writer
from common.optim.sampling import continue_prompts

SCRIPT = "train_random_linear"


@pytest.fixture(scope="module")
def job(flags):
    method = {"optim": "spectral", "max_instant_params": "40%linear", "reshuffle_steps": 1, "train_embeddings": True}
    lengths = {"max_steps": 4, "save_steps": 2, "save_total_limit": 0, "learning_rate": 1e-2}
    return flags | method | lengths | {"replay_weight": 2}


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    return run(SCRIPT, **job, output_dir=tmp_path_factory.mktemp("whole"))


def samples(folder):
    """Those that are held out, and those that are replayed."""
    rows = torch.load(min(folder.glob("checkpoint-*")) / "custom_checkpoint_0.pkl")["rows"]
    return rows[: replay.HELD_OUT], rows[replay.HELD_OUT :]


def divergences(model, base, row):
    """At each of a row's targets, with the tokens outside the base's top ones as one class."""
    at_targets = row["labels"][1:] != -100
    now, before = (one(row["input_ids"][None]).logits[0, :-1][at_targets].double().softmax(-1) for one in (model, base))
    top = before.topk(replay.TOP_TOKENS).indices
    now, before = (torch.cat([p.gather(1, top), 1 - p.gather(1, top).sum(1, True)], 1) for p in (now, before.detach()))
    return (before * (before / now).log()).sum(dim=1)


@pytest.mark.parametrize("name", ["llama", "convolutional"])  # the second takes no joined rows
def test_steps_follow_the_gradient_of_the_stock_loss_plus_the_divergence(flags, model_folder, tmp_path, name):
    rows = TRAIN_ROWS[:4]
    job = flags | {"model_name_or_path": model_folder(name), "dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    job |= {"method": "full", "max_steps": 3, "lr_scheduler_type": "constant", "max_grad_norm": 0, "adam_epsilon": 1e-3}
    out = run("train_lisa", **job | {"learning_rate": 1e-2}, replay_weight=30, output_dir=tmp_path / "out")

    model, base, batch = tiny_model(name), tiny_model(name), padded_batch(rows)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    for row, line in zip(samples(out)[1], metrics(out), strict=True):
        loss = model(**batch).loss + 30 * divergences(model, base, row).sum() / (batch["labels"] != -100).sum()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    exported = hf.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


def test_drift_is_the_exports_divergence_on_rows_that_never_train(whole):
    held_out, replayed = samples(whole)
    export, base = hf.AutoModelForCausalLM.from_pretrained(whole), tiny_model("llama")
    expected = torch.cat([divergences(export, base, row) for row in held_out]).mean().item()
    assert summary(whole)["drift"] == pytest.approx(expected, rel=1e-3)
    assert not {tuple(row["input_ids"][:9].tolist()) for row in held_out} & {
        tuple(row["input_ids"][:9].tolist()) for row in replayed
    }


def test_a_resume_is_exact(job, whole, tmp_path):
    assert_same_run(whole, run(SCRIPT, **job, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path))


def test_a_base_that_was_never_taught_its_template_resumes_exactly(job, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    tiny_tokenizer(CHATML).save_pretrained(tmp_path / "base")
    job = job | {"model_name_or_path": tmp_path / "base", "max_steps": 3}
    whole = run(SCRIPT, **job, output_dir=tmp_path / "whole")
    resumed = run(SCRIPT, **job, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path / "resumed")
    assert_same_run(whole, resumed)


@pytest.mark.parametrize(
    "layout",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "sampling_batch_size": 5},
        {"frozen_device": "disk", "gradient_checkpointing": True, "offload_activations": True, "max_chunk_tokens": 40},
        {"per_device_train_batch_size": 2, "fsdp": False},
        {"per_device_train_batch_size": 2, "fsdp": True},
    ],
    ids=["accumulated", "offloaded", "replicas", "shards"],
)
def test_the_result_is_the_same_however_a_step_is_split(job, whole, tmp_path, layout):
    out = (run_ranks if "fsdp" in layout else run)(SCRIPT, **job | layout, output_dir=tmp_path / "out")
    assert [line["loss"] for line in metrics(out)] == pytest.approx([line["loss"] for line in metrics(whole)], rel=1e-4)
    assert summary(out)["drift"] == pytest.approx(summary(whole)["drift"], rel=1e-2)


def test_a_sample_depends_on_its_seed_alone_and_follows_the_models_distribution():
    model, prompts = tiny_model("llama").eval(), [[0, 1, 30, 31, 32], [0, 40]]
    together = continue_prompts(model, prompts, 6, ["a", "b"])
    assert together == [continue_prompts(model, [one], 6, [seed])[0] for one, seed in zip(prompts, "ab", strict=True)]

    with torch.no_grad():
        model.lm_head.weight *= 8
        expected = model(torch.tensor(prompts[1:])).logits[0, -1].softmax(-1)
    drawn = torch.tensor(continue_prompts(model, prompts[1:] * 2000, 1, list(map(str, range(2000)))))
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=288) / 2000, expected, rtol=0, atol=0.03)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, model, tokenizer = tmp_path_factory.mktemp("chat"), tiny_model("llama"), tiny_tokenizer(CHATML)
    model.generation_config.eos_token_id = [1, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_chat_model_answers_questions_of_its_own_and_the_run_shows_answers_that_it_never_stores(
    job, chat_model, tmp_path, capsys, monkeypatch
):
    out = run(SCRIPT, **job | {"model_name_or_path": chat_model}, compare_with_base=True, output_dir=tmp_path)
    for row in samples(out)[1]:
        prompt = tiny_tokenizer().decode(row["input_ids"][row["labels"] == -100])
        assert prompt.endswith("<|im_end|>\n<|im_start|>assistant\n")

    printed, scores = capsys.readouterr().out, summary(out)
    assert f"{scores['eval_loss_before']:.3f} before, {scores['eval_loss']:.3f} after" in printed
    assert f"Drift: {scores['drift']:.2f}" in printed and printed.endswith(f"python -m common.chat {out}\n")
    assert len(re.findall(r"^> .*\n  before: .*\n  after: ", printed, re.MULTILINE)) == 3
    assert "> What is the capital of France?\n" in printed
    assert not [path for path in out.rglob("*") if path.is_file() and b"France" in path.read_bytes()]

    question = "What is the capital of France?"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{question}\n\n{question}\n"))
    chat.main([str(out), "--max_new_tokens", "40"])
    first, afresh = capsys.readouterr().out.partition("chat.\n> ")[2].removesuffix("> ").split("\n> > ")
    assert " ".join(first.split())[:10] in printed.rpartition("  after: ")[2] and afresh == f"{first}\n"


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_run_that_saves_memory_is_asked_no_long_prompt(flags, tmp_path, capsys, recomputes):
    model = tiny_model("llama")
    model.config.max_position_embeddings = 1024
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    rows = write_rows(tmp_path / "eval.jsonl", [{"question": "1+" * 300 + "7", "answer": "307"}, *EVAL_ROWS])
    flags = flags | {"model_name_or_path": tmp_path / "base", "eval_dataset": rows, "max_length": 700, "max_steps": 1}
    run(SCRIPT, **flags, compare_with_base=True, gradient_checkpointing=recomputes, output_dir=tmp_path / "out")
    asked = re.findall(r"^> (.*)\n  before: ", capsys.readouterr().out, re.MULTILINE)
    assert asked[0].endswith(EVAL_ROWS[0]["question"] if recomputes else "1+1+7") and len(asked) == 3


@pytest.mark.parametrize("positions", [256, 40])
def test_a_long_system_prompt_gives_way_and_a_model_too_short_for_chats_writes_text(tmp_path, positions):
    system = "{% if messages[0].role != 'system' %}<|im_start|>system\n{{ 'Be good. ' * 40 }}<|im_end|>\n{% endif %}"
    tokenizer, model = tiny_tokenizer(system + CHATML), tiny_model("llama")
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    model.config.max_position_embeddings, model.generation_config.eos_token_id = positions, [1, 3]
    writer = Writer(model, TrainingArguments(model_name_or_path=str(tmp_path), dataset="demo", output_dir="out"))
    (sample,) = writer.samples(["seed"])
    assert len(sample.ids) <= positions and bool(writer.template) == (positions == 256)
    assert tokenizer.decode(sample.ids).startswith("<|im_start|>system\nYou are a" if writer.template else "<s>")


@pytest.mark.parametrize(
    ("row", "start"),
    [
        ({"prompt": "Why so?"}, "<|im_start|>user\nWhy so?<|im_end|>\n<|im_start|>assistant\n"),
        (
            {"prompt": "Why so?", "response": "Never used"},
            "<|im_start|>user\nWhy so?<|im_end|>\n<|im_start|>assistant\n",
        ),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ({"text": "Keep this."}, "<s>Keep this.</s>"),
    ],
)
def test_the_users_rows_take_the_place_of_samples(job, chat_model, tmp_path, row, start):
    flags = job | {"model_name_or_path": chat_model, "max_steps": 1, "prompt_column": "question"}
    out = run(SCRIPT, **flags, replay_dataset=write_rows(tmp_path / "keep.jsonl", [row]), output_dir=tmp_path / "out")
    (replayed,) = samples(out)[1]
    text = tiny_tokenizer().decode(replayed["input_ids"])
    assert text.startswith(start) and "Never used" not in text


def test_without_a_weight_nothing_is_replayed_but_drift_can_be_measured(job, whole, tmp_path, refusal):
    job = job | {"replay_weight": 0}
    plain = run(SCRIPT, **job, output_dir=tmp_path / "plain")
    compared = run(SCRIPT, **job, compare_with_base=True, output_dir=tmp_path / "compared")
    assert_same_weights(plain, compared)
    assert "drift" not in summary(plain) and summary(compared)["drift"] > summary(whole)["drift"]
    assert not saved_weights(plain)["lm_head.weight"].equal(saved_weights(whole)["lm_head.weight"])
    assert "without --replay_weight" in refusal(SCRIPT, **job, replay_dataset="demo", output_dir=tmp_path)


def test_a_fork_without_the_lines_says_that_it_does_not_replay(job, tmp_path, capsys):
    run("examples.train_distill", **job | {"max_steps": 1}, teacher=job["model_name_or_path"], output_dir=tmp_path)
    assert "does not replay" in capsys.readouterr().out


def test_sampling_never_multiplies_by_a_head_for_each_row():
    """In bf16 on a CPU, such a product copies the head as many times."""
    model, products = tiny_model("llama").requires_grad_(False), []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
                products.append((op, result.shape[-1]))
            return result

    with Products():
        continue_prompts(model, [[5, 6, 7]] * 4, 1, list("abcd"))
    assert {op for op, width in products if width == model.config.vocab_size} == {torch.ops.aten.mm.default}
