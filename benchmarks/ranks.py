"""Bytes communicated a step, and memory a rank: one process against several, replicated and sharded.

    python -m benchmarks.ranks --model HuggingFaceTB/SmolLM2-135M --dataset openai/gsm8k --dataset_config main \\
        --output_dir outputs/ranks

All runs have the same global batch. Nothing is timed, so the machine may be busy. Without a GPU, ranks use gloo.
"""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

import torch

from . import tables
from .contenders import Contender, parse_contender
from .launch import RunFailed, fresh_folder, measure_machine, read_steps, remove_weights, run_module, training_flags
from .ledger import Record
from .options import benchmark_parser, positive, setup_of
from .rows import first_rows, load_rows, write_jsonl
from .tables import MIB


def bytes_a_step(totals: list[dict[str, int]]) -> dict[str, float]:
    """The mean from the first update to the last, which leaves out start-up and export but includes switches."""
    per_step = {kind: (size - totals[0].get(kind, 0)) / (len(totals) - 1) for kind, size in totals[-1].items()}
    return {kind: size for kind, size in per_step.items() if size}


def _torchrun(processes: int) -> list[str]:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={processes}",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    ]


def _measure(contender: Contender, processes: int, sharded: bool, args: argparse.Namespace, data: Path) -> Record:
    layout = "One process" if processes == 1 else f"{processes} ranks, {'sharded' if sharded else 'replicated'}"
    folder = fresh_folder(args.output_dir, contender.name, layout)
    counts = Path(f"{folder}.counts.json")
    flags = {
        "model_name_or_path": args.model,
        "dataset": data,
        "mixed_precision": args.mixed_precision,
        "fsdp": sharded,
    }
    flags = training_flags(contender, flags, args.batch_size // processes, folder)
    flags |= {"script": contender.module, "counts": counts}
    print(f"Running {folder.name}", flush=True)
    run_module("benchmarks.collectives", flags, Path(f"{folder}.log"), _torchrun(processes) if processes > 1 else ())
    remove_weights(folder)
    summary, totals = json.loads((folder / "summary.json").read_text()), json.loads(counts.read_text())
    if (summary["num_processes"], len(totals)) != (processes, args.steps):
        raise RunFailed(f"{summary['num_processes']} processes and {len(totals)} updates in {folder}")
    result = {"label": contender.label, "layout": layout, "bytes_a_step": bytes_a_step(totals)}
    result |= {name: summary[name] for name in ("state_bytes", "peak_memory_bytes")}
    return result | {"last_loss": read_steps(folder)[-1]["loss"]}


def _table_row(result: Record, single: Record) -> dict[str, str]:
    sizes = result["bytes_a_step"]
    parts = ", ".join(f"{kind} {size / MIB:,.1f}" for kind, size in sizes.items() if size >= 0.05 * MIB)
    return {
        "Run": f"{result['label']}: {result['layout'].lower()}",
        "MiB in collectives a step": f"{sum(sizes.values()) / MIB:,.1f}" + (f" ({parts})" if parts else ""),
        "Weights and state a rank, MiB": f"{result['state_bytes'] / MIB:,.0f}",
        "Against one process": f"{result['state_bytes'] / single['state_bytes']:.2f}×",
        "Peak MiB a rank": f"{result['peak_memory_bytes'] / MIB:,.0f}",
        "Last loss": f"{result['last_loss']:.4f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, steps=4, batch_size=2)
    parser.add_argument("--contenders", nargs="+", default=["lisa"], help="our methods, as for benchmarks.compare")
    parser.add_argument("--processes", type=positive, default=2)
    args = parser.parse_args(argv)
    chosen = [parse_contender(text) for text in args.contenders]
    if not all(contender.ours for contender in chosen):
        parser.error("--contenders takes only our methods")
    if args.steps < 2 or args.processes < 2 or args.batch_size % args.processes:
        parser.error("--steps and --processes must be at least 2, and --batch_size a multiple of --processes")
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif torch.cuda.device_count() < args.processes:
        parser.error('there are fewer GPUs than --processes; CUDA_VISIBLE_DEVICES="" runs the ranks on the CPU')
    rows = first_rows(load_rows(args.dataset, args.dataset_config, "train"), args.steps * args.batch_size)
    data = write_jsonl(args.output_dir / "runs" / "rows.jsonl", rows)
    results, table = [], []
    for contender in chosen:
        layouts = [(1, False), (args.processes, False), (args.processes, True)]
        try:
            runs = [_measure(contender, processes, sharded, args, data) for processes, sharded in layouts]
        except RunFailed as error:
            raise SystemExit(f"{contender.label} failed with {error}") from None
        results += runs
        table += [_table_row(run, runs[0]) for run in runs]
    setup, machine = setup_of(args, "steps"), measure_machine(args.output_dir, args.mixed_precision)
    report = f"{tables.describe(setup, machine)}\n\n{tables.markdown_table(table)}"
    (args.output_dir / "ranks.md").write_text(report)
    (args.output_dir / "ranks.json").write_text(
        json.dumps({"setup": setup, "machine": machine, "results": results}, indent=2)
    )
    print(report)


if __name__ == "__main__":
    main()
