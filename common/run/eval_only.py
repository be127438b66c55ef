"""--eval_only: scores a model as it is, and writes the scores."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedModel

from common.args import TrainingArguments, UsageError
from common.args.parsing import changed_flags
from common.base.console import say
from common.base.distributed import on_main
from common.base.files import matching, read_record, remove_path, set_aside, write_atomically
from common.base.memory import keep_heap
from common.data.splits import Splits
from common.model.loading import settle_generation

from .log.journals import list_scores, write_answers

_TRAINING_GROUPS = ("Method", "Length", "Optimizer", "EMA")
_STILL_USED = ("task", "per_device_eval_batch_size")
_TRAINING_OUTPUT = ["export_dtype", "logging_steps", "eval_steps", "save_steps", "save_total_limit"]
_TRAINING_OUTPUT += ["load_best_model_at_end", "early_stopping_patience"]


def score_only(
    score: Callable[[], dict[str, Any]],
    model: PreTrainedModel,
    processor: Any,
    data: Splits,
    args: TrainingArguments,
    accelerator: Accelerator,
) -> None:
    if data.eval is None:
        raise UsageError("--eval_only has no rows to score. Give --eval_dataset.")
    about_training = [
        field.name for field in dataclasses.fields(args) if field.metadata.get("group") in _TRAINING_GROUPS
    ]
    if idle := [name for name in changed_flags(args, about_training + _TRAINING_OUTPUT) if name not in _STILL_USED]:
        accelerator.print(f"warning: with --eval_only nothing trains, so these have no effect: --{', --'.join(idle)}")
    settle_generation(model, processor)
    if accelerator.device.type == "cpu":
        keep_heap()
    scores = score()
    answers, folder = scores.pop("answers", None), Path(args.output_dir)
    summary = {"model_name_or_path": args.model_name_or_path, "eval_rows": len(data.eval), **scores}
    summary["scored_on"] = data.scored_on

    def write() -> None:
        clear = remove_path if "eval_rows" in read_record(folder / "summary.json") else set_aside  # ours, or not
        for path in matching(folder, ["summary.json", "generations/step-0.jsonl"]):
            clear(path)
        if answers:
            write_answers(folder, 0, "answers", answers)
        write_atomically(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
        say(f"On {data.scored_on}: {list_scores(scores)}")
        say(f"The scores are in {folder / 'summary.json'}")

    on_main(write)
