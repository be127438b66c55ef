"""Rotation, --grad_cache, --frozen_device and --max_memory in train_vlm_layerdecay.py."""

import functools
import json
import threading
import types

import pytest
import torch
import transformers as hf
from late_device import LateStreams
from runs import assert_same_run, assert_same_weights, metrics, run, run_ranks, summary
from tiny_vlms import RETRIEVAL, TINY_VLMS, save_tiny_vlm

import train_vlm_layerdecay as script
from common.data.vision import image_check
from common.run.plan import hardware

SCRIPT = "train_vlm_layerdecay"
TURNS = {"max_instant_params": "30%linear", "reshuffle_steps": 1, "sampler": "shuffle"}
STEADY = {"adam_epsilon": 1e-4, "max_steps": 4}  # or Adam magnifies the rounding of sums taken in another order
CACHED = {"grad_cache": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


def changes(flags, out):
    auto = hf.AutoModel if flags["model_name_or_path"].name in RETRIEVAL else hf.AutoModelForImageTextToText
    start, end = (dict(auto.from_pretrained(f).named_parameters()) for f in (flags["model_name_or_path"], out))
    return {name: (end[name] - start[name]).abs().max().item() for name in start}


def test_layers_of_both_towers_take_turns_at_the_rate_of_their_depth(vision_flags, tmp_path):
    flags = vision_flags("clip") | TURNS | {"max_steps": 1, "adam_epsilon": 1e-12, "projector_lr_scale": 3}
    out = run(SCRIPT, **flags, output_dir=tmp_path)
    (line,) = metrics(out)
    assert line["active_params"] <= 0.3 * 5 * (4 * 33 * 32 + 33 * 64 + 65 * 32)
    expected = dict.fromkeys(["logit_scale", "visual_projection.weight", "text_projection.weight"], 3e-3)
    for layer in line["active"]:
        rate, blocks = (0.9, 2) if layer.startswith("vision") else (0.8, 3)
        expected[f"{layer}.weight"] = 1e-3 * rate ** (blocks - int(layer.split("layers.")[1][0]))
    moved = {name: change for name, change in changes(flags, out).items() if change and not name.endswith("bias")}
    assert moved == pytest.approx(expected, rel=0.01)
    assert {layer.partition("_")[0] for layer in line["active"]} == {"vision", "text"}


def test_rotation_respects_frozen_towers_and_the_models_own_groups(vision_flags, tmp_path, monkeypatch):
    def own_groups(model):
        return [{"params": model.parameters(), "lr_scale": 2}]

    monkeypatch.setattr(hf.CLIPModel, "get_optimizer_parameters", own_groups, raising=False)
    flags = vision_flags("clip") | TURNS | {"max_instant_params": "50%linear", "freeze_vision": True}
    out = run(SCRIPT, **flags, train_embeddings=True, output_dir=tmp_path)
    for name, change in changes(flags, out).items():
        assert bool(change) != name.startswith("vision_model") or name.endswith("k_proj.bias"), name
    assert [group["lr_scale"] for group in json.loads((out / "param_groups.json").read_text())] == [2]


def test_name_rules_decide_which_layers_take_turns():
    rules = [{"match": "text_model.encoder.layers.2", "tower": "projector"}]
    args = script.Arguments(model_name_or_path="tiny", dry_run=True, layer_rules=rules)
    layers = script.tower_layers(TINY_VLMS["clip"](), args)
    assert len(layers) == 4 * 6 and not any("layers.2" in layer for layer in layers)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llava", {"frozen_dtype": "bf16", "churn_percent": 50, "secondary_device": "cpu"}),
        ("dual_encoder", CACHED | {"optim": "adafactor", "reshuffle_steps": 2, "log_layer_norms": True}),
    ],
)
def test_a_rotating_run_resumes_exactly(vision_flags, tmp_path, name, more):
    flags = vision_flags(name) | TURNS | {"optimizer_state": "keep", "ema_decay": 0.7, "save_steps": 3} | more
    whole = run(SCRIPT, **flags, output_dir=tmp_path / "whole")
    assert_same_run(
        whole, run(SCRIPT, **flags, resume_from_checkpoint=whole / "checkpoint-3", output_dir=tmp_path / "on")
    )
    assert (whole / "layer_norms.jsonl").exists() == ("log_layer_norms" in more)


