"""--max_memory: what it chooses, what it leaves alone, and that a resumed run keeps its choice."""

import functools
import json
import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import yaml
from emulator import on_emulator
from runs import ROOT, assert_same_run, assert_same_weights, run, run_ranks, summary
from tiny_models import CONFIGS

import train_random_linear
from common.run import Outline
from common.run.plan import hardware, trials

SCRIPT = "train_random_linear"
ROWS = {"max_length": 64, "per_device_train_batch_size": 4, "eval_dataset_size": 0, "max_steps": 1}
RECIPE = {"config": ROOT / "configs/recommended.yaml", "learning_rate": 1e-3}
RECIPE |= {"replay_weight": 0, "compare_with_base": False}  # a tiny model is smaller than its samples


@pytest.fixture(autouse=True)
def no_reserves(monkeypatch):
    """A tiny model is smaller than what is set aside for libraries."""
    monkeypatch.setattr(hardware, "_RESERVES", dict.fromkeys(["gpu", "cpu", "host"], (0, 0)))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Plans the recipe for a tiny Llama's config. The plans share their traces, as those of one run do."""
    folder, outline = tmp_path_factory.mktemp("config"), functools.partial(Outline, traces={})
    CONFIGS["llama"]().save_pretrained(folder)

    def plan(**flags):
        paths = {"model_name_or_path": folder, "output_dir": folder}
        with patch.object(train_random_linear, "Outline", outline):
            run(SCRIPT, **RECIPE | ROWS | flags | paths, dry_run=True)
        return json.loads((folder / "plan.json").read_text())

    return plan


def test_it_gives_up_speed_only_as_far_as_it_must(planned):
    whole = planned()["peak_memory_bytes"]
    assert planned(max_memory=f"{whole / 1000 + 1}KB")["chosen"] == {}
    chosen = {}
    for share in (0.7, 0.3, 0.2):
        result = planned(max_memory=f"{share * whole / 1000}KB")
        assert result["peak_memory_bytes"] <= share * whole
        chosen[share] = result["chosen"]
    assert set(chosen[0.7]) == {"gradient_checkpointing", "checkpointed_blocks"} | {"max_batch_tokens"}
    assert chosen[0.3]["max_batch_tokens"] < 256 and "frozen_device" not in chosen[0.3]
    assert chosen[0.2]["frozen_device"] == "cpu" and "max_instant_params" not in chosen[0.2]


def test_it_names_the_least_that_fits_and_keeps_to_the_users_flags(planned, capsys):
    flags = {"gradient_checkpointing": False, "max_batch_tokens": 128, "dry_run_device": "cpu"}
    with pytest.raises(SystemExit):
        planned(**flags, max_memory="1KB")
    message = capsys.readouterr().err
    least = planned(**flags, max_memory=re.search(r"It needs at least --max_memory (\S+GB)", message)[1])
    assert not least["chosen"].keys() & flags.keys()


def test_a_run_equals_one_with_the_chosen_flags_and_a_resume_keeps_them(flags, tmp_path, capsys, refusal):
    flags = flags | {"max_length": 32, "max_instant_params": "60%", "reshuffle_steps": 2, "save_steps": 5}
    lean = {"frozen_device": "disk", "max_batch_tokens": 32, "gradient_checkpointing": True, "dry_run_device": "cpu"}
    lean |= {"per_device_eval_batch_size": 1, "dry_run": True, "max_instant_params": "25%"}
    size = json.loads((run(SCRIPT, **flags | lean, output_dir=tmp_path) / "plan.json").read_text())["peak_memory_bytes"]
    fitted = run(SCRIPT, **flags, max_memory=f"{size / 1000}KB", output_dir=tmp_path / "fitted")
    chosen = json.loads((fitted / "checkpoint-5/checkpoint.json").read_text())["chosen"]
    assert float(chosen["max_instant_params"]) < 0.6 * 0.0556
    said = r"\nFits in: .* of RAM.*\nFrozen weights: .*on disk.*\nTime: about .*\nChosen: .*--frozen_device disk.*"
    assert "--max_instant_params had to change what is learnt" in re.search(said, capsys.readouterr().out)[0]
    assert chosen.items() <= yaml.safe_load((fitted / "run_config.yaml").read_text()).items()
    assert_same_weights(fitted, run(SCRIPT, **flags | chosen, output_dir=tmp_path / "by hand"))
    resume = {"resume_from_checkpoint": fitted / "checkpoint-5", "output_dir": tmp_path / "resumed"}
    assert_same_run(fitted, run(SCRIPT, **flags | resume, max_memory="80GB"))
    for name, value in {"frozen_dtype": "nf4", "max_instant_params": "10%"}.items():
        changed = {name: value, "max_memory": "80GB", "output_dir": tmp_path / name}
        assert f"--{name}: was {chosen.get(name, 'fp32')}, is now {value}" in refusal(
            SCRIPT, **flags | resume | changed
        )
    sharded = {"fsdp": True, "per_device_train_batch_size": 2, "max_memory": "80GB", "output_dir": tmp_path / "sharded"}
    assert_same_weights(fitted, run_ranks(SCRIPT, **flags | resume | sharded), tolerance=1e-4)


