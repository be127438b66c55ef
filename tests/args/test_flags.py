"""Bad input ends with exit code 2 and a message that names the cause, before any weights load."""

import contextlib
import dataclasses
import io

import pytest
from runs import metrics, run

import train_lisa
import train_random_linear
import train_vlm_layerdecay
from common.args import parse_args

REQUIRED = ["--model_name_or_path", "m", "--dataset", "d", "--output_dir", "o"]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("common.model.loading.read_model", lambda *args: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rat": 1}, "Did you mean --learning_rate?"),
        ({"learning_rate": "fast"}, "--learning_rate takes a number"),
        ({"learning_rate": "nan"}, "--learning_rate takes a number"),
        ({"max_steps": 0}, "--max_steps must be at least 1"),
        ({"max_steps": 2.5}, "whole number"),
        ({"max_steps": "1.000"}, "whole number"),
        ({"ema_decay": 1}, "--ema_decay must be below 1"),
        ({"sampler": "random"}, "uniform, shuffle"),
        ({"freeze_embeddings": "maybe"}, "true or false"),
        ({"bf16": True, "fp16": True}, "both bf16 and fp16"),
        ({"dataset": None}, "--dataset is required"),
        ({"dataset": "./absent.jsonl"}, "absent.jsonl"),
        ({"model_name_or_path": "./absent"}, "--model_name_or_path ./absent is not a folder"),
        ({"config": "absent.yaml"}, "--config absent.yaml"),
        ({"lisa_n_layers": 5}, "more than the model's 4 blocks"),
        ({"lisa_layers_attribute": "model.blocks"}, "Candidates: model.layers"),
        ({"max_length": 1000}, "128 positions"),
        ({"lr_scheduler_type": "wavy"}, "cosine"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "--lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": '{"power": 0.5}'}, "other --lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, "--warmup_steps has no effect"),
        ({"lora_r": 8}, "--lora_r has no effect with --method lisa"),
        ({"method": "full", "lisa_n_layers": 3}, "--lisa_n_layers has no effect"),
        ({"ema_warmup": True}, "without --ema_decay"),
        ({"report_to": "nowhere"}, "--report_to nowhere"),
        ({"attn_implementation": "quick"}, "--attn_implementation quick"),
        ({"secondary_device": "cuda:99"}, "--secondary_device cuda:99 is not available"),
        ({"ema_decay": 0.9, "ema_device": "shelf"}, "--ema_device shelf is not available"),
        ({"resume_from_checkpoint": "absent"}, "is no checkpoint"),
        ({"fsdp": True}, "needs several ranks"),
        ({"fsdp": True, "frozen_dtype": "nf4"}, "Use bf16"),
        ({"torch_compile": True, "frozen_dtype": "nf4"}, "--torch_compile"),
    ],
    ids=str,
)
def test_bad_input_is_named(flags, tmp_path, refusal, no_weights, change, message):
    assert message in refusal("train_lisa", **flags | change, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed is not supported"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp_version: 2"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "not to the launcher"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8"),
        ({"WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "false"}, "did not join one group"),
    ],
    ids=str,
)
def test_launcher_settings_are_never_ignored(flags, tmp_path, refusal, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refusal("train_lisa", **flags, output_dir=tmp_path)


@pytest.mark.parametrize("budget", ["lots", "-1", "0%", "101%"])
def test_a_bad_budget_is_named(flags, tmp_path, refusal, budget):
    assert "--max_instant_params takes" in refusal(
        "train_random_linear", **flags, max_instant_params=budget, output_dir=tmp_path
    )


def test_aliases_dashes_and_switches():
    argv = [
        "--lisa-activated-layers=3",
        "--epochs",
        "2",
        "--bf16",
        "--fp16",
        "False",
        "--adam8bit",
        "--train_on_source",
        "true",
    ]
    args = parse_args(train_lisa.Arguments, REQUIRED + argv)
    assert (args.lisa_n_layers, args.num_train_epochs, args.optim, args.train_on_prompt) == (3, 2, "adamw_8bit", True)
    assert args.mixed_precision == args.frozen_dtype == "bf16"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-5\r\nmixed_precision: no\r\nseed: 1\r\n",
        '{\n\t"learning_rate": 1e-5, "mixed_precision": "no", "seed": 1}',
    ],
)
def test_the_command_line_wins_over_the_config(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    args = parse_args(train_lisa.Arguments, [*REQUIRED, "--seed", "2", "--config", str(tmp_path / "config")])
    assert (args.learning_rate, args.mixed_precision, args.seed) == (1e-5, "no", 2)


def test_the_command_line_can_undo_a_config(tmp_path):
    (tmp_path / "config").write_text("{dataset: a/b, dataset_config: main, max_steps: 9, bf16: true, tokenizer: t}")
    undo = ["--epochs", "2", "--bf16", "false", "--tokenizer", "none"]
    args = parse_args(train_lisa.Arguments, [*REQUIRED, *undo, "--config", str(tmp_path / "config")])
    assert (args.dataset_config, args.max_steps, args.mixed_precision, args.tokenizer) == (None, None, "no", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampeler: shuffle", "Did you mean sampler?"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("learning_rate: .nan", "takes a number"),
    ],
)
def test_a_bad_config_key_is_named(tmp_path, refusal, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in refusal("train_lisa", config=tmp_path / "config.yaml")


@pytest.mark.parametrize("path", ["model.layers", "model.model.layers"])
def test_both_customary_block_paths_resolve(flags, tmp_path, path):
    out = run("train_lisa", **flags | {"max_steps": 1}, lisa_layers_attribute=path, output_dir=tmp_path)
    assert all(name.startswith("model.layers.") for name in metrics(out)[0]["active"])


@pytest.mark.parametrize("script", [train_lisa, train_random_linear, train_vlm_layerdecay])
def test_help_is_grouped_and_gives_defaults(script, capsys):
    script.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Method:" in text and "Optimizer:" in text and "during the warm-up (default: 5e-05)" in text


def test_no_flag_can_change_once_the_run_is_planned(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(train_lisa, "load_tokenizer", lambda args: setattr(args, "max_length", 8))
    with pytest.raises(dataclasses.FrozenInstanceError, match="max_length is final"):
        run("train_lisa", **flags, output_dir=tmp_path)


def test_an_ascii_log_does_not_end_a_run(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")  # or on Windows it would become UTF-8
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as log:
        run("train_lisa", **flags | {"max_steps": 1}, output_dir=tmp_path)
    assert rb"\u27e6" in log.buffer.getvalue()


def test_a_flag_without_its_value_is_named(capsys):
    with pytest.raises(SystemExit) as stop:
        train_lisa.main([*REQUIRED, "--seed"])
    assert stop.value.code == 2 and "--seed: expected one argument" in capsys.readouterr().err
