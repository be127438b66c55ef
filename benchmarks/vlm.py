"""Speed and memory of train_vlm_layerdecay.py against transformers' Trainer, on the same SmolVLM run.

    python -m benchmarks.vlm --model HuggingFaceTB/SmolVLM-256M-Instruct --dataset rows.jsonl --output_dir outputs/vlm

The rows hold `image` (a path from the file's folder), `question` and `answer`. Both sides train every parameter.
"""

import json
from pathlib import Path

from . import tables
from .contenders import Contender
from .launch import RunFailed, fresh_folder, measure_machine, read_steps, remove_weights, train
from .ledger import Record
from .options import benchmark_parser, positive, setup_of
from .rows import first_rows, read_jsonl, write_jsonl

_DECAY = {"vision_layer_decay": 0.9, "language_layer_decay": 0.9}
_CONTENDERS = [
    Contender("trainer", "Trainer", "benchmarks.vlm_peer", {}),
    Contender("layer_decay", "Our layer decay", "train_vlm_layerdecay", _DECAY),
]


def main(argv: list[str] | None = None) -> None:
    parser = benchmark_parser(__doc__, steps=12, batch_size=6)
    parser.add_argument("--image_size", type=positive, default=128)
    parser.add_argument("--repeats", type=positive, default=3)
    args = parser.parse_args(argv)
    source = Path(args.dataset).resolve()
    if not source.is_file():
        parser.error(f"--dataset {args.dataset} is not a file")
    rows = first_rows(read_jsonl(source), args.steps * args.batch_size)
    rows = [row | {"image": str(source.parent / row["image"])} for row in rows]
    flags = {"model_name_or_path": args.model, "dataset": write_jsonl(args.output_dir / "runs" / "rows.jsonl", rows)}
    flags |= {"image_size": args.image_size, "mixed_precision": args.mixed_precision}
    records: list[Record] = []
    for seed in range(args.repeats):
        for contender in _CONTENDERS:
            folder = fresh_folder(args.output_dir, contender.name, seed)
            try:
                measured = train(contender, flags | {"seed": seed}, args.batch_size, folder)
            except RunFailed as error:
                raise SystemExit(f"{contender.label} failed with {error}") from None
            remove_weights(folder)
            records.append(vars(contender) | measured | {"ours": contender.ours, "steps": read_steps(folder)})
    # Both sides are credited with the same tokens. They may differ in how a row ends, but in nothing else.
    counts = [record["train_tokens"] for record in records]
    if max(counts) - min(counts) > len(rows):
        raise SystemExit(f"The runs saw different tokens, {counts}, so they cannot be compared.")
    results = tables.speed_results([record | {"train_tokens": min(counts)} for record in records])
    setup, machine = setup_of(args, "steps", "image_size"), measure_machine(args.output_dir, args.mixed_precision)
    report = f"{tables.describe(setup, machine)} Images of {args.image_size} px.\n\n"
    report += tables.speed_table(results, reference="layer_decay")
    (args.output_dir / "vlm.md").write_text(report)
    (args.output_dir / "vlm.json").write_text(
        json.dumps({"setup": setup, "machine": machine, "results": results}, indent=2)
    )
    print(report)


if __name__ == "__main__":
    main()
