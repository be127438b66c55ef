"""Held-out loss against seconds of training.

    python -m benchmarks.quality --model HuggingFaceTB/SmolLM2-135M --dataset openai/gsm8k --dataset_config main \\
        --output_dir outputs/compare --contenders lisa_frozen --learning_rates 1e-3 2e-3 --steps 128

Each contender tries its learning rates at the first seed. The loss on the last training rows, which never train,
chooses one; that rate then runs at the other seeds, and is scored on the first test rows. Finished runs are skipped,
and the table and plot hold every run in --results that has the same model, data and batch.
"""

import argparse
import json
from pathlib import Path

from . import contenders, tables
from .contenders import Contender, parse_contender
from .launch import RunFailed, fresh_folder, remove_weights, run_module, train
from .ledger import Ledger, Record
from .options import benchmark_parser, positive, setup_of
from .plots import plot_quality
from .rows import first_rows, load_rows, write_jsonl

STEPS = 48
BATCH_SIZE = 4
EVAL_ROWS = 64
SEEDS = 3
# Two trials each, placed for a model of some 100M parameters.
_LEARNING_RATES = {"full": [1e-4, 2e-4], "lora": [5e-4, 1e-3], "lisa": [3e-4, 6e-4]}
_BLOCKS_ONLY_LEARNING_RATES = [1e-3, 2e-3]


def quality_ledger(path: Path, args: argparse.Namespace, batch_size: int, eval_rows: int) -> Ledger:
    return Ledger(path, setup_of(args) | {"batch_size": batch_size, "eval_rows": eval_rows})


def require_test_split(dataset: str) -> None:
    if Path(dataset).is_file():
        raise SystemExit("Held-out loss needs test rows: give a Hub id, or a folder with train.jsonl and test.jsonl.")


def default_learning_rates(contender: Contender) -> list[float]:
    if contender.method == "lora" or contender.trains_embeddings:
        return _LEARNING_RATES.get(contender.method, _LEARNING_RATES["lisa"])
    return _BLOCKS_ONLY_LEARNING_RATES


def tune_and_repeat(
    contender: Contender, steps: int, learning_rates: list[float], seeds: int, ledger: Ledger, output_dir: Path
) -> None:
    recipe = {"name": contender.name, "flags": contender.flags, "steps": steps}

    def run_once(learning_rate: float, seed: int) -> None:
        trial = {"learning_rate": learning_rate, "seed": seed}
        if not ledger.find(recipe | trial):
            folder = fresh_folder(output_dir, "quality", contender.name, steps, learning_rate, seed)
            measured = _train_and_score(contender, steps, trial, ledger.setup, folder)
            ledger.add(recipe | trial | {"label": contender.label} | measured)

    for learning_rate in learning_rates:
        run_once(learning_rate, 0)
    for seed in range(1, seeds):
        run_once(tables.best_learning_rate(ledger.find(recipe)), seed)


def _train_and_score(contender: Contender, steps: int, trial: Record, setup: Record, folder: Path) -> Record:
    rows, test = (load_rows(setup["dataset"], setup["dataset_config"], split) for split in ("train", "test"))
    held_out = setup["eval_rows"]
    parts = {
        "train": first_rows(rows[:-held_out], steps * setup["batch_size"]),
        "validation": rows[-held_out:],
        "test": test[:held_out],
    }
    files = {name: write_jsonl(folder / f"{name}.jsonl", part) for name, part in parts.items()}
    flags = {"model_name_or_path": setup["model"], "dataset": files.pop("train"), **trial}
    flags |= {"mixed_precision": setup["mixed_precision"], "export": None if contender.ours else True}
    model, losses = folder / folder.name, folder / "losses.json"
    measured = train(contender, flags, setup["batch_size"], model)
    run_module("benchmarks.score", {"model": model, **files, "output": losses}, folder / "score.log")
    remove_weights(model)
    return measured | json.loads(losses.read_text())


def write_report(ledger: Ledger, speeds: list[Record] | None, output_dir: Path) -> str:
    results = tables.quality_results(ledger.find(), speeds)
    setup = ledger.setup
    report = (
        f"{setup['model']} on {setup['dataset']}, {setup['batch_size']} rows a step, one epoch. Validation: the last "
        f"{setup['eval_rows']} training rows. Test: the first {setup['eval_rows']} test rows.\n\n"
        f"{tables.quality_table(results)}"
    )
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / "quality.md").write_text(report)
    (output_dir / "quality.json").write_text(json.dumps({"setup": setup, "results": results}, indent=2))
    plot_quality(results, output_dir / "loss_against_seconds.png")
    return report


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, STEPS, BATCH_SIZE)
    add = parser.add_argument
    add("--contenders", nargs="*", default=[], help=f"{contenders.HELP} (default: none, only write the report)")
    add("--learning_rates", nargs="+", type=float, help="the trials (default: two, by method)")
    add("--seeds", type=positive, default=SEEDS)
    add("--eval_rows", type=positive, default=EVAL_ROWS, help="validation rows, and test rows")
    add("--results", type=Path, help="file of finished runs (default: quality.jsonl in --output_dir)")
    add("--speed", type=Path, help="speed.json of benchmarks.compare: take seconds from its tokens/s, not the clock")
    args = parser.parse_args(argv)
    require_test_split(args.dataset)
    speeds = json.loads(args.speed.read_text())["results"] if args.speed else None
    ledger = quality_ledger(args.results or args.output_dir / "quality.jsonl", args, args.batch_size, args.eval_rows)
    for contender in [parse_contender(text) for text in args.contenders]:
        learning_rates = args.learning_rates or default_learning_rates(contender)
        try:
            tune_and_repeat(contender, args.steps, learning_rates, args.seeds, ledger, args.output_dir)
        except RunFailed as error:
            raise SystemExit(f"{contender.label} failed with {error}") from None
    if not ledger.find():
        raise SystemExit(f"{ledger.path} has no run of this model, data and batch. Name some --contenders.")
    print(write_report(ledger, speeds, args.output_dir))


if __name__ == "__main__":
    main()
