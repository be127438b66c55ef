"""Speed and memory of our scripts and their peers, on the same rows and device.

    python -m benchmarks.compare --model HuggingFaceTB/SmolLM2-135M --dataset openai/gsm8k --dataset_config main \\
        --output_dir outputs/compare

Contenders take turns, so that a change in the machine's load reaches all of them. Finished runs in --output_dir are
kept and reported, so a second call can add contenders or repeats. After a change to the code, use a new folder.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import transformers

from . import contenders, tables
from .contenders import CONTENDERS, LORA_RANK, Contender, parse_contender
from .flops import Workload
from .launch import RunFailed, fresh_folder, measure_machine, read_steps, remove_weights, train
from .ledger import Ledger, Record
from .options import benchmark_parser, positive, setup_of
from .plots import plot_memory, plot_speed
from .rows import first_rows, load_rows, tokenize, write_jsonl

_DEFAULT_CONTENDERS = [
    *(
        name
        for name, each in CONTENDERS.items()
        if not name.startswith(("trl_lora", "trl_full")) and not each.keep_heap
    ),
    "trainer_lisa_1row_heap",
    "trainer_lora_1row_heap",
]


def _parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = benchmark_parser(__doc__, steps=12, batch_size=8)
    add = parser.add_argument
    add("--contenders", nargs="*", default=_DEFAULT_CONTENDERS, help=contenders.HELP)
    add("--repeats", type=positive, default=3, help="runs of each contender, each with its own seed")
    add("--attn_implementation", help="for all contenders; flash attention speeds up TRL's padding-free layout")
    return parser.parse_args(argv)


def _measure(contender: Contender, seed: int, args: argparse.Namespace, data: Path, workload: Workload) -> Record:
    folder = fresh_folder(args.output_dir, contender.name, seed)
    flags = {"model_name_or_path": args.model, "dataset": data, "seed": seed, "mixed_precision": args.mixed_precision}
    if args.attn_implementation:
        flags["attn_implementation"] = args.attn_implementation
    measured = train(contender, flags, args.batch_size, folder)
    remove_weights(folder)
    # A row's last token predicts nothing, so a contender may leave it out.
    if abs(measured["train_tokens"] - workload.tokens) > args.steps * args.batch_size:
        raise RunFailed(f"other tokens than its peers: {measured['train_tokens']}, not {workload.tokens}")
    steps = read_steps(folder)
    rotates = contender.method not in ("full", "lora")
    rank = contender.flags.get("lora_r", LORA_RANK) if contender.method == "lora" else 0
    flops = mean(
        workload.useful_flops(step["active"] if rotates else None, contender.trains_embeddings, rank) for step in steps
    )
    return measured | {"train_tokens": workload.tokens, "useful_flops": flops, "steps": steps}


def _compare_speed(chosen: list[Contender], args: argparse.Namespace) -> dict[str, str]:
    """Write the report. Return why contenders failed: one that runs out of memory must not end the others."""
    rows = first_rows(load_rows(args.dataset, args.dataset_config, "train"), args.steps * args.batch_size)
    data = write_jsonl(args.output_dir / "runs" / "rows.jsonl", rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    workload = Workload.of(
        transformers.AutoConfig.from_pretrained(args.model), [tokenize(row, tokenizer) for row in rows]
    )
    machine = measure_machine(args.output_dir, args.mixed_precision)
    setup = setup_of(args, "steps", "attn_implementation") | {"device": machine["device"]}
    ledger = Ledger(args.output_dir / "speed.jsonl", setup)
    failures: dict[str, str] = {}
    for seed in range(args.repeats):
        for contender in chosen:
            key = {"name": contender.name, "flags": contender.flags, "seed": seed}
            if contender.label in failures or ledger.find(key):
                continue
            try:
                measured = _measure(contender, seed, args, data, workload)
            except RunFailed as error:
                failures[contender.label] = str(error)
            else:
                ledger.add(key | {"label": contender.label, "ours": contender.ours, "machine": machine} | measured)
    records = ledger.find()
    if not records:
        return failures
    machines = [machine, *(record["machine"] for record in records)]
    machine = max(machines, key=lambda measured: measured["matmul_flops_per_second"])
    matmul_rate = machine["matmul_flops_per_second"]
    results = tables.speed_results(records, matmul_rate)
    report = f"{tables.describe(setup, machine)} Matrix multiply: {matmul_rate / 1e9:,.0f} GFLOP/s.\n\n"
    report += tables.speed_table(results, reference="lisa")
    report += "".join(f"\n{label} failed with {reason}\n" for label, reason in failures.items())
    (args.output_dir / "speed.md").write_text(report)
    content = {"setup": setup, "machine": machine, "results": results, "failures": failures}
    (args.output_dir / "speed.json").write_text(json.dumps(content, indent=2))
    plot_speed(results, args.output_dir / "speed.png")
    plot_memory(results, args.output_dir / "memory_against_step.png")
    print(report)
    return failures


def main(argv: list[str] | None = None) -> None:
    args = _parse_args(argv)
    failures = _compare_speed([parse_contender(text) for text in args.contenders], args)
    if failures:
        raise SystemExit("\n".join(f"{label} failed with {reason}" for label, reason in failures.items()))


if __name__ == "__main__":
    main()
