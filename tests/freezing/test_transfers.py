"""What a step moves between the host and an emulated GPU, and what it holds there."""

import json
import os
import threading
from collections import Counter
from unittest.mock import patch

import psutil
import pytest
import torch
import transformers as hf
from emulator import on_emulator, run_emulated
from runs import ROOT, assert_same_weights, metrics, run
from tiny_models import SIZES, write_rows
from tiny_tokenizers import tiny_tokenizer

from common.base.memory import configure_allocator
from common.freezing import Weights
from common.freezing.copies import Copier
from common.freezing.host import HostAllocator
from common.optim import RotatingOptimizer

SCRIPT, BLOCKS, WIDTH, VOCABULARY, LENGTH = "train_random_linear", 3, 64, 2000, 16
BLOCK = 3 * WIDTH * WIDTH + 3 * WIDTH * 4 * WIDTH  # parameters
HEAD = VOCABULARY * WIDTH
CHUNKS = {"gradient_checkpointing": True, "offload_activations": True, "max_chunk_tokens": LENGTH}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Every weight trains, in rows of equal length, and the head is more than twice as large as a block."""
    folder = tmp_path_factory.mktemp("transfers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": BLOCKS}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8}  # for small rotary tables
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | sizes | {"vocab_size": VOCABULARY})).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    rows = write_rows(folder / "rows.jsonl", [{"text": f"{number**9} " * 9} for number in range(9, 30)])
    flags = {"config": ROOT / "configs/recommended.yaml", "model_name_or_path": folder / "base", "dataset": rows}
    flags |= {"max_instant_params": 0, "learning_rate": 1e-3, "max_steps": 2, "logging_steps": 1, "report_to": "none"}
    flags |= {"replay_weight": 0, "compare_with_base": False}
    return flags | {"max_length": LENGTH, "eval_dataset_size": 0, "save_steps": 0, "mixed_precision": "no"}


def _last_step(**flags):
    """The counts from the end of the first update to the end of the second, with the device's peak."""
    import emulated_device

    steps, host, update, copy = [], Counter(), RotatingOptimizer.step, Copier._copy
    peak, live, empty = emulated_device.counter("peak"), emulated_device.counter("live"), HostAllocator.empty

    def counted_update(self):
        before_update = peak.value
        update(self)
        steps.append(emulated_device.counts() + host + Counter(peak=before_update))
        peak.value = live.value
        host.clear()

    def counted_copy(self, *arguments):
        host["staged on the main thread"] += threading.current_thread() is threading.main_thread()
        return copy(self, *arguments)

    def counted_empty(self, *arguments):
        tensor = empty(self, *arguments)
        host["new on the disk" if self.on_disk else "new in memory"] += tensor.nbytes
        return tensor

    with (
        patch.object(RotatingOptimizer, "step", counted_update),
        patch.object(Copier, "_copy", counted_copy),
        patch.object(HostAllocator, "empty", counted_empty),
        patch("common.model.head.rows_per_chunk", lambda weight: 4),  # as at a real size, the logits are small
    ):
        run(SCRIPT, **flags)
    return steps[-1]


def test_weights_go_up_twice_and_gradients_come_down_once_however_many_rows(recipe, tmp_path):
    few, many = (
        on_emulator(
            _last_step,
            **recipe | CHUNKS,
            frozen_device="disk",
            per_device_train_batch_size=rows,
            output_dir=tmp_path / str(rows),
        )
        for rows in (3, 6)
    )
    weights, hidden = 4 * (BLOCKS * BLOCK + HEAD), 4 * LENGTH * WIDTH
    for counts, rows in ((few, 3), (many, 6)):
        activations = rows * hidden * (BLOCKS + 4)  # once for each module that runs in chunks
        # The update sends the gradients and the weights up again, and brings the weights down.
        assert 3 * weights < counts["up async bytes"] < 4 * weights + 3 * activations
        assert 2 * weights < counts["down async bytes"] < 2 * weights + 2 * activations
        moved = sum(count for name, count in counts.items() if name.endswith(" bytes"))
        assert counts["up blocking bytes"] + counts["down blocking bytes"] < 0.02 * moved
        assert not counts["staged on the main thread"]
        assert not counts["new on the disk"] and counts["new in memory"] < 3 * hidden  # the first step's serve again
    assert many["peak"] - few["peak"] < 3 * hidden / 2  # positions and rotary tables, but no hidden states
    assert many["peak"] < 4 * (HEAD + BLOCK + HEAD)  # the head's gradient is never whole beside its weight