def test_a_runs_own_config_resumes_in_less_memory(flags, tmp_path):
    flags = flags | {"max_length": 32, "save_steps": 4, "gradient_checkpointing": False}
    lean = {"dry_run": True, "dry_run_device": "cpu", "frozen_device": "disk", "max_batch_tokens": 32}
    plan = run(SCRIPT, **flags | lean, per_device_eval_batch_size=1, output_dir=tmp_path) / "plan.json"
    size = json.loads(plan.read_text())["peak_memory_bytes"]
    whole = run(SCRIPT, **flags, max_memory=f"{size / 600}KB", output_dir=tmp_path / "whole")
    resume = {"config": whole / "run_config.yaml", "resume_from_checkpoint": whole / "checkpoint-4"}
    out = run(SCRIPT, **resume, max_memory=f"{size / 1000}KB", output_dir=tmp_path / "out")
    before, after = (json.loads((one / "checkpoint-8/checkpoint.json").read_text())["chosen"] for one in (whole, out))
    assert before and before != after and "gradient_checkpointing" not in after  # which the user had set
    assert_same_weights(whole, out, tolerance=1e-4)


def test_scoring_needs_no_room_for_training(flags, tmp_path, refusal):
    flags = flags | {"max_length": 32, "method": "full", "max_memory": "600KB"}
    assert "No memory flags" in refusal("train_lisa", **flags, output_dir=tmp_path / "refused")
    fitted = run("train_lisa", **flags, eval_only=True, output_dir=tmp_path / "fitted")
    plain = run("train_lisa", **flags | {"max_memory": None}, eval_only=True, output_dir=tmp_path / "plain")
    assert summary(fitted)["eval_loss"] == pytest.approx(summary(plain)["eval_loss"], 1e-6)


def test_a_refusal_names_only_remedies_that_work(planned, capsys):
    flags = {"max_length": 128, "gradient_checkpointing": False, "per_device_train_batch_size": 1}
    size = planned(**flags, frozen_device="cpu")["peak_memory_bytes"]
    with pytest.raises(SystemExit):
        planned(**flags, max_memory=f"{0.7 * size / 1000}KB")
    remedies = re.search(r"It would fit (.*)\.", capsys.readouterr().err)[1]
    assert (
        remedies
        == "if you left out --gradient_checkpointing and --per_device_train_batch_size, or with --max_length 64"
    )
    for changed in ({"gradient_checkpointing": None}, {"max_length": 64}):
        changed = {name: value for name, value in (flags | changed).items() if value is not None}
        assert planned(**changed, max_memory=f"{0.7 * size / 1000}KB")["peak_memory_bytes"] <= 0.7 * size


def test_the_disk_is_the_last_place_and_is_not_worn_out_unasked(planned, monkeypatch, capsys):
    lean = planned(frozen_device="cpu", max_batch_tokens=64, gradient_checkpointing=True, max_steps=10)
    device, host = (f"{part['peak_memory_bytes'] / 1000 + 1}KB" for part in (lean, lean["host"]))
    in_memory = planned(max_memory=device, max_host_memory=host, max_steps=10)
    assert in_memory["chosen"]["frozen_device"] == "cpu" and in_memory["disk_write_bytes_per_step"] == 0

    limits = {"max_memory": device, "max_host_memory": f"{0.8 * lean['host']['peak_memory_bytes'] / 1000}KB"}
    on_disk = planned(**limits, max_steps=10)
    assert on_disk["chosen"]["frozen_device"] == "disk" and "gradient_device" not in on_disk["chosen"]
    assert 0.5 < on_disk["disk_write_bytes_per_step"] / (2 * on_disk["active_params"]) <= 1
    monkeypatch.setattr(trials, "_MOST_WRITES", 9.5 * on_disk["disk_write_bytes_per_step"])
    with pytest.raises(SystemExit):
        planned(**limits, max_steps=10)
    assert re.search("At most 9 steps.*Pass --frozen_device disk", capsys.readouterr().err)
    assert planned(**limits, max_steps=10, frozen_device="disk")["steps"] == 10


