"""--dry_run: against real runs, against the limits for LLaMA-2-7B, and against sums worked out by hand."""

import importlib
import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from emulator import on_emulator
from runs import TRAIN_ROWS, run
from tiny_models import CONFIGS, IDS, SIZES, tiny_model, write_rows
from tiny_tokenizers import CHATML, tiny_tokenizer
from tiny_vlms import TINY_VLMS
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig, Mamba2Config, Qwen3_5TextConfig
from transformers.models.llama import modeling_llama

from benchmarks.paper_memory import ARCHITECTURES, plan
from benchmarks.plan_check import CASES, GPU_CASES, peak_tensor_bytes, planned_and_measured
from common.model import samples
from common.run.plan import hardware, loops, planner, timing, trace

SMALL = {"max_length": 32, "per_device_train_batch_size": 2, "eval_dataset_size": 0, "mixed_precision": "no"}
FULL = SMALL | {"method": "full"}
MAMBA = IDS | {"hidden_size": 32, "num_heads": 1, "head_dim": 64, "state_size": 512, "n_groups": 1, "chunk_size": 64}
# The tiny Llama: embeddings, head, and a block's linear weights. Each block has two norms, and the model one more.
EMBEDDINGS, LINEAR = 288 * 32, 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64
BLOCK = LINEAR + 2 * 32
TOTAL = 2 * EMBEDDINGS + 32 + 4 * BLOCK


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuBLAS's workspace is larger than these models")
@pytest.mark.parametrize(
    "name", ["lisa", "lisa_24gb_recipe", "linear_int8_8bit", "retrieval", "recipe_linear_attention"]
)
def test_plan_is_within_a_tenth_of_a_real_run(name, tmp_path):
    # Its import may log an exception, which pytest would keep with the frames and weights of the run.
    importlib.import_module("bitsandbytes")
    planned, measured = planned_and_measured(CASES[name], width=64, steps=2, folder=tmp_path)
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("name", GPU_CASES)
def test_plan_is_within_a_tenth_of_a_run_on_the_emulator(name, tmp_path):
    planned, measured = on_emulator(planned_and_measured, GPU_CASES[name], width=64, steps=2, folder=tmp_path)
    assert planned == pytest.approx(measured, rel=0.1)


def test_a_plan_with_data_has_its_rows_and_the_runs_length(flags, tmp_path, capsys):
    rows = [*TRAIN_ROWS[:19], {"question": "1+" * 50, "answer": "50"}]
    flags = flags | {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": None, "num_train_epochs": 2}
    planned = json.loads((run("train_lisa", **flags, dry_run=True, output_dir=tmp_path) / "plan.json").read_text())
    output = capsys.readouterr().out
    real = json.loads((run("train_lisa", **flags, output_dir=tmp_path / "run") / "summary.json").read_text())
    assert (planned["steps"], planned["rows_per_step"]) == (10, 4) and planned["longest_row"] > 100
    assert planned["tokens_per_step"] == round(real["train_tokens"] / 10)
    assert "Example, with targets in" in output and "for 10 steps" in output and "limited by the GPU" in output


def test_the_time_follows_the_arithmetic_the_bus_and_the_disk():
    """Against the usual count: two operations for each weight and token in each product that the weight is in."""
    config = LlamaConfig(hidden_size=8192, intermediate_size=32768, num_hidden_layers=2, dtype="bfloat16")
    flags = {"method": "full", "optim": "adafactor", "max_length": 512, "eval_dataset_size": 0}
    large = plan(config, flags | {"per_device_train_batch_size": 64})
    weights, speeds = large["total_params"] - 32000 * 8192, large["speeds"]
    assert 1 < large["step_seconds"] / (6 * weights * 64 * 512 / speeds["flops_per_second"]) < 1.25  # and all else
    flags |= {"per_device_train_batch_size": 1, "gradient_checkpointing": True}
    streamed, on_disk = (plan(config, flags | {"frozen_device": place}) for place in ("cpu", "disk"))
    assert [one["bound_by"] for one in (large, streamed, on_disk)] == ["card", "bus", "disk"]
    # In bytes a weight: twice up and its gradient down; then both up for the update, and the weight down.
    assert streamed["step_seconds"] == pytest.approx(14 * weights / speeds["bus_bytes_per_second"], rel=0.1)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llama", {"frozen_device": "cpu"}),
        ("mixture", {"frozen_device": "cpu", "offload_activations": True, "max_chunk_tokens": 32}),
        ("llama", {"max_instant_params": "5%linear"}),
    ],
    ids=str,
)
def test_a_trace_with_stand_ins_gives_the_plan_of_a_whole_one(name, more, monkeypatch):
    config, left_out = CONFIGS[name](), []
    config.num_hidden_layers = 10
    flags = SMALL | {"optim": "spectral", "train_embeddings": True, "gradient_checkpointing": True, "max_steps": 5}
    use_stand_ins = trace.use_stand_ins
    monkeypatch.setattr(trace, "use_stand_ins", lambda *args: left_out.append(use_stand_ins(*args)) or left_out[-1])
    monkeypatch.setattr(
        timing, "find_speeds", lambda *_: [replace(hardware.RTX_3060, kernels_per_second=1e15, solver_seconds=0)]
    )
    short = plan(config, flags | more, "train_random_linear")
    monkeypatch.setattr(trace, "use_stand_ins", lambda *_: set())
    monkeypatch.setattr(trace.MemoryTrace, "_most_demanding", lambda self, active: active)
    whole = plan(config, flags | more, "train_random_linear")
    assert any(left_out) and short["busy_seconds"] == pytest.approx(whole["busy_seconds"], rel=0.05)
    assert 1 <= short["peak_memory_bytes"] / whole["peak_memory_bytes"] < 1.1
    assert short["host"] == whole["host"]


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ["linear_attention", "windowed"])
def test_a_loop_that_runs_once_gives_the_plan_of_a_whole_trace(name, recomputes, monkeypatch):
    linear = Qwen3_5TextConfig(**SIZES, head_dim=8, linear_key_head_dim=16, linear_value_head_dim=16)
    config, runs = linear if name == "linear_attention" else CONFIGS[name](), []
    flags = FULL | {"max_length": 128, "gradient_checkpointing": recomputes, "eval_dataset_size": 2}
    measure = loops._measure
    monkeypatch.setattr(loops, "_measure", lambda *args: runs.append(None) or measure(*args))
    short = plan(config, flags)
    monkeypatch.setattr(loops, "_LOOPS", ())
    whole = plan(config, flags)
    assert runs and short["activations_from"] == "fake tensors"
    assert short["phases"] == pytest.approx(whole["phases"], rel=0.02)
    assert short["busy_seconds"] == pytest.approx(whole["busy_seconds"], rel=0.02)


