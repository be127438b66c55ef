"""How --eval_generate fills its batches. test_evaluation.py shows that batches do not change the answers."""

from runs import run
from tiny_models import write_rows
from transformers import GenerationMixin


def test_short_prompts_fill_the_room_of_long_ones(flags, tmp_path, monkeypatch):
    rows = [{"question": "1+1" if number % 6 else "1+" * 30, "answer": "2"} for number in range(12)]
    shapes, generate = [], GenerationMixin.generate

    def noted(model, input_ids, **options):
        shapes.append(input_ids.shape)
        return generate(model, input_ids=input_ids, **options)

    monkeypatch.setattr(GenerationMixin, "generate", noted)
    scoring = {"eval_only": True, "eval_generate": True, "max_new_tokens": 2, "per_device_eval_batch_size": 2}
    held_out = write_rows(tmp_path / "rows.jsonl", rows)
    run("train_lisa", **flags | scoring | {"eval_dataset": held_out}, output_dir=tmp_path / "out")
    long, short = shapes[-2:]
    assert (long[0], short[0]) == (2, 10) and short[0] * (short[1] + 2) <= 2 * (long[1] + 2)
