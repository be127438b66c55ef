"""--add_tokens, a template's end token, and LoRA's adapter beside the merged model."""

import json
import shutil

import peft
import pytest
import torch
from emulator import run_emulated
from runs import assert_same_run, assert_same_weights, run, run_ranks, saved_weights, summary
from safetensors.torch import load_file
from tiny_models import SIZES, padded_batch, write_rows
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma4TextConfig, GenerationConfig

TOKENS = [f"<t{number}>" for number in range(14)]  # the model has 12 spare rows, so it must grow by 2
FIRST = len(tiny_tokenizer())
TABLES = ["model.embed_tokens.weight", "lm_head.weight"]
ROWS = [{"question": f"{token}?", "answer": f"a{token}"} for token in TOKENS]


@pytest.fixture(scope="module")
def adding(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "tokens.json").write_text(json.dumps({"add_tokens": TOKENS}))
    rows = write_rows(folder / "rows.jsonl", ROWS)
    more = {"dataset": rows, "eval_dataset": rows, "config": folder / "tokens.json", "weight_decay": 0.1}
    return flags | more | {"max_steps": 5}


@pytest.fixture(scope="module")
def start(adding, tmp_path_factory):
    return run("train_lisa", **adding | {"learning_rate": 0, "max_steps": 1}, output_dir=tmp_path_factory.mktemp("0"))


def stock_loss(model, tokenizer):
    total = count = 0
    for row in ROWS:
        prompt, answer = tokenizer(row["question"] + "\n").input_ids, [*tokenizer(row["answer"]).input_ids[1:], 1]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


def test_a_token_starts_at_the_mean_of_its_pieces(flags, start):
    base, grown = saved_weights(flags["model_name_or_path"]), saved_weights(start)
    assert AutoTokenizer.from_pretrained(start).encode("<t13>", add_special_tokens=False) == [FIRST + 13]
    for name in TABLES:
        means = [base[name][tiny_tokenizer().encode(token, add_special_tokens=False)].mean(0) for token in TOKENS]
        torch.testing.assert_close(grown[name], torch.cat([base[name][:FIRST], torch.stack(means)]))


@pytest.mark.parametrize(
    ("script", "method"),
    [
        ("train_lisa", {"freeze_embeddings": True, "ema_decay": 0.5}),
        ("train_lisa", {"method": "lora", "lora_r": 2}),
        ("train_random_linear", {"optim": "adafactor", "frozen_device": "disk"}),
    ],
    ids=str,
)
def test_only_the_new_rows_of_frozen_embeddings_train(adding, start, tmp_path, script, method):
    flags = adding | method | {"save_steps": 3}
    out = run(script, **flags, output_dir=tmp_path / "whole")
    for name in TABLES:
        moved = (saved_weights(out)[name] != saved_weights(start)[name]).any(dim=1)
        assert moved.tolist() == [False] * FIRST + [True] * len(TOKENS)
    stock = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert stock_loss(*stock) == pytest.approx(summary(out)["eval_loss"], abs=1e-5)
    resumed = run(script, **flags, resume_from_checkpoint=out / "checkpoint-3", output_dir=tmp_path / "resumed")
    assert_same_run(out, resumed)