def test_replayed_rows_that_cannot_be_joined_upload_the_weights_again():
    flags = SMALL | {"frozen_device": "cpu", "optim": "spectral", "max_steps": 4}
    for name, is_joined in {"llama": True, "convolutional": False}.items():
        plain, replayed = (plan(CONFIGS[name](), flags | more) for more in ({}, {"replay_weight": 1}))
        assert (replayed["busy_seconds"]["bus"] / plain["busy_seconds"]["bus"] < 1.1) == is_joined


@pytest.mark.parametrize("was_taught", [False, True])
def test_a_template_makes_a_chat_model_only_if_the_model_stops_at_its_end(was_taught, flags, tmp_path):
    tokenizer, flags = tiny_tokenizer(CHATML), flags | {"model_name_or_path": tmp_path, "replay_weight": 1}
    stops = [1, tokenizer.convert_tokens_to_ids("<|im_end|>")][: 1 + was_taught]
    for part in (tiny_model("llama"), tokenizer, GenerationConfig(eos_token_id=stops)):
        part.save_pretrained(tmp_path)
    flags |= {"max_steps": 1, "per_device_train_batch_size": 21}
    real = json.loads((run("train_lisa", **flags, output_dir=tmp_path / "run") / "summary.json").read_text())["replay"]
    planned = []
    with patch.object(planner, "report_plan", lambda work, _: planned.append(work.replayed)):
        run("train_lisa", **flags, dry_run=True, output_dir=tmp_path / "plan")
    assert planned[0].rows == real["rows_per_step"]
    assert (planned[0].longest > 41) == (real["tokens"] > 41 * real["rows"]) == was_taught


def test_the_rows_of_a_replay_dataset_are_planned_as_the_run_answers_them(flags, tmp_path, monkeypatch):
    prompts = write_rows(tmp_path / "keep.jsonl", [{"prompt": f"Why {number}?"} for number in range(40)])
    flags, batches, planned = flags | {"replay_weight": 1, "replay_dataset": prompts, "max_steps": 48}, [], []
    write = samples.continue_prompts
    monkeypatch.setattr(samples, "continue_prompts", lambda *args: batches.append(len(args[1])) or write(*args))
    run("train_lisa", **flags, output_dir=tmp_path / "run")
    monkeypatch.setattr(planner, "report_plan", lambda work, _: planned.append(work.replayed))
    run("train_lisa", **flags, dry_run=True, output_dir=tmp_path / "plan")
    assert planned[0].sampled == sum(batches) and planned[0].together == max(batches)