def test_a_mixed_placement_moves_the_planned_bytes_and_trains_as_the_resident_run(recipe, tmp_path):
    flags = recipe | {"per_device_train_batch_size": 2, "gradient_checkpointing": True, "frozen_device": "disk"}
    mixed_flags = flags | {"gpu_blocks": 1, "ram_blocks": 2}
    streamed = on_emulator(_last_step, **flags, output_dir=tmp_path / "streamed")
    mixed = on_emulator(_last_step, **mixed_flags, output_dir=tmp_path / "mixed")
    # A block on the GPU goes up neither for forward, backward nor the update, and only its gradient comes down.
    assert streamed["up async bytes"] - mixed["up async bytes"] == 3 * 4 * BLOCK
    assert streamed["down async bytes"] - mixed["down async bytes"] == 4 * BLOCK
    assert mixed["up blocking bytes"] == streamed["up blocking bytes"] and mixed["down blocking calls"] < 12
    assert mixed["peak"] - streamed["peak"] <= 4 * BLOCK
    assert_same_weights(tmp_path / "streamed", tmp_path / "mixed")

    plan = json.loads((run(SCRIPT, **mixed_flags, dry_run=True, output_dir=tmp_path) / "plan.json").read_text())
    moved = sum(count for name, count in mixed.items() if name.endswith(" bytes"))
    assert plan["busy_seconds"]["bus"] * plan["speeds"]["bus_bytes_per_second"] == pytest.approx(moved, rel=0.03)
    stored = [plan[place]["parts"]["offloaded_weights"] for place in ("host", "disk")]
    assert stored == [4 * (HEAD + BLOCK), 4 * (HEAD + BLOCK)]  # the head and a block; the embedding and a block


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("bf16", 0.02), ("fp16", 0.005)])
def test_chunks_and_slices_train_as_the_resident_run(recipe, tmp_path, precision, tolerance):
    flags = recipe | {"mixed_precision": precision, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    flags |= {"eval_dataset_size": 4, "per_device_eval_batch_size": 1, "max_steps": 3}
    resident = run_emulated(SCRIPT, **flags, output_dir=tmp_path / "resident")
    streamed = run_emulated(SCRIPT, **flags | CHUNKS, frozen_device="cpu", output_dir=tmp_path / "streamed")
    for key in ("loss", "grad_norm", "eval_loss"):
        own, expected = ([line[key] for line in metrics(folder, key)] for folder in (streamed, resident))
        assert own == pytest.approx(expected, rel=tolerance), key
    if precision == "no":
        assert_same_weights(resident, streamed, tolerance=1e-4)


def _allocator_where_the_driver_refuses_expandable_segments():
    for name in [name for name in os.environ if name.endswith("ALLOC_CONF")]:
        del os.environ[name]
    with patch("torch.empty", side_effect=RuntimeError("CUDA driver error: operation not supported")):
        configure_allocator(torch.device("cuda:0"))
    return torch._C._accelerator_getAllocatorSettings()


def test_a_virtual_gpu_gets_an_allocator_that_it_can_use():
    settings = on_emulator(_allocator_where_the_driver_refuses_expandable_segments)
    assert settings == "expandable_segments:False,max_split_size_mb:256"


def _written_and_changed(**flags):
    """For each step, the bytes of files that Linux saw this process make dirty, and those of the active weights."""
    files, written, changed, new_file, write_back = [], [], [], HostAllocator._new_file, Weights.write_back

    def noted_file(self, *arguments):
        path = new_file(self, *arguments)
        files.append(os.open(path, os.O_RDWR))
        return path

    def counted_write_back(self, step):
        write_back(self, step)
        written.append(psutil.Process().io_counters().write_bytes)
        changed.append(sum(master.nbytes for master in self.masters.values()))
        for file in files:
            os.fsync(file)  # as Linux does within a real step. The next write to a page then counts again

    with patch.object(HostAllocator, "_new_file", noted_file), patch.object(Weights, "write_back", counted_write_back):
        run(SCRIPT, **flags)
    return [(after - before, size) for before, after, size in zip(written, written[1:], changed[1:], strict=False)]


def test_a_step_writes_little_more_to_the_disk_than_the_weights_that_change(recipe, tmp_path):
    flags = recipe | CHUNKS | {"max_instant_params": "30%linear", "mixed_precision": "bf16", "max_steps": 4}
    flags |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 4}
    steps = on_emulator(_written_and_changed, **flags, frozen_device="disk", output_dir=tmp_path)
    if not any(written for written, _ in steps):
        pytest.skip("this file system does not count writes")
    assert len(steps) == 3 and all(0 < written <= 1.25 * changed for written, changed in steps)


def _run_with_little_pinned_memory(limit, **flags):
    import emulated_device

    emulated_device.counter("pin_limit").value = limit
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    return run(SCRIPT, **flags), torch._C._accelerator_getAllocatorSettings()


def test_a_run_goes_on_where_little_or_no_memory_can_be_pinned(recipe, tmp_path):
    flags = recipe | CHUNKS | {"frozen_device": "cpu", "per_device_train_batch_size": 2}
    (little, allocator), (none, _) = (
        on_emulator(_run_with_little_pinned_memory, limit, **flags, output_dir=tmp_path / str(limit))
        for limit in (8 << 20, 0)
    )
    assert_same_weights(little, none)
    assert allocator in ("expandable_segments:True", "expandable_segments:False,max_split_size_mb:256")
