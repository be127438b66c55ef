"""What each contender learns and forgets for its arithmetic, with its seconds and memory.

    python -m benchmarks.quality --model HuggingFaceTB/SmolLM2-135M --dataset swahili --output_dir outputs/quality \\
        --batch_size 2 --eval_rows 10 --contenders configs/recommended.yaml --steps 44 --seeds 3

Each contender runs its trials at the first seed. The loss on validation rows chooses one, which then runs at the other
seeds. Finished runs are skipped, and the table holds every run in --results that has the same model, data and batch.
"""

import argparse
import dataclasses
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from . import contenders, tables
from .contenders import Contender, parse_contender, parse_flags
from .flops import Workload
from .launch import RunFailed, fresh_folder, read_steps, remove_weights, run_module, train, update_bytes
from .ledger import Ledger, Record
from .rows import _Row, first_rows, load_rows, read_split, text_blocks, tokenize, write_jsonl


@dataclasses.dataclass
class Task:
    rows: list[_Row]  # as our scripts read them
    tokens: list[_Row]  # the rows or blocks that they make of those
    scored: dict[str, list[_Row]]  # by the name of the score

    @property
    def is_text(self) -> bool:
        return "text" in self.rows[0]

    def in_training_order(self, count: int, seed: int) -> list[_Row]:
        """What our scripts train on: `count` blocks from all over a text, or else the first `count` rows."""
        first = first_rows(self.tokens, count)
        pool = self.tokens if self.is_text else first
        return [pool[index] for index in np.random.default_rng([seed, 0]).permutation(len(pool))[:count]]