def test_each_rank_is_planned_to_sample_its_share_of_the_pool_at_once():
    flags = SMALL | {"replay_weight": 1, "max_steps": 6400, "dry_run_processes": 8}  # a row a step, and a pool of 320
    sizes = [plan(CONFIGS["llama"](), flags | {"sampling_batch_size": n})["phases"]["sampling"] for n in (39, 40, 41)]
    assert sizes[0] < sizes[1] == sizes[2]


def test_replay_is_planned():
    flags = SMALL | {"max_length": 320, "max_steps": 400, "eval_dataset_size": 4, "per_device_eval_batch_size": 1}
    config = LlamaConfig(hidden_size=2048, intermediate_size=2048, num_hidden_layers=8, vocab_size=512)
    plain, few, many = (
        plan(config, flags | more)
        for more in (
            {},
            {"replay_weight": 1, "sampling_batch_size": 16},
            {"replay_weight": 1, "sampling_batch_size": 32},
        )
    )
    activations = [one["phases"]["forward and backward"] - one["phases"]["switch"] for one in (plain, few)]
    assert activations[1] > activations[0] and few["step_seconds"] > plain["step_seconds"]
    cache = 16 * 41 * 8 * 2 * 2048 * 4  # rows, tokens, blocks, keys and values, their width, and fp32
    assert 1 < (many["phases"]["sampling"] - few["phases"]["sampling"]) / cache < 2.5
    assert not plain["sampling_seconds"] and few["sampling_seconds"] == pytest.approx(2 * many["sampling_seconds"], 0.3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuBLAS's workspace is larger than these models")
def test_a_recurrent_models_sampling_is_planned_within_a_tenth(flags, tmp_path):
    for part in (AutoModelForCausalLM.from_config(Mamba2Config(**MAMBA, num_hidden_layers=6)), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    flags = flags | {"model_name_or_path": tmp_path / "model", "output_dir": tmp_path / "out", "max_steps": 1}
    flags |= {"replay_weight": 1, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    planned = json.loads((run("train_lisa", **flags, dry_run=True, dry_run_device="cpu") / "plan.json").read_text())
    assert planned["peak_phase"] == "sampling"
    assert planned["peak_memory_bytes"] == pytest.approx(peak_tensor_bytes("train_lisa", flags), rel=0.1)


def test_recurrent_states_are_planned_for_a_measured_rate_and_for_answers():
    flags = SMALL | {"learning_rate": "auto", "eval_generate": True, "eval_dataset_size": 8, "max_new_tokens": 1}
    flags |= {"per_device_eval_batch_size": 8, "max_length": 64, "gradient_checkpointing": True}
    phases = plan(Mamba2Config(**MAMBA | {"state_size": 8192}, num_hidden_layers=16), flags)["phases"]
    states = 8 * 16 * 64 * 8192 * 4  # rows, blocks, a state's sides, and fp32
    assert min(phases["measuring the rate"], phases["evaluation"]) > states


def test_generation_and_a_measured_rate_are_planned():
    flags = SMALL | {"eval_dataset_size": 4, "per_device_eval_batch_size": 2}
    plain, more = (
        plan(CONFIGS["llama"](), flags | extra) for extra in ({}, {"eval_generate": True, "learning_rate": "auto"})
    )
    cache = 2 * (32 + 256) * 4 * 2 * 16 * 4  # rows, tokens, blocks, keys and values, their width, and fp32
    assert 1 < (more["phases"]["evaluation"] - plain["phases"]["evaluation"]) / cache < 1.6
    assert more["host"]["phases"]["measuring the rate"] >= 256 * 288 * 4
    assert more["step_seconds"] == plan(CONFIGS["llama"](), SMALL)["step_seconds"]  # which leaves evaluation out


@pytest.mark.parametrize(
    ("flags", "active", "limit"),
    [({}, 666_914_816, 23e9), ({"frozen_dtype": "nf4", "freeze_embeddings": True}, 404_766_720, 11e9)],
)
def test_llama_2_7b_stays_within_its_limits(flags, active, limit):
    setting = {"max_length": 1024, "per_device_train_batch_size": 1, "eval_dataset_size": 0, "max_steps": 1}
    memory = {"mixed_precision": "bf16", "gradient_checkpointing": True, "optim": "adamw_8bit"}
    planned = plan(ARCHITECTURES["LLaMA-2-7B"], setting | memory | {"gradient_accumulation_steps": 2} | flags)
    assert (planned["total_params"], planned["active_params"]) == (6_738_415_616, active)
    assert planned["parts"]["masters"] == 4 * active and planned["activations_from"] == "fake tensors"
    assert planned["peak_memory_bytes"] == sum(planned["parts"].values()) <= limit


def test_needs_only_a_config_and_adds_only_its_plan(tmp_path, capsys):
    CONFIGS["llama"]().save_pretrained(tmp_path)
    run(
        "train_lisa",
        model_name_or_path=tmp_path,
        output_dir=tmp_path,
        dry_run=True,
        max_steps=20,
        lisa_step_interval=20,
        **SMALL,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "plan.json"]
    planned = json.loads((tmp_path / "plan.json").read_text())
    assert (planned["total_params"], planned["active_params"]) == (TOTAL, TOTAL - 2 * BLOCK)
    output = capsys.readouterr().out
    assert "2 of 4 layers will never train" in output and "Planned, not measured" in output


def test_state_goes_to_devices_that_need_not_exist():
    flags = {"secondary_device": "cuda:1", "ema_decay": 0.9, "ema_device": "cuda:2", "optimizer_state": "offload"}
    planned = plan(CONFIGS["llama"](), SMALL | flags | {"frozen_dtype": "int8", "max_steps": 1000})
    active, others = TOTAL - 2 * BLOCK, planned["other_devices"]
    assert others["cuda:1"]["parts"] == {"masters": 4 * active, "optimizer_state": 8 * active, "gradients": 4 * active}
    assert others["cuda:2"]["parts"] == {"ema": 4 * TOTAL}
    assert planned["host"]["parts"]["optimizer_state"] == 8 * 2 * BLOCK
    assert planned["host"]["parts"]["precise_weights"] == 4 * 2 * LINEAR
    assert not {"masters", "optimizer_state", "ema"} & planned["parts"].keys()


def test_fsdp_divides_the_state():
    planned = plan(CONFIGS["llama"](), FULL | {"fsdp": True, "dry_run_processes": 4})
    assert planned["parts"]["optimizer_state"] == 8 * TOTAL // 4
    assert planned["parts"]["gathered_weights"] == 4 * (TOTAL - 2 * BLOCK)


def test_models_that_route_tokens_or_take_images_run_on_fake_tensors():
    mixture = plan(CONFIGS["balanced_mixture"](), FULL)
    chat = plan(TINY_VLMS["smolvlm"]().config, SMALL, "train_vlm_layerdecay")
    assert mixture["activations_from"] == chat["activations_from"] == "fake tensors"
    assert mixture["total_params"] == tiny_model("balanced_mixture").num_parameters()


def test_a_model_that_reads_values_gets_a_labelled_estimate(monkeypatch):
    traced = plan(CONFIGS["llama"](), FULL)
    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", lambda self, x, position_ids: x.max().item())
    estimated = plan(CONFIGS["llama"](), FULL)
    assert estimated["activations_from"].startswith("layer shapes")
    assert 0.9 < estimated["peak_memory_bytes"] / traced["peak_memory_bytes"] < 1.5  # rough, and rather too high


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"dry_run_processes": 2}, "--dry_run_processes has no effect without --dry_run"),
        ({"dry_run": True, "fsdp": True}, "Add --dry_run_processes"),
        ({"dry_run": True, "secondary_device": "gpu"}, "--secondary_device gpu names no device"),
    ],
)
def test_refusals(given, words, flags, refusal, tmp_path):
    assert words in refusal("train_lisa", **flags | given, output_dir=tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuBLAS's workspace is larger than these models")
def test_answers_are_planned_to_read_their_prompts_whole_though_training_takes_chunks(flags, tmp_path):
    config = LlamaConfig(**SIZES | {"intermediate_size": 1024, "max_position_embeddings": 1024})
    for part in (AutoModelForCausalLM.from_config(config), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = [{"question": str(number) + "1+" * 400, "answer": "2"} for number in range(4)]
    flags = flags | {"model_name_or_path": tmp_path / "model", "output_dir": tmp_path / "out", "max_steps": 1}
    flags |= {
        "dataset": write_rows(tmp_path / "a.jsonl", rows[:2]),
        "eval_dataset": write_rows(tmp_path / "b.jsonl", rows[2:]),
    }
    flags |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 2, "gradient_checkpointing": True}
    flags |= {
        "frozen_device": "disk",
        "offload_activations": True,
        "max_chunk_tokens": 64,
        "eval_generate": True,
        "max_new_tokens": 2,
    }
    planned = json.loads((run("train_lisa", **flags, dry_run=True, dry_run_device="cpu") / "plan.json").read_text())
    assert planned["peak_memory_bytes"] == pytest.approx(peak_tensor_bytes("train_lisa", flags), rel=0.1)
