"""Commands and config files in the styles of transformers, TRL, LMFlow, axolotl and QRotaryTraining."""

import dataclasses
import re

import pytest
from runs import ROOT, assert_same_weights, run, split_command

import train_lisa
import train_random_linear
from common.args import UsageError, flag, parse_args

REQUIRED = "--model_name_or_path m --dataset d --output_dir o"


def parsed(command, script=train_lisa):
    return parse_args(script.Arguments, split_command(command))


@pytest.mark.parametrize(
    ("theirs", "ours", "script"),
    [
        (
            "--use_lisa 1 --lisa_activated_layers 3 --torch_dtype bfloat16 --bf16 --optim paged_adamw_32bit --do_train "
            "--validation_split_percentage 10 --use_flash_attention 0 --disable_group_texts 1 --ddp_timeout 900",
            "--lisa_n_layers 3 --mixed_precision bf16 --eval_dataset_size 0.1",
            train_lisa,
        ),
        (
            "--use_peft --lora_r 8 --lora_alpha 32 --lora_dropout 0.0 --lora_target_modules all-linear "
            "--max_seq_length 512",
            "--method lora --lora_r 8 --lora_alpha 32 --max_length 512",
            train_lisa,
        ),
        (
            "--warmup_ratio=0.03 --max_steps -1 --optim adamw_bnb_8bit --eval_strategy steps --eval_steps 5 "
            "--tf32 True --save_strategy no --run_name 'first try' --fsdp full_shard --remove-unused-columns 0",
            "--warmup_steps 0.03 --optim adamw_8bit --eval_steps 5 --save_steps 0 --fsdp",
            train_lisa,
        ),
        (
            "--reshufle_steps 7 --quantize --dataset_type hub --logging_dir log --do_eval --do_train --resume",
            "--reshuffle_steps 7 --frozen_dtype int8 --resume_from_checkpoint auto",
            train_random_linear,
        ),
        (
            "--use_lisa 0 --eval_strategy steps --logging_steps 5 --warmup_ratio 0.1 --warmup_steps 0 --eval_on_start "
            "--save_strategy no --save_steps 500 --ddp_backend nccl --save_on_each_node false --report_to a b",
            "--method full --eval_steps 5 --logging_steps 5 --warmup_steps 0.1 --save_steps 0 --report_to a,b",
            train_lisa,
        ),
        (
            "--use_lisa 0 --adapter qlora --eval_strategy no --eval_steps 5 --warmup_ratio 0.1 --warmup_steps 7 "
            "--validation_file a --validation_file b --validation_file c --lora_r 8 --lora_alpha 16",
            "--method lora --frozen_dtype nf4 --warmup_steps 7 --eval_dataset a --eval_dataset b --eval_dataset c "
            "--lora_r 8 --lora_alpha 16",
            train_lisa,
        ),
    ],
)
def test_a_command_means_the_same_as_ours(theirs, ours, script, capsys):
    assert parsed(f"{REQUIRED} {theirs}", script) == parsed(f"{REQUIRED} {ours}", script)
    assert capsys.readouterr().err.count("notice:") == 1


def test_a_config_in_axolotls_style_trains_like_ours(flags, tmp_path):
    config = tmp_path / "theirs.yml"
    config.write_text(
        f"base_model: {flags['model_name_or_path']}\nmodel_type: LlamaForCausalLM\n"
        f"datasets:\n  - path: {flags['dataset']}\n    type: alpaca\n  - path: {flags['eval_dataset']}\n"
        "val_set_size: 0\nsequence_len: 64\nsample_packing: false\nadapter:\nlora_r:\nwandb_watch:\n"
        "lisa_n_layers: 1\nmicro_batch_size: 8\nnum_epochs: 1\noptimizer: adamw_torch\nlr_scheduler: cosine\n"
        "bf16: auto\nwarmup_ratio: 0.3\ntrain_on_inputs: true\nspecial_tokens:\nreport_to: none\n"
    )
    ours = {"model_name_or_path": flags["model_name_or_path"], "eval_dataset_size": 0, "max_length": 64}
    ours |= {"lisa_n_layers": 1, "lr_scheduler_type": "cosine", "warmup_steps": 0.3, "train_on_prompt": True}
    words = [f"--{name}={value}" for name, value in (ours | {"output_dir": tmp_path / "ours"}).items()]
    train_lisa.main([*words, f"--dataset={flags['dataset']}", f"--dataset={flags['eval_dataset']}"])
    assert_same_weights(run("train_lisa", config=config, output_dir=tmp_path / "theirs"), tmp_path / "ours")


def test_all_that_needs_a_change_is_reported_at_once(tmp_path):
    (tmp_path / "config.yaml").write_text("sample_packing: true\nadapter: prefix\nlearning_rate: fast\n")
    with pytest.raises(UsageError) as error:
        parsed(f"{REQUIRED} --config {tmp_path}/config.yaml --deepspeed z2.json --lora_dropout 0.1 --base_lr 1 --sed 1")
    count, *lines = str(error.value).splitlines()
    expected = ["--max_batch_tokens", "lora, qlora", "takes a number", "--fsdp", "not supported", "See --help"]
    assert count.startswith("7 settings")
    assert all(advice in line for advice, line in zip([*expected, "Did you mean --seed?"], lines, strict=True))


