import pytest
import torch
from accelerate.state import AcceleratorState
from runs import ROOT, TRAIN_ROWS, assert_same_weights, run, saved_weights
from tiny_models import tiny_model, write_rows
from tiny_tokenizers import tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@pytest.fixture(autouse=True)
def fresh_process_state():
    yield
    AcceleratorState._reset_state(True)


@pytest.fixture
def base(tmp_path):
    tokenizer = tiny_tokenizer()
    tiny_model("llama").save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "base"


def test_the_minimal_loop_gives_the_scripts_weights(base, tmp_path):
    turns = [zip(("user", "assistant"), row.values(), strict=True) for row in TRAIN_ROWS]
    rows = [{"messages": [{"role": role, "content": text} for role, text in row]} for row in turns]
    flags = {"model_name_or_path": base, "dataset": write_rows(tmp_path / "rows.jsonl", rows)}
    flags |= {"learning_rate": 1e-3, "epochs": 2}
    recipe = {"config": ROOT / "configs/recommended.yaml", "eval_dataset_size": 0, "report_to": "none"}
    recipe |= {"replay_weight": 0, "load_best_model_at_end": False, "compare_with_base": False}
    script = run("train_random_linear", **flags | recipe, output_dir=tmp_path / "script")
    minimal = run("examples.minimal", **flags, output_dir=tmp_path / "minimal")
    assert_same_weights(script, minimal, tolerance=2e-5)
    assert saved_weights(minimal)["lm_head.weight"].dist(saved_weights(base)["lm_head.weight"]) > 0.01


def test_grpo_raises_a_reward_with_the_weights_on_disk(base, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    rewards = []

    def low_tokens(completion_ids, **_):
        rewards.append([float(torch.tensor(ids).lt(100).float().mean()) for ids in completion_ids])
        return rewards[-1]

    monkeypatch.setattr("examples.trl_grpo.is_right", low_tokens)
    flags = {"model_name_or_path": base, "max_steps": 20, "learning_rate": 3e-2, "frozen_device": "disk"}
    trained = saved_weights(run("examples.trl_grpo", **flags, output_dir=tmp_path / "out"))
    assert torch.tensor(rewards[-3:]).mean() > torch.tensor(rewards[:3]).mean() + 0.2
    assert not any(trained[name].equal(weight) for name, weight in saved_weights(base).items())
