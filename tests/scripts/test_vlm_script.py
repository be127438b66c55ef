"""Rates, groups and losses of train_vlm_layerdecay.py."""

import json
import math

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import assert_same_run, run, saved_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_vlms import TINY_VLMS

from common.optim.towers import Place
from train_vlm_layerdecay import Arguments, contrastive_loss, lr_scale, parameter_groups

SCRIPT = "train_vlm_layerdecay"


def arguments(**flags):
    return Arguments(model_name_or_path="tiny", dry_run=True, **flags)


def saved_groups(folder):
    return json.loads((folder / "param_groups.json").read_text())


def test_scales_follow_the_formula():
    args = arguments(vision_layer_decay=0.9, language_layer_decay=0.8, language_lr_scale=0.5, projector_lr_scale=7)
    assert [lr_scale(Place("vision", depth, 2), args) for depth in range(4)] == pytest.approx([0.729, 0.81, 0.9, 1])
    assert [lr_scale(Place("language", depth, 1), args) for depth in range(3)] == pytest.approx([0.32, 0.4, 0.625])
    assert lr_scale(Place(None, 0, 0), args) == 7


@pytest.mark.parametrize("name", TINY_VLMS)
def test_every_parameter_is_in_exactly_one_group(name):
    model = TINY_VLMS[name]()
    names = [name for name, _ in model.named_parameters()]
    groups = parameter_groups(model, names, arguments(vision_layer_decay=0.9, weight_decay=0.1))
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(names)
    for group in groups:
        assert all((model.get_parameter(n).ndim > 1) == (group["weight_decay"] > 0) for n in group["param_names"])
    assert [group["name"] for group in parameter_groups(model, names, arguments())] == ["all.decay", "all.no_decay"]


def test_rates_keep_their_ratios_under_a_floor_and_after_resume(vision_flags, tmp_path):
    flags = vision_flags("llava") | {
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": '{"min_lr": 5e-4}',
    }
    flags |= {"report_to": "tensorboard", "ema_decay": 0.5, "save_steps": 3}
    whole = run(SCRIPT, **flags, output_dir=tmp_path / "whole")
    resumed = run(SCRIPT, **flags, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "resumed")
    assert_same_run(whole, resumed)
    board = EventAccumulator(str(resumed / "runs" / SCRIPT)).Reload()
    base = [5e-4 + 5e-4 * (1 + math.cos(math.pi * done / 6)) / 2 for done in (3, 4, 5)]
    for title, scale in {"vision.before": 0.9**3, "language.block_02": 0.8, "projector": 1}.items():
        assert [event.value for event in board.Scalars(f"rates/{title}")] == pytest.approx(
            [scale * rate for rate in base]
        )


def test_the_first_update_of_each_group_is_its_rate(vision_flags, tmp_path):
    flags = vision_flags("clip") | {"max_steps": 1, "projector_lr_scale": 3, "adam_epsilon": 1e-12}
    out = run(SCRIPT, **flags, output_dir=tmp_path)
    start, end = (hf.AutoModel.from_pretrained(folder).state_dict() for folder in (flags["model_name_or_path"], out))
    for group in saved_groups(out):
        largest = max((end[name] - start[name]).abs().max().item() for name in group["param_names"])
        assert largest == pytest.approx(1e-3 * group["lr_scale"], rel=0.01)


@pytest.mark.parametrize(
    ("switch", "part"), [("vision", "vision_tower"), ("language", "language_model"), ("projector", "projector")]
)
def test_a_frozen_part_does_not_change(vision_flags, tmp_path, switch, part):
    flags = vision_flags("gemma3")
    out = run(SCRIPT, **flags, **{f"freeze_{switch}": True}, weight_decay=0.1, output_dir=tmp_path)
    start, end = saved_weights(flags["model_name_or_path"]), saved_weights(out)
    changed = {name for name in start if not start[name].equal(end[name])}
    assert not any(part in name for name in changed)
    assert {name for name in start if part not in name and start[name].ndim > 1} <= changed


def test_a_frozen_tower_gets_no_backward_pass(vision_flags, tmp_path):
    needs_gradient = []

    def note(module, inputs, output):
        if type(module).__name__ == "SiglipEncoderLayer":
            needs_gradient.append(output.requires_grad)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run(SCRIPT, **vision_flags("gemma3"), freeze_vision=True, gradient_checkpointing=True, output_dir=tmp_path)
    assert needs_gradient and not any(needs_gradient)