def test_two_ranks_rotate_as_one_though_some_rows_have_no_image(vision_flags, tmp_path):
    flags = vision_flags("llava") | TURNS | STEADY | {"ema_decay": 0.7}
    one = run(SCRIPT, **flags, output_dir=tmp_path / "one")
    flags |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    for fsdp in (False, True):
        two = run_ranks(SCRIPT, **flags, fsdp=fsdp, output_dir=tmp_path / f"fsdp {fsdp}")
        assert_same_weights(one, two, tolerance=2e-5)
        assert_same_weights(one / "ema", two / "ema", tolerance=2e-5)


def assert_close(first, second):
    assert_same_weights(first, second, tolerance=2e-5)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in metrics(second)] == pytest.approx(
            [line[key] for line in metrics(first)], rel=1e-3
        )


@pytest.mark.parametrize(("name", "fsdp"), [("clip", False), ("siglip", True)])
def test_grad_cache_equals_one_large_batch(vision_flags, tmp_path, name, fsdp):
    flags = vision_flags(name) | STEADY
    large = run(SCRIPT, **flags | {"per_device_train_batch_size": 8}, output_dir=tmp_path / "large")
    assert_close(large, run(SCRIPT, **flags | CACHED, output_dir=tmp_path / "cached"))
    halves = CACHED | {"gradient_accumulation_steps": 2, "fsdp": fsdp}
    assert_close(large, run_ranks(SCRIPT, **flags | halves, output_dir=tmp_path / "two"))


def keep_every_graph():
    """In place of the cache: one backward pass through all of the step's rows, under the same dropout masks."""

    def backward(step, embed, pair_loss, accelerator):
        columns = zip(*map(embed, step.batches), strict=True)
        loss = pair_loss(*map(torch.cat, columns)) / accelerator.num_processes / step.targets
        loss.backward()
        return loss.detach()

    script.retrieval.backward_with_cache = backward


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_grad_cache_is_exact_with_dropout(vision_flags, tmp_path, name, ranks):
    config = hf.AutoConfig.from_pretrained(save_tiny_vlm(name, tmp_path / "model"))
    config.text_config.attention_dropout = config.vision_config.attention_dropout = 0.5
    config.save_pretrained(tmp_path / "model")
    flags = vision_flags(name) | STEADY | CACHED | {"model_name_or_path": tmp_path / "model", "max_steps": 2}
    kept = run_ranks(SCRIPT, ranks, keep_every_graph, **flags, output_dir=tmp_path / "kept")
    assert_close(kept, run_ranks(SCRIPT, ranks, **flags, gradient_checkpointing=True, output_dir=tmp_path / "cached"))


@pytest.mark.parametrize(
    ("name", "more"),
    [("smolvlm", {"optim": "adafactor"}), ("siglip", TURNS | CACHED | {"gradient_checkpointing": True})],
)
def test_weights_that_wait_train_as_resident_ones(vision_flags, tmp_path, monkeypatch, name, more):
    streams = LateStreams(monkeypatch)
    flags = vision_flags(name) | {"max_steps": 3} | more
    resident = run(SCRIPT, **flags, output_dir=tmp_path / "resident")
    assert_same_weights(resident, run(SCRIPT, **flags, frozen_device="disk", output_dir=tmp_path / "waits"), 1e-6)
    assert streams.sizes


def planned(flags, folder, **more):
    return json.loads((run(SCRIPT, **flags | more, dry_run=True, output_dir=folder) / "plan.json").read_text())


def test_max_memory_splits_a_step_only_where_that_keeps_its_negatives(vision_flags, tmp_path, monkeypatch, refusal):
    monkeypatch.setitem(hardware._RESERVES, "gpu", (0, 0))
    monkeypatch.setattr(script, "Outline", functools.partial(script.Outline, traces={}))  # the plans share them
    flags = {"model_name_or_path": vision_flags("clip")["model_name_or_path"], "optim": "adafactor", "max_steps": 1}
    flags |= {"eval_dataset_size": 0, "gradient_checkpointing": False, "frozen_device": "cpu", "offload_active": True}
    limit = planned(flags | CACHED, tmp_path)["peak_memory_bytes"]
    flags["max_memory"] = f"{limit // 1000 + 1}KB"
    chosen = planned(flags, tmp_path, grad_cache=True)["chosen"]
    assert (chosen["per_device_train_batch_size"], chosen["gradient_accumulation_steps"]) == (2, 4)
    message = refusal(SCRIPT, **flags, dry_run=True, output_dir=tmp_path)
    assert "No memory flags" in message and "would fit with --grad_cache" in message and "with --optim" not in message