def test_shards_keep_the_same_rows_and_the_adapter_carries_them(adding, tmp_path):
    flags = adding | {"method": "lora", "lora_r": 2, "adam_epsilon": 1e-4}
    one = run("train_lisa", **flags, output_dir=tmp_path / "one")
    two = run_ranks("train_lisa", **flags | {"per_device_train_batch_size": 2}, fsdp=True, output_dir=tmp_path / "two")
    assert_same_weights(one, two, 2e-5)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(two / "adapter")
    assert stock_loss(adapted, AutoTokenizer.from_pretrained(two)) == pytest.approx(summary(two)["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("optim", ["adamw", "adafactor"])
def test_a_few_rows_cost_a_few_rows_and_move_between_shards(flags, tmp_path, optim):
    """The new token is in the second rank's shard, so the first has nothing of the tables to train."""
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:1] * 8)
    flags = flags | {"dataset": rows, "eval_dataset": rows, "add_tokens": TOKENS[0], "method": "lora", "lora_r": 2}
    flags |= {"optim": optim, "adam_epsilon": 1e-4 if optim == "adamw" else None, "ema_decay": 0.5, "max_steps": 3}
    flags |= {"save_steps": 1, "save_total_limit": 0}
    one = run("train_lisa", **flags, output_dir=tmp_path / "one")
    state = load_file(one / "checkpoint-1/training_state/rank-00000.safetensors")
    assert {value.numel() for key, value in state.items() if "embed_tokens" in key or "lm_head" in key} == {1, 32}
    sharded = {"per_device_train_batch_size": 2, "fsdp": True, "resume_from_checkpoint": one / "checkpoint-1"}
    two = run_ranks("train_lisa", **flags | sharded, output_dir=tmp_path / "two")
    back = run("train_lisa", **flags, resume_from_checkpoint=two / "checkpoint-2", output_dir=tmp_path / "back")
    for out in (two, back):
        assert_same_weights(one, out, 2e-5)
        assert_same_weights(one / "ema", out / "ema", 2e-5)


@pytest.mark.parametrize("optim", ["adamw", "spectral"])
def test_the_rows_of_offloaded_tables_train_alike_on_a_gpu(adding, tmp_path, optim):
    flags = adding | {"freeze_embeddings": True, "optim": optim, "max_steps": 2, "mixed_precision": "no"}
    flags |= {"adam_epsilon": 1e-4 if optim == "adamw" else None, "ema_decay": 0.5}
    on_gpu = run_emulated("train_lisa", **flags, frozen_device="cpu", output_dir=tmp_path / "gpu")
    assert_same_weights(run("train_lisa", **flags, output_dir=tmp_path / "cpu"), on_gpu, 2e-5)


def test_the_tokens_stay_tokens_in_a_chat_and_in_its_answers(adding, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Hi", "answer": "a<t13>b"}] * 4)
    more = {"dataset": rows, "eval_dataset": rows, "chat_template": CHATML, "learning_rate": 0.02, "max_steps": 20}
    out = run("train_lisa", **adding | more, eval_generate=True, max_new_tokens=4, output_dir=tmp_path / "out")
    assert summary(out)["eval_exact_match"] == 1
    scores = run("train_lisa", model_name_or_path=out, eval_dataset=rows, eval_only=True, output_dir=tmp_path / "again")
    assert summary(scores)["eval_loss"] == pytest.approx(summary(out)["eval_loss"], 1e-5)


def test_only_a_token_that_marks_a_turn_becomes_special():
    from common.model.added_tokens import read_tokenizer

    class Source:
        def load(self, _):
            tokenizer = tiny_tokenizer()
            tokenizer.add_tokens(["<think>"])
            return tokenizer

    tokens = ["<plan>", "<think>", "[INST]", "<done>"]
    tokenizer, added = read_tokenizer(Source(), tokens, CHATML.replace("<|im_end|>", "<done>"))
    assert tokenizer.decode(list(added), skip_special_tokens=True) == "<plan><think>"


def test_gemma_4s_tables_for_each_layer_grow_too(adding, tmp_path):
    sizes = SIZES | {"num_hidden_layers": 2, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
    config = Gemma4TextConfig(**sizes, global_head_dim=8, vocab_size_per_layer_input=288, hidden_size_per_layer_input=8)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    flags = adding | {"model_name_or_path": tmp_path / "base", "max_steps": 2, "save_steps": 1}
    out = run("train_lisa", **flags, output_dir=tmp_path / "whole")
    stock = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert stock_loss(*stock) == pytest.approx(summary(out)["eval_loss"], abs=1e-5)
    resumed = run("train_lisa", **flags, resume_from_checkpoint=out / "checkpoint-1", output_dir=tmp_path / "resumed")
    assert_same_weights(out, resumed)


def moved_rows(base, out):
    before, after = saved_weights(base), saved_weights(out)
    tables = [name for name in before if name.endswith(("embed_tokens.weight", "lm_head.weight"))]
    return [(before[name] != after[name]).any(dim=1).nonzero().flatten().tolist() for name in tables]


@pytest.mark.parametrize(
    ("script", "method"), [("train_lisa", {"method": "lora"}), ("train_random_linear", {"max_instant_params": "50%"})]
)
def test_a_base_model_learns_the_end_token_and_a_chat_model_is_left_alone(flags, tmp_path, script, method):
    base, flags = flags["model_name_or_path"], flags | method | {"max_steps": 2}
    chat = run(script, **flags, chat_template=CHATML, output_dir=tmp_path / "chat")
    assert moved_rows(base, chat) == [[3], [3]]
    again = run(script, **flags | {"model_name_or_path": chat}, output_dir=tmp_path / "again")
    assert moved_rows(chat, again) == [[], []]
    assert moved_rows(base, run(script, **flags, chat_template="default", output_dir=tmp_path / "eos")) == [[], []]
    if script == "train_lisa":
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), chat / "adapter")
        inputs, merged = {"input_ids": torch.tensor([[0, 3, 20]])}, AutoModelForCausalLM.from_pretrained(chat)
        torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("text", "rows"), [("Plain words", []), ("Rendered<|im_end|>", [3])])
