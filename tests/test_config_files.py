"""What a config file's values mean, and how a broken file is refused."""

import dataclasses

from common.args import TrainingArguments, parse_args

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