def test_retrieval_scores_are_the_exports_under_nf4(vision_flags, tmp_path):
    flags = vision_flags("clip") | {"max_steps": 2}
    out = run(SCRIPT, **flags | TURNS, frozen_dtype="nf4", output_dir=tmp_path / "run")
    scores = summary(run(SCRIPT, **flags | {"model_name_or_path": out}, eval_only=True, output_dir=tmp_path / "scores"))
    assert scores["eval_loss"] == pytest.approx(summary(out)["eval_loss"], 1e-5)


def test_a_dual_encoders_towers_are_recomputed(vision_flags, tmp_path):
    flags = vision_flags("dual_encoder") | {"max_steps": 2}
    plain = run(SCRIPT, **flags, output_dir=tmp_path / "plain")
    assert_same_weights(plain, run(SCRIPT, **flags, gradient_checkpointing=True, output_dir=tmp_path / "lean"), 1e-6)
    kept, recomputed = (planned(flags, tmp_path, gradient_checkpointing=on)["parts"] for on in (False, True))
    assert recomputed["activations"] < kept["activations"]


def test_a_plan_counts_the_steps_of_small_data(vision_flags, tmp_path, capsys):
    flags = vision_flags("llava") | TURNS | {"max_steps": None, "reshuffle_steps": 10}
    run(SCRIPT, **flags, output_dir=tmp_path / "run")
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "will never train" in line]
    planned(flags, tmp_path)
    assert warning in capsys.readouterr().out


def test_the_planner_runs_the_scripts_loss_on_all_contrasted_rows(vision_flags, tmp_path, monkeypatch):
    def wasteful(model, images, texts, image_ids, caption_ids):
        return (images @ texts.T).repeat(1000, 1000).sum()

    monkeypatch.setattr(script, "contrastive_loss", wasteful)
    plan = planned(vision_flags("clip") | CACHED, tmp_path, dry_run_processes=2, per_device_eval_batch_size=1)
    assert plan["parts"]["activations"] == pytest.approx(4 * 16_000**2, rel=0.01)


@pytest.mark.parametrize("name", ["smolvlm", "llava", "clip"])
def test_a_frozen_vision_tower_builds_no_graph(vision_flags, tmp_path, name):
    tower, needs_gradient = [], []

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            tower.append(True)
        elif isinstance(module, torch.nn.Linear) and tower and len(needs_gradient) < 6:  # those of its first block
            needs_gradient.append(output.requires_grad)

    flags = vision_flags(name) | {"eval_dataset": None, "eval_dataset_size": 0, "per_device_train_batch_size": 9}
    with torch.nn.modules.module.register_module_forward_hook(note):
        run(SCRIPT, **flags | {"max_steps": 1}, freeze_vision=True, gradient_checkpointing=True, output_dir=tmp_path)
    assert needs_gradient == [False] * 6


def test_images_are_checked_side_by_side_and_come_back_in_order(monkeypatch):
    together = threading.Barrier(4, timeout=20)

    def decode(content, side):
        together.wait()
        return types.SimpleNamespace(size=(len(content), 1)), 0

    monkeypatch.setattr(image_check.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(image_check, "decode_image", decode)
    rows = [(str(size), types.SimpleNamespace(images=[bytes(size)])) for size in range(48)]
    sizes = [(place, check.result().size[0]) for place, _, (check,) in image_check.check_ahead(rows)]
    assert sizes == [(str(size), size) for size in range(48)]


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("llava", {"grad_cache": True}, "--grad_cache has no effect with --task chat"),
        ("clip", {"reshuffle_steps": 1}, "--reshuffle_steps has no effect without --max_instant_params"),
        ("clip", {"frozen_dtype": "nf4"}, "--frozen_dtype has no effect"),
        ("clip", {"frozen_dtype": "nf4", "frozen_device": "disk"}, "--frozen_dtype has no effect"),
        ("clip", {"max_instant_params": 0.002}, "beside the 1,025 of the projector"),
        ("clip", TURNS | {"freeze_vision": True, "freeze_language": True}, "no linear layer of a tower trains"),
    ],
)
def test_refusals(vision_flags, tmp_path, refusal, name, given, words):
    assert words in refusal(SCRIPT, **vision_flags(name) | given, output_dir=tmp_path)