def test_plain_text_trains_the_end_token_only_if_it_holds_it(flags, tmp_path, text, rows):
    base = shutil.copytree(flags["model_name_or_path"], tmp_path / "base")
    (base / "chat_template.jinja").write_text(CHATML)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text}] * 20)
    more = {"model_name_or_path": base, "dataset": data, "eval_dataset": data, "max_steps": 1, "max_length": 16}
    out = run("train_lisa", **flags | more, freeze_embeddings=True, output_dir=tmp_path / "out")
    assert moved_rows(base, out) == [rows, rows]


def test_an_adapter_that_the_user_saved_again_gives_way_to_a_longer_runs(flags, tmp_path):
    flags = flags | {"method": "lora", "lora_r": 2, "learning_rate": 1e-2, "output_dir": tmp_path}
    out = run("train_lisa", **flags | {"max_steps": 1})
    resaved = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter", dtype=torch.bfloat16)
    resaved.to(torch.bfloat16).save_pretrained(out / "adapter")
    run("train_lisa", **flags | {"max_steps": 3}, resume_from_checkpoint="auto")
    adapted, inputs = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), padded_batch(ROWS)
    merged = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)


def test_a_frozen_language_tower_learns_the_end_token(vision_flags, tmp_path):
    flags = vision_flags("llava") | {"max_steps": 2, "freeze_language": True, "language_layer_decay": None}
    base = shutil.copytree(flags["model_name_or_path"], tmp_path / "base")
    (base / "chat_template.jinja").write_text((base / "chat_template.jinja").read_text().replace("<eos>", "<eoi>"))
    out = run("train_vlm_layerdecay", **flags | {"model_name_or_path": base}, output_dir=tmp_path / "out")
    end = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<eoi>")
    assert moved_rows(base, out) == [[end], [end]] and end in GenerationConfig.from_pretrained(out).eos_token_id


@pytest.mark.parametrize("name", ["wide", "gpt2"])
def test_peft_loads_the_adapter_and_agrees_with_the_merged_model(flags, model_folder, tmp_path, name):
    more = {"model_name_or_path": model_folder(name), "method": "lora", "lora_r": 2, "lora_alpha": 6}
    out = run("train_lisa", **flags | more | {"learning_rate": 1e-2}, output_dir=tmp_path)
    base, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (model_folder(name), out))
    inputs = padded_batch(ROWS)
    assert not torch.allclose(base(**inputs).logits, merged(**inputs).logits, atol=1e-2)
    adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=0)
    assert len({path.stat().st_mode for path in [out / "config.json", *out.glob("**/*.safetensors")]}) == 1


def test_a_later_run_leaves_no_stale_adapter(flags, tmp_path):
    flags = flags | {"max_steps": 1, "output_dir": tmp_path, "overwrite_output_dir": True}
    assert list(run("train_lisa", **flags, method="lora", lora_r=2).glob("adapter/*"))
    assert not list(run("train_lisa", **flags).glob("adapter/*"))
