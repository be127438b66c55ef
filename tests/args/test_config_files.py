"""What a config file's values mean, and how a broken file is refused."""

import copy
import dataclasses

import pytest
from runs import run

from common.args import TrainingArguments, UsageError, parse_args
from common.run.output_dir import claim_folder

REQUIRED = ["--model_name_or_path", "m", "--dataset", "d"]


def parse(tmp_path, text, *flags, name="flags.yaml"):
    (tmp_path / name).write_text(text)
    return parse_args(TrainingArguments, ["--config", str(tmp_path / name), *REQUIRED, *flags])


def test_the_flags_that_the_user_set_are_known(tmp_path):
    args = parse(tmp_path, "output_dir: o\nseed: 42\nmax_steps: 5", "--bf16", "--epochs", "2", "--adam8bit", "false")
    expected = {"model_name_or_path", "dataset", "output_dir", "seed", "mixed_precision", "num_train_epochs", "optim"}
    assert args.given == expected
    assert "given" not in dataclasses.asdict(args)
    assert TrainingArguments(model_name_or_path="m", dry_run=True).given == frozenset()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("output_dir", text) for text in ("1.10", "010", "1e3", "2024-01-02", "2024-13-45", "12:30", "1_0", "no")),
        ("max_steps", "010"),
        ("max_steps", "none"),
        ("learning_rate", "1e-5"),
        ("mixed_precision", "no"),
        ("gradient_checkpointing", "on"),
        ("lr_scheduler_kwargs", '{"min_lr": 1e-6, "num_cycles": 2}'),
    ],
)
def test_a_value_means_what_it_would_on_the_command_line(tmp_path, name, text):
    folder = [] if name == "output_dir" else ["--output_dir", "o"]
    assert parse(tmp_path, f"{name}: {text}", *folder) == parse(tmp_path, "{}", *folder, f"--{name}", text)


def test_json_numbers_anchors_and_nested_values(tmp_path):
    assert parse(tmp_path, '{"output_dir": 1.10}').output_dir == "1.10"
    args = parse(tmp_path, "<<: {output_dir: o, seed: 1}\nseed: &n 010\nlr_scheduler_kwargs: {steps: *n}\ntokenizer: ~")
    assert (args.output_dir, args.seed, args.lr_scheduler_kwargs, args.tokenizer) == ("o", 10, {"steps": 10}, None)


@pytest.mark.parametrize("text", ["add_tokens: [007, 1.10, 2024-01-02]", '{"add_tokens": ["007", 1.10, "2024-01-02"]}'])
def test_the_items_of_a_list_stay_text(tmp_path, text):
    typed = parse(tmp_path, "{}", "--output_dir", "o", "--add_tokens", "007", "1.10", "2024-01-02")
    assert parse(tmp_path, text, "--output_dir", "o") == typed


def test_quoted_text_inside_a_value_stays_text(tmp_path):
    args = parse(tmp_path, 'output_dir: o\nlr_scheduler_kwargs: {kind: "no", names: ["1", 1]}')
    assert args.lr_scheduler_kwargs == {"kind": "no", "names": ["1", 1]}


def test_a_precision_that_is_switched_off_is_not_chosen_for_a_gpu(tmp_path):
    assert parse(tmp_path, "{}", "--dry_run").mixed_precision == "bf16"
    assert parse(tmp_path, "bf16: false", "--dry_run").mixed_precision == "no"
    assert parse(tmp_path, "{}", "--dry_run", "--bf16", "false").mixed_precision == "no"


def test_a_runs_own_config_gives_back_the_same_text(tmp_path):
    tokens = ["a\x85b", "\u2028", "\x1b[2J", "żółć", "1.10", "a\nb"]
    args = parse_args(TrainingArguments, [*REQUIRED, "--output_dir", str(tmp_path), "--add_tokens", *tokens])
    claim_folder(tmp_path, args, None, 0)
    assert parse_args(TrainingArguments, ["--config", str(tmp_path / "run_config.yaml")]) == args


def test_frozen_flags_cannot_be_set_but_a_copy_can(tmp_path):
    args = parse(tmp_path, "output_dir: o")
    args.freeze()
    for name in ("seed", "no_flag"):
        with pytest.raises(dataclasses.FrozenInstanceError, match=name):
            setattr(args, name, 1)
    changed = copy.copy(args)
    changed.seed = 1
    assert (args.seed, changed.seed) == (42, 1)


@pytest.mark.parametrize("text", ['lr_scheduler_kwargs: {power: "0.5"}', '{"lr_scheduler_kwargs": {"power": "5e-1"}}'])
def test_a_quoted_option_of_a_schedule_is_a_number(tmp_path, text):
    assert parse(tmp_path, text, "--output_dir", "o").lr_scheduler_kwargs == {"power": 0.5}


def test_a_whole_number_may_be_saved_as_a_float(tmp_path):
    assert parse(tmp_path, '{"max_steps": 1000.0}', "--output_dir", "o").max_steps == 1000


BROKEN = {
    "dashes": ("weight_decay: 0.1\nweight-decay: 0.2", "weight_decay twice"),
    "nested twice": ("lr_scheduler_kwargs: {a: 1, a: 2}", "a twice"),
    "date": ("seed: 2024-13-45", "whole number"),
    "digits": ("seed: " + "9" * 400, "too large"),
    "more digits": ('{"seed": ' + "9" * 5000 + "}", "whole number"),
    "deep yaml": ("seed: " + "[" * 600 + "]" * 600, "recursion depth"),
    "deep json": ('{"seed": ' + "[" * 50000 + "]" * 50000 + "}", "recursion depth"),
    "aliases": ("k0: &0 [x]\n" + "".join(f"k{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(60)), "aliases"),
    "merges": ("k0: &0 {a: b}\n" + "".join(f"k{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(60)), "aliases"),
    "cycle": ("lr_scheduler_kwargs: &a {b: *a}", "Circular"),
    "set": ("lr_scheduler_kwargs: {a: !!set {b}}", "takes JSON"),
    "code": ("seed: !!python/name:os.system", "cannot be read"),
    "nul": ('cache_dir: "a\\0b"', "takes text"),
    "no step": ("num_train_epochs: 1e-9", "--num_train_epochs must be"),
    "endless": ("num_train_epochs: 1e308", "--num_train_epochs must be"),
    "large": ("#" * 2_000_000, "over 1 MB"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_in_a_short_message(tmp_path, name):
    text, message = BROKEN[name]
    with pytest.raises(UsageError, match=message) as refusal:
        parse(tmp_path, text, "--output_dir", "o")
    assert len(str(refusal.value)) < 500


def test_a_second_config_does_not_silently_replace_the_first(tmp_path):
    with pytest.raises(UsageError, match="given twice"):
        parse(tmp_path, "{}", "--config", "other.yaml")


@pytest.mark.parametrize(
    ("script", "everything", "idle"),
    [
        ("train_lisa", {"lisa_n_layers": 4}, {"lisa_step_interval": 3, "frozen_dtype": "int8", "sampler": "shuffle"}),
        ("train_random_linear", {"max_instant_params": "100%"}, {"churn_percent": 50, "optimizer_state": "keep"}),
    ],
)
def test_flags_about_frozen_weights_get_a_warning_when_nothing_freezes(
    flags, tmp_path, capsys, script, everything, idle
):
    run(script, **flags | {"max_steps": 1} | everything | idle, output_dir=tmp_path)
    warned = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "has no effect" in line]
    assert sorted(warned) == sorted(f"--{name}" for name in idle)