@pytest.mark.parametrize(
    ("command", "message", "addition"),
    [
        ("--do_eval", "Add --do_train or --eval_only", "--do_train"),
        ("--do_eval", "Add --do_train or --eval_only", "--eval_only"),
        ("--use_peft --lora_alpha 16", "give --lora_r and --lora_alpha", "--lora_rank 8"),
        ("--adapter lora --lora_r 8", "give --lora_r and --lora_alpha", "--lora_alpha 16"),
    ],
)
def test_what_tools_read_differently_must_be_spelt_out(command, message, addition):
    with pytest.raises(UsageError, match=message):
        parsed(f"{REQUIRED} {command}")
    assert parsed(f"{REQUIRED} {command} {addition}").eval_only == (addition == "--eval_only")


def test_no_word_is_lost_after_another_tools_flag(capsys):
    with pytest.raises(UsageError, match="'b' belongs to no flag"):
        parsed(f"{REQUIRED} --run_name x --eval_dataset a b")
    assert parsed(f"{REQUIRED} --num_epochs 1 --num_epochs 3").num_train_epochs == 3
    assert "--num_epochs is given 2 times" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "command", "ours"),
    [
        ("use_peft: true\nsample_packing: true", "--use_peft false --sample_packing false", "--method full"),
        ("method: lora", "--use_peft false", "--method full"),
        ("adapter:\nlora_r:", "", "--method full"),
        ("adapter:", "--method lora", "--method lora"),
        ("use_lora: 0", "--lisa_n_layers 1", "--lisa_n_layers 1"),
        ("bf16: false", "--fp16", "--fp16"),
        ("torch_dtype: float32", "--dry_run", "--dry_run --mixed_precision no"),
        ("torch_dtype: float32", "--bf16", "--bf16"),
        ("do_train: false\ndo_eval: true", "--eval_only", "--eval_only"),
        ("model_revision: v2\ndataset_config: main", "", "--model_revision v2 --dataset_config main"),
        ("lr_scheduler_type: polynomial\nlr_scheduler_kwargs: {power: 2}", *["--lr_scheduler_type cosine"] * 2),
        ("learning_rate: fast\nreport_to: []", "--learning_rate 1", "--learning_rate 1 --report_to none"),
        ("max_steps: 10\nnum_train_epochs: 2", "--num_train_epochs 2", "--num_train_epochs 2"),
        ("lr_scheduler_kwargs: {power: 2}\nwarmup_steps: 3", *["--lr_scheduler_type constant"] * 2),
        (
            "lr_scheduler_kwargs: {power: 2}\nwarmup_steps: 3",
            "--lr_scheduler_type polynomial",
            """--lr_scheduler_type polynomial --warmup_steps 3 --lr_scheduler_kwargs '{"power": 2}'""",
        ),
        ("eval_strategy: 'no'", "--eval_steps 5", "--eval_steps 5"),
        ("eval_strategy: steps", "--eval_steps 5", "--eval_steps 5"),
    ],
)
def test_the_command_line_wins(config, command, ours, tmp_path):
    (tmp_path / "config.yaml").write_text(config)
    assert parsed(f"{REQUIRED} --config {tmp_path}/config.yaml {command}") == parsed(f"{REQUIRED} {ours}")


@pytest.mark.parametrize(
    ("command", "left_out"),
    [
        ("--train_embeddings false", {"embedding_lr_scale": 1}),
        ("--max_instant_params 0", {"reshuffle_steps": 10, "sampler": "uniform", "optimizer_state": "reset"}),
    ],
)
def test_what_a_change_makes_void_in_a_recipe_is_left_out(command, left_out, capsys):
    args = parsed(f"{REQUIRED} --config {ROOT}/configs/recommended.yaml {command}", train_random_linear)
    assert {name: getattr(args, name) for name in left_out} == left_out and args.given.isdisjoint(left_out)
    assert re.findall(r"warning: (\w+) of .* is left out", capsys.readouterr().err) == list(left_out)


def test_a_plan_without_data_may_change_a_recipe_too():
    command = f"--model_name_or_path m --dry_run --config {ROOT}/configs/recommended.yaml --max_instant_params 0"
    assert parsed(command, train_random_linear).sampler == "uniform"


def test_a_config_that_contradicts_itself_is_still_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("ema_warmup: true")
    with pytest.raises(UsageError, match="--ema_warmup has no effect"):
        parsed(f"{REQUIRED} --config {tmp_path}/config.yaml --seed 1")


def test_adapter_flags_lead_to_lora_and_not_away_from_it():
    with pytest.raises(UsageError, match="LoRA needs --method lora"):
        parsed(f"{REQUIRED} --lora_r 8")
    with pytest.raises(UsageError, match="stands for --method lora, which this script does not have"):
        parsed(f"{REQUIRED} --use_peft", train_random_linear)


def test_a_forks_own_flag_wins_over_the_table():
    @dataclasses.dataclass
    class Own:
        optim: str = flag("sgd", "")
        packing: bool = flag(False, "")

    assert parse_args(Own, ["--optim", "adamw_torch", "--packing"]) == Own("adamw_torch", True)