def test_the_models_own_groups_win_and_are_left_unmodified(vision_flags, tmp_path, monkeypatch, capsys):
    returned = []

    def own_groups(model):
        rest = [parameter for parameter in model.parameters() if parameter is not model.logit_scale]
        returned.extend([{"params": rest}, {"params": [model.logit_scale], "lr_scale": 5, "use_weight_decay": False}])
        return returned

    monkeypatch.setattr(hf.CLIPModel, "get_optimizer_parameters", own_groups, raising=False)
    groups = saved_groups(run(SCRIPT, **vision_flags("clip"), weight_decay=0.1, output_dir=tmp_path))
    assert [(group["lr_scale"], group["weight_decay"]) for group in groups] == [(1, 0.1), (5, 0)]
    assert groups[1]["param_names"] == ["logit_scale"]
    assert [set(group) for group in returned] == [{"params"}, {"params", "lr_scale", "use_weight_decay"}]
    assert "own groups win over --vision_layer_decay" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("own_groups", "message"),
    [
        (
            lambda model: [{"params": list(model.parameters())[1:]}],
            "leaves out 1 trainable parameters, such as logit_scale",
        ),
        (lambda model: [{"params": model.parameters()}, {"params": model.logit_scale}], "logit_scale twice"),
        (lambda model: [{"params": model.parameters(), "lr": 1}], "['lr']"),
    ],
)
def test_faulty_model_groups_are_named(vision_flags, tmp_path, monkeypatch, refusal, own_groups, message):
    monkeypatch.setattr(hf.CLIPModel, "get_optimizer_parameters", own_groups, raising=False)
    assert message in refusal(SCRIPT, **vision_flags("clip"), output_dir=tmp_path)


def test_variables_supply_defaults_and_say_so(vision_flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VIT_LAYER_DECAY_RATE", "0.5")
    monkeypatch.setenv("QLLAMA_LAYER_DECAY_RATE", "0.1")
    monkeypatch.setenv("QLLAMA_LR_SCALE", "10")
    out = run(SCRIPT, **vision_flags("clip") | {"vision_layer_decay": None, "max_steps": 1}, output_dir=tmp_path)
    scales = {group["name"]: group["lr_scale"] for group in saved_groups(out)}
    assert scales["vision.block_01.decay"] == 0.5 and scales["language.before.decay"] == 1
    printed = capsys.readouterr().out
    assert "VIT_LAYER_DECAY_RATE" in printed and "capped at 1" in printed and "adds no negatives" in printed


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_with_distinct_rows_the_loss_is_the_models_own(name):
    model, ids = TINY_VLMS[name](), torch.arange(4)
    own = model(input_ids=torch.randint(20, 200, (4, 6)), pixel_values=torch.randn(4, 3, 32, 32), return_loss=True)
    torch.testing.assert_close(contrastive_loss(model, own.image_embeds, own.text_embeds, ids, ids) / 4, own.loss)


def test_rows_that_share_an_image_or_a_caption_are_positives():
    model = TINY_VLMS["siglip"]()
    model.logit_scale.data.fill_(math.log(40))
    model.logit_bias.data.fill_(-20)
    embeddings = torch.eye(3)[[0, 0, 1, 1, 2]]
    images, captions = torch.tensor([0, 0, 1, 2, 3]), torch.tensor([0, 1, 2, 2, 3])
    assert contrastive_loss(model, embeddings, embeddings, images, captions) < 1e-6
    assert contrastive_loss(model, embeddings, embeddings, images, torch.arange(5)).item() == pytest.approx(40)


def test_recall_counts_distinct_images_and_captions():
    from contextlib import nullcontext
    from types import SimpleNamespace

    from common.model.evaluation import score_retrieval

    class Rows:
        def __len__(self):
            return 4

        def batch(self, indices):
            return {}

    # Images 0 and 1 share caption 0, and image 2 has captions 1 and 2. Image 1 looks like caption 1.
    image_ids, caption_ids = torch.tensor([0, 1, 2, 2]), torch.tensor([0, 0, 1, 2])
    images = torch.tensor([[1.0, 0, 0], [0.1, 0.9, 0], [0, 0.5, 0.8]])
    columns = images[image_ids], torch.eye(3)[caption_ids], image_ids, caption_ids
    weights = SimpleNamespace(model=torch.nn.Identity(), drop_copies=lambda: None, unquantised=nullcontext)
    args, accelerator = arguments(per_device_eval_batch_size=3), Accelerator(cpu=True)
    scores = score_retrieval(
        lambda batch: [c[batch.indices] for c in columns], lambda *_: 8, weights, Rows(), args, accelerator
    )
    AcceleratorState._reset_state(True)
    assert (scores["eval_image_to_text_r1"], scores["eval_text_to_image_r1"]) == (2 / 3, 2 / 3)
    assert scores["eval_image_to_text_r5"] == 1 and scores["eval_loss"] == 2


def test_a_language_model_is_sent_to_the_other_script(flags, tmp_path, refusal):
    assert "train_lisa.py" in refusal(SCRIPT, **flags, output_dir=tmp_path)
