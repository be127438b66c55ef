"""Commands and config files in the styles of transformers, TRL, LMFlow, axolotl and QRotaryTraining."""

import dataclasses
import shlex

import pytest
from runs import assert_same_weights, run

import train_lisa
import train_random_linear
from common.args import UsageError, flag, parse_args

REQUIRED = "--model_name_or_path m --dataset d --output_dir o"


def parsed(command, script=train_lisa):
    return parse_args(script.Arguments, shlex.split(command))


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
            "--use_peft --lora_r 8 --lora_dropout 0.0 --lora_target_modules all-linear --max_seq_length 512",
            "--method lora --lora_r 8 --max_length 512",
            train_lisa,
        ),
        (
            "--warmup_ratio=0.03 --max_steps -1 --optim adamw_bnb_8bit --eval_strategy steps --eval_steps 5 "
            "--tf32 True --save_strategy no --run_name 'first try' --fsdp full_shard --remove-unused-columns 0",
            "--warmup_steps 0.03 --optim adamw_8bit --eval_steps 5 --save_steps 0 --fsdp",
            train_lisa,
        ),
        (
            "--reshufle_steps 7 --quantize --dataset_type hub --logging_dir log --do_eval --resume",
            "--reshuffle_steps 7 --frozen_dtype int8 --resume_from_checkpoint auto",
            train_random_linear,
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
    (tmp_path / "config.yaml").write_text("sample_packing: true\nadapter: qlora\nlearning_rate: fast\n")
    with pytest.raises(UsageError) as error:
        parsed(f"{REQUIRED} --config {tmp_path}/config.yaml --deepspeed z2.json --lora_dropout 0.1 --base_lr 1 --sed 1")
    count, *lines = str(error.value).splitlines()
    expected = ["--max_batch_tokens", "--frozen_dtype nf4", "takes a number", "--fsdp", "not supported", "See --help"]
    assert count.startswith("7 settings")
    assert all(advice in line for advice, line in zip([*expected, "Did you mean --seed?"], lines, strict=True))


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
