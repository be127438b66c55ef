"""The flags that the benchmarks share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def benchmark_parser(description: str | None, steps: int, batch_size: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="Hub id or folder")
    add("--dataset", required=True, help="JSON-lines file; for text also a Hub id, or a folder with train.jsonl")
    add("--dataset_config", help="configuration of a Hub data set")
    add("--output_dir", type=Path, required=True)
    add("--steps", type=positive, default=steps, help="optimizer updates in a run (default: %(default)s)")
    add("--batch_size", type=positive, default=batch_size, help="rows a step (default: %(default)s)")
    add("--mixed_precision", choices=["no", "bf16"], default="no")
    return parser


def setup_of(args: argparse.Namespace, *more: str) -> dict[str, object]:
    names = ["model", "dataset", "dataset_config", "batch_size", "mixed_precision", *more]
    return {name: getattr(args, name) for name in names}