def test_weights_fill_the_gpu_and_then_ram_before_the_disk(planned, monkeypatch):
    monkeypatch.setattr(trials, "find_speeds", lambda *_: [replace(hardware.RTX_4090, bus_bytes_per_second=1e3)])
    flags = {"max_batch_tokens": 64, "gradient_checkpointing": True, "max_instant_params": "0"}
    wanted = {"frozen_device": "disk", "gpu_blocks": 1, "ram_blocks": 2}
    by_hand = planned(**flags | wanted)
    device, host = (f"{part['peak_memory_bytes'] / 1000 + 1}KB" for part in (by_hand, by_hand["host"]))
    assert planned(**flags, max_memory=device, max_host_memory=host)["chosen"] == wanted
    assert planned(**flags, max_memory=device, frozen_device="disk")["chosen"] == {}  # which means all of them


def test_sampling_takes_as_many_rows_as_fit_although_training_has_the_peak(planned):
    flags = {"replay_weight": 1, "max_steps": 100, "frozen_device": "cpu", "offload_active": True}
    flags |= {"max_batch_tokens": 64, "gradient_checkpointing": True}
    limit = planned(**flags, sampling_batch_size=1)["peak_memory_bytes"] + 1000
    rows = planned(**flags, max_memory=f"{limit / 1000}KB")["chosen"]["sampling_batch_size"]
    fitting, larger = (planned(**flags, sampling_batch_size=count)["peak_memory_bytes"] for count in (rows, rows + 1))
    assert rows > 3 and fitting <= limit < larger


def _run_on_a_card_of(memory, flags):
    import emulated_device

    hardware._RESERVES["gpu"], emulated_device.card.memory = (0, 0), memory
    run(SCRIPT, **flags)
    return emulated_device.counter("peak").value


def test_without_a_flag_a_run_fits_its_card_and_keeps_its_result(flags, tmp_path):
    flags = flags | RECIPE | {"mixed_precision": "no", "max_steps": 2, "save_steps": 2}
    flags["log_layer_norms"] = False  # they take a few MB at any size
    whole = on_emulator(_run_on_a_card_of, 10**9, flags | {"output_dir": tmp_path / "large"})
    lean = {"frozen_device": "cpu", "gradient_checkpointing": True, "max_batch_tokens": 1}
    lean["per_device_eval_batch_size"] = 1
    limit = json.loads((run(SCRIPT, **flags | lean, dry_run=True, output_dir=tmp_path) / "plan.json").read_text())
    small = on_emulator(_run_on_a_card_of, limit["peak_memory_bytes"], flags | {"output_dir": tmp_path / "small"})
    manifests = (tmp_path / name / "checkpoint-2/checkpoint.json" for name in ("large", "small"))
    large, chosen = (json.loads(path.read_text())["chosen"] for path in manifests)
    assert not large and chosen["frozen_device"] == "cpu" and small < 0.5 * whole
    assert not {"max_instant_params", "frozen_dtype"} & chosen.keys()
    assert_same_weights(tmp_path / "large", tmp_path / "small", tolerance=1e-4)


def test_a_limit_above_what_the_card_has_is_lowered_to_that(flags, tmp_path):
    flags = flags | {"max_steps": 1, "save_steps": 1, "log_layer_norms": False, "max_memory": "1GB"}
    whole = on_emulator(_run_on_a_card_of, 10**9, flags | {"output_dir": tmp_path / "large"})
    assert on_emulator(_run_on_a_card_of, int(0.8 * whole), flags | {"output_dir": tmp_path / "small"}) <= 0.8 * whole


def test_a_size_needs_a_unit(flags, tmp_path, refusal):
    assert "takes a size such as 8GB" in refusal(SCRIPT, **flags, max_memory="8", output_dir=tmp_path)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/slurm/job_7/task_0", {"slurm/job_7/task_0/memory.max": "max", "slurm/job_7/memory.max": 5000}),
        ("0::/", {"memory.max": 8000, "memory.current": 4000, "memory.stat": "anon 3000\ninactive_file 1000"}),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 5000, "memory/other/memory.limit_in_bytes": 10}),
    ],
)
def test_the_host_has_what_its_container_or_job_allows(groups, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    assert hardware.free_host_bytes() == 5000


def test_bad_data_is_named_before_any_flag_is_chosen(flags, refusal, tmp_path):
    given = flags | {"dataset": tmp_path / "typo.jsonl", "max_memory": "1MB", "max_length": 64}
    message = refusal(SCRIPT, **given, output_dir=tmp_path / "out")
    assert "typo.jsonl" in message and "fit" not in message.replace(str(tmp_path), "")