def load_task(args: argparse.Namespace) -> Task:
    if Path(args.dataset).is_file():
        raise SystemExit("Scores need test rows: give a Hub id, or a folder with train.jsonl and test.jsonl.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    source, count = (args.dataset, args.dataset_config), args.eval_rows

    def blocks(rows: list[_Row]) -> list[_Row]:
        return text_blocks([row["text"] for row in rows], tokenizer, args.block_size)

    def spread(rows: list[_Row]) -> list[_Row]:
        return rows[:: math.ceil(len(rows) / count)]

    rows = read_split(*source, "train")
    if rows and "text" in rows[0]:
        if args.answers:
            raise SystemExit("--answers needs prompts and responses, and the data is plain text.")
        scored = {f"{split}_loss": spread(blocks(read_split(*source, split))) for split in ("validation", "test")}
        task = Task(rows, blocks(rows), scored)
    else:
        rows, test = load_rows(*source, "train"), load_rows(*source, "test")
        used = rows[:-count][: args.steps * args.batch_size]
        scored = {"validation_loss": rows[-count:], "test_loss": test[:count]}
        scored |= {"exact_match": test[: args.answers]} if args.answers else {}
        task = Task(first_rows(used, args.steps * args.batch_size), [tokenize(row, tokenizer) for row in used], scored)
    return task


def _score(model: object, task: Task, folder: Path, args: argparse.Namespace) -> Record:
    for name, rows in task.scored.items():
        write_jsonl(folder / "scored" / f"{name}.jsonl", rows)
    flags = {"model": model, "rows": folder / "scored", "output": folder / "scores.json"}
    flags |= {"base": args.model, "samples": args.output_dir / f"samples_{Path(args.model).name}.jsonl"}
    run_module("benchmarks.score", flags, folder / "score.log")
    return json.loads((folder / "scores.json").read_text())


def _train(contender: Contender, seed: int, task: Task, args: argparse.Namespace, model: Path) -> Record:
    tokens = task.in_training_order(args.steps * args.batch_size, seed)
    flags = {"model_name_or_path": args.model, "seed": seed, "mixed_precision": args.mixed_precision}
    flags["dataset"] = write_jsonl(model.parent / "train.jsonl", task.rows if contender.ours else tokens)
    rows_at_once = 1 if args.one_row else args.batch_size
    flags |= {
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": args.batch_size // rows_at_once,
    }
    if contender.ours:
        flags |= {"max_steps": args.steps, "max_length": args.block_size if task.is_text else None}
    start, before = time.perf_counter(), os.times()
    measured = train(contender, flags, model)
    # Where the first falls short of the second, the run had to share its core.
    measured["process_cpu_seconds"] = sum(os.times()[2:4]) - sum(before[2:4])
    measured["process_seconds"] = time.perf_counter() - start
    if contender.ours and contender.flags.get("frozen_dtype", args.mixed_precision) in ("no", "fp32"):
        measured["update_bytes"] = update_bytes(model)

    config, steps = transformers.AutoConfig.from_pretrained(args.model), read_steps(model)
    workload = Workload.of(config, tokens)
    if abs(measured["train_tokens"] - workload.tokens) > len(tokens):  # a row's last token may be left out
        raise RunFailed(f"other tokens than its peers: {measured['train_tokens']}, not {workload.tokens}")
    rank = contender.flags.get("lora_r", 0)
    flops = [workload.useful_flops(step["active"] or None, contender.trains_embeddings, rank) for step in steps]
    if replay := measured.get("replay"):  # its rows train too, and the base writes and then predicts each once
        ids = [0] * round(replay["tokens"] / replay["rows"])
        row = Workload.of(config, [{"input_ids": ids, "labels": ids}])
        each = [row.useful_flops(step["active"] or None, contender.trains_embeddings, rank) for step in steps]
        added = replay["rows_per_step"] * sum(each) + 2 * replay["rows"] * row.forward_flops()
        flops = [one + added for one in flops]
    # The first loss comes before any update, so it is the same for all that see the same tokens.
    return measured | {"useful_flops": sum(flops) / len(flops), "first_loss": steps[0]["loss"]}


def tune_and_repeat(contender: Contender, task: Task, ledger: Ledger, args: argparse.Namespace) -> None:
    entry = {"name": contender.name, "steps": args.steps}

    def run_once(flags: dict[str, Any], seed: int) -> None:
        key = entry | {"flags": flags, "seed": seed}
        if ledger.find(key):
            return
        folder = fresh_folder(args.output_dir, "quality", len(ledger.find()), contender.name, args.steps, seed)
        trial = dataclasses.replace(contender, flags=flags)
        measured = _train(trial, seed, task, args, folder / folder.name)
        measured |= _score(folder / folder.name, task, folder, args)
        remove_weights(folder)
        ledger.add(key | {"label": contender.label} | measured)

    for trial in args.trials:
        run_once(contender.flags | parse_flags(trial.split()), 0)
    for seed in range(1, args.seeds):
        run_once(tables.best_trial(ledger.find(entry)), seed)


def write_report(ledger: Ledger, output_dir: Path) -> str:
    results, setup = tables.quality_results(ledger.find()), ledger.setup
    report = f"{setup['model']} on {setup['dataset']}, {setup['batch_size']} rows a step.\n\n"
    report += f"{tables.quality_table(results)}\n{tables.trials_table(results)}"
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / "quality.md").write_text(report)
    (output_dir / "quality.json").write_text(json.dumps({"setup": setup, "results": results}, indent=2))
    return report


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="Hub id or folder")
    add("--dataset", required=True, help="Hub id, or a folder with train.jsonl and test.jsonl")
    add("--dataset_config", help="configuration of a Hub data set")
    add("--output_dir", type=Path, required=True)
    add("--steps", type=positive, default=48, help="optimizer updates in a run (default: %(default)s)")
    add("--batch_size", type=positive, default=4, help="rows a step (default: %(default)s)")
    add("--mixed_precision", choices=["no", "bf16"], default="no")
    add("--contenders", nargs="*", default=[], help=f"{contenders.HELP} (default: none, only write the report)")
    add("--trials", nargs="+", default=[""], help="each some flag=value in quotes (default: the contender as it is)")
    add("--seeds", type=positive, default=1)
    add("--eval_rows", type=positive, default=64, help="most rows or blocks for validation loss, and for test loss")
    add("--answers", type=positive, help="test rows to score by exact match (default: none)")
    add("--block_size", type=positive, default=256, help="tokens in a block of plain text")
    add("--one_row", action="store_true", help="one row a micro-batch, which spares a peer its padding")
    add("--untrained", action="store_true", help="also score the model as it is")
    add("--results", type=Path, help="file of finished runs (default: quality.jsonl in --output_dir)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = _parse_args(argv)
    shared = ("model", "dataset_config", "batch_size", "mixed_precision", "eval_rows", "answers", "block_size")
    # The data's name without its folder, so that the results hold wherever it is kept.
    setup = {name: getattr(args, name) for name in shared} | {"dataset": Path(args.dataset).name}
    ledger = Ledger(args.results or args.output_dir / "quality.jsonl", setup)
    chosen = [parse_contender(text) for text in args.contenders]
    if chosen or args.untrained:
        task = load_task(args)
        key = {"name": "untrained", "steps": 0, "flags": {}, "seed": 0}
        try:
            if args.untrained and not ledger.find(key):
                folder = fresh_folder(args.output_dir, "quality", "untrained")
                ledger.add(key | {"label": "Untrained"} | _score(args.model, task, folder, args))
            for contender in chosen:
                tune_and_repeat(contender, task, ledger, args)
        except RunFailed as error:
            raise SystemExit(f"A run failed with {error}") from None
    if not ledger.find():
        raise SystemExit(f"{ledger.path} has no run of this model, data and batch. Name some --contenders.")
    print(write_report(ledger, args.output_dir))


if __name__ == "__main__":
    main()
