"""How the time and memory of preparing text data grow with its size.

    python -m benchmarks.data_scale

Each size is prepared in a fresh process from generated words, with an empty cache. Time is CPU seconds, so other
load barely changes it. Private memory is Linux's RssAnon, which leaves out the memory-mapped cache.
Exits with 1 if ten times the data takes over 12 times the time or 1.5 times the memory.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _sentences() -> Iterator[str]:
    generator = random.Random(0)
    syllables = ["the", "an", "in", "er", "on", "re", "at", "st", "or", "al", "ing", "is", "to", "be", "con", "ly"]
    words = ["".join(generator.choices(syllables, k=generator.randint(1, 4))) for _ in range(20_000)]
    while True:
        yield " ".join(generator.choices(words, k=generator.randint(4, 12))).capitalize() + "."


def _write(path: Path, size: int) -> None:
    """`size` rows of JSON Lines, or megabytes of text."""
    sentences = _sentences()
    with path.open("wb") as file:
        if path.suffix == ".jsonl":
            for _ in range(size):
                file.write(json.dumps({"prompt": next(sentences), "response": next(sentences)}).encode() + b"\n")
        else:
            while file.tell() < size * 10**6:
                file.write(" ".join(itertools.islice(sentences, 6)).encode() + b"\n\n")


def _private_mib() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure(path: Path, tokenizer_name: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    from common.args import TrainingArguments
    from common.data import load_text_data

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    args = TrainingArguments(
        model_name_or_path=tokenizer_name,
        dataset=str(path),
        output_dir="-",
        cache_dir=str(path.parent),
        max_length=1024,
    )
    result = {"mib_before": _private_mib(), "mib": 0.0}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            result["mib"] = max(result["mib"], _private_mib())

    threading.Thread(target=watch, daemon=True).start()
    for name in ("seconds", "cached_seconds"):
        start = time.process_time()
        result["rows"] = len(load_text_data(args, tokenizer).train)
        result[name] = time.process_time() - start
    done.set()
    return result | {"mib": max(result["mib"], _private_mib())}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller JSON Lines file")
    parser.add_argument("--megabytes", type=int, default=20, help="the smaller text file")
    options = parser.parse_args(argv)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print("| Data | Training rows | CPU seconds | Again, cached | Peak private MiB | Of it, before reading |")
    print("|---|---|---|---|---|---|")
    within_bounds = True
    for name, unit, small in [
        ("data.jsonl", "JSONL rows", options.rows),
        ("data.txt", "MB of text", options.megabytes),
    ]:
        results = []
        for size in (small, 10 * small):
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                _write(Path(folder, name), size)
                one = fresh.submit(_measure, Path(folder, name), options.tokenizer).result()
            results.append(one)
            times = f"{one['seconds']:.1f} | {one['cached_seconds']:.1f}"
            print(
                f"| {size:,} {unit} | {one['rows']:,} | {times} | {one['mib']:.0f} | {one['mib_before']:.0f} |",
                flush=True,
            )
        seconds, memory = (results[1][key] / results[0][key] for key in ("seconds", "mib"))
        print(f"| Growth | | {seconds:.1f}× | | {memory:.2f}× | |", flush=True)
        within_bounds = within_bounds and seconds <= 12 and memory <= 1.5
    sys.exit(0 if within_bounds else 1)


if __name__ == "__main__":
    main()
