"""--frozen_device: the same results as the resident run, from weights that are offloaded."""

import functools
import gc
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from late_device import LateStreams
from runs import (
    KILLED,
    KILLED_CODE,
    ROOT,
    Job,
    assert_same_run,
    assert_same_weights,
    metrics,
    needs_linux,
    run,
    run_ranks,
    saved_weights,
)
from test_storage import UNSCORED
from tiny_models import SIZES, tiny_model
from tiny_tokenizers import tiny_tokenizer
from torch.utils.data import DataLoader
from transformers.initialization import no_init_weights

from common.args import RotationArguments
from common.data import Batch
from common.freezing import Weights, copies, find_blocks, find_linear_layers, reduce_gradients
from common.freezing.host import HostAllocator
from common.freezing.streaming import Streamer
from common.model import TargetLoss, load_model, loading, tune_blocks
from common.optim.adafactor import Adafactor

LISA, LINEAR = "train_lisa", "train_random_linear"
# Within four steps every layer gets a turn, and some a second one.
RECIPE = {"config": ROOT / "configs/recommended.yaml", "max_instant_params": "40%linear", "compare_with_base": False}
PASSES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 3}
PASSES |= {"log_layer_norms": False}  # two of the cases take them
RECOMPUTE = {"gradient_checkpointing": True}
CASES = {
    "recipe": (LINEAR, "llama", RECIPE | RECOMPUTE | {"ema_decay": 0.5, "eval_steps": 2, "log_layer_norms": True}),
    "tied, with dropout": (LINEAR, "wide", RECIPE | {"eval_generate": True, "max_new_tokens": 2}),
    "bf16": (LINEAR, "llama", RECIPE | {"bf16": True, "weight_decay": 0.1, "replay_weight": 0}),
    "nf4": (LINEAR, "gpt2", RECIPE | {"frozen_dtype": "nf4", "ema_decay": 0.5}),
    "lisa": (LISA, "soft_capped", RECOMPUTE | {"lisa_step_interval": 2, "max_steps": 5}),
    "mixture": (LISA, "mixture", {"lisa_step_interval": 1, "optim": "adafactor"}),
    "added tokens": (LINEAR, "llama", RECIPE | {"add_tokens": "<plan>"}),
    "lora": (LISA, "llama", RECOMPUTE | {"method": "lora", "lora_r": 2, "log_layer_norms": True}),
}


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        tiny_model(name).bfloat16().save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(copies, "_STAGING_BYTES", [1 << 12])  # so that even a tiny weight goes in pieces
    return LateStreams(monkeypatch)


def same_storage(flags):
    return {"frozen_dtype": "bf16"} | flags


@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_resident_run_and_resumes_exactly(flags, in_bf16, tmp_path, case, request):
    script, name, more = CASES[case]
    base = in_bf16(name)
    files, flags = (base / "model.safetensors").read_bytes(), flags | PASSES | more | {"model_name_or_path": base}
    resident = run(script, **same_storage(flags), output_dir=tmp_path / "resident")
    late = request.getfixturevalue("late")
    flags |= {"frozen_device": "disk", "offload_activations": more.get("gradient_checkpointing")}
    if case in ("recipe", "lisa", "lora"):
        flags |= {"gpu_blocks": 1, "ram_blocks": 2}
    streamed = run(script, **flags, output_dir=tmp_path / "streamed")
    assert late.sizes
    assert_same_weights(resident, streamed)
    for key in ("eval_loss", "ema_eval_loss"):
        assert [line[key] for line in metrics(streamed, key)] == [line[key] for line in metrics(resident, key)]
    # An offloaded head rounds each micro-batch's gradient to fp32 before it adds it, which can change the last bit.
    norms = [line["grad_norm"] for line in metrics(resident)]
    assert [line["grad_norm"] for line in metrics(streamed)] == pytest.approx(norms, rel=2e-7)
    resume = {"resume_from_checkpoint": streamed / "checkpoint-3", "output_dir": tmp_path / "resumed"}
    assert_same_run(streamed, run(script, **flags | resume))
    gc.collect()  # on Windows, working files have names for as long as the model lives
    assert set(os.listdir(streamed)) == set(os.listdir(resident))
    assert (base / "model.safetensors").read_bytes() == files


def test_every_gradient_equals_the_stock_models_at_a_real_layer_size(flags, tmp_path, late, monkeypatch):
    """A head that is built in slices, and weights that are larger than a piece."""
    monkeypatch.setattr(copies, "_STAGING_BYTES", [1 << 22])
    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 4608, "num_hidden_layers": 2, "vocab_size": 18_000}
    with no_init_weights():  # it would draw each matrix twice
        stock = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    for matrix in (parameter.data for parameter in stock.parameters() if parameter.ndim == 2):
        matrix.uniform_(-0.035, 0.035)
    stock.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"frozen_device": "disk", "optim": "adafactor", "gradient_checkpointing": True, "dataset": "unused"}
    args = RotationArguments(model_name_or_path=str(tmp_path / "base"), output_dir=str(tmp_path), **settings)
    accelerator, blocks = Accelerator(cpu=True), find_blocks(stock)
    model = load_model(stock, args)
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, blocks, find_linear_layers(stock, blocks))
    weights.activate(weights.parameters)
    assert weights.gradients["lm_head.weight"].slices == 2
    loss = TargetLoss(model, args, accelerator)
    rows = torch.randint(18_000, (2, 5))
    for ids in rows.split(1):
        loss(Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}, [0])).backward()
    (stock(rows, labels=rows).loss * 8).backward()
    reduce_gradients(weights, accelerator, torch.zeros(()))
    AcceleratorState._reset_state(True)
    for name, parameter in stock.named_parameters():
        assert (weights.masters[name].grad.to_dense() - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def test_the_next_block_is_sent_before_one_is_used_and_only_two_are_held(late):
    streamer = Streamer(copies.Copier(torch.device("cpu")), [["a"], ["b"], ["c"], ["h"]])
    streamer.sources |= {name: torch.full((4,), float(number)) for number, name in enumerate("abc")}
    streamer.sources["h"] = torch.arange(2500.0)
    kept = [streamer.fetch("a")]
    assert set(streamer._sent) == {0, 1} and late.sizes == [16]  # b is still on its way
    kept += [streamer.fetch(name) for name in "bch"]
    assert [tensor.tolist() for tensor in kept] == [tensor.tolist() for tensor in streamer.sources.values()]
    assert set(streamer._sent) == {2, 3} and sum(late.sizes) == 3 * 16 + 10_000  # nothing was sent twice
    streamer.drop()
    streamer.sources["c"].fill_(7)
    assert streamer.fetch("c").tolist() == [7] * 4 and kept[2].tolist() == [2] * 4


def test_the_next_block_on_the_disk_is_read_while_faster_ones_are_used(late):
    copier, read = copies.Copier(torch.device("cpu")), []
    copier.read_ahead = lambda sources: read.extend(int(source) for source in sources)
    streamer = Streamer(copier, [[name] for name in "0123456"], on_disk={"3", "5"})
    streamer.sources |= {name: torch.tensor([float(name)]) for name in "0123456"}
    assert [(streamer.fetch(name), list(read))[1] for name in "0123"] == [[3], [3], [3, 5], [3, 5]]


def test_a_download_is_added_in_order_and_an_upload_follows_it(late):
    copier, terms, total = copies.Copier(torch.device("cpu")), torch.randn(2, 5000).bfloat16(), torch.empty(5000)
    copier.download(terms[0], total)
    copier.download(terms[1], total, add=True)
    transfer = copier.upload(total)
    assert not late.sizes
    assert transfer.result().equal(terms.float().sum(dim=0))


def test_a_copiers_own_thread_serves_a_caller_in_inference_mode(late, monkeypatch):
    monkeypatch.setattr(copies, "ThreadPoolExecutor", ThreadPoolExecutor)
    copier, source, target = copies.Copier(torch.device("cpu")), torch.randn(5000), torch.empty(5000)
    with torch.inference_mode():
        uploaded = copier.upload(source).result()
    copier.download(uploaded, target)
    copier.wait()
    assert target.equal(source)


@needs_linux
def test_a_forked_worker_keeps_no_copy_of_the_offloaded_weights():
    Accelerator(cpu=True)
    weight = HostAllocator("cpu", "").copy(torch.zeros(4096), shared=True)
    AcceleratorState._reset_state(True)
    seen = iter(DataLoader([0, 1, 2], collate_fn=lambda _: float(weight[0]), num_workers=1, prefetch_factor=1))
    weight.fill_(1)
    assert list(seen)[-1] == 1


def test_a_working_file_needs_no_linux_and_leaves_nothing(tmp_path, monkeypatch):
    Accelerator(cpu=True)
    host, values = HostAllocator("disk", tmp_path), torch.randn(64, 50).bfloat16()
    AcceleratorState._reset_state(True)
    monkeypatch.setattr("common.freezing.host.sys", SimpleNamespace(platform=sys.platform.replace("linux", "darwin")))
    open_files = psutil.Process().num_fds if os.name == "posix" else int
    before, stored = open_files(), [host.copy(values) for _ in range(3)]
    assert all(one.equal(values) for one in stored) and not host.zeros((9,)).any()
    assert open_files() <= before  # a Mac allows only 256
    del stored
    assert not os.listdir(tmp_path)


def test_a_host_buffer_is_reused_only_once_nothing_refers_to_it():
    Accelerator(cpu=True)
    host = HostAllocator(None, "")
    AcceleratorState._reset_state(True)
    kept = host.reused((8, 8), torch.float32)[2:]
    first = host.reused((8, 8), torch.float32).data_ptr()
    assert first != kept.untyped_storage().data_ptr() and host.reused((30, 4), torch.bfloat16).data_ptr() == first
    host.reused((100,), torch.float32)
    assert list(map(len, host._free)) == [400]  # the free one made room
    del kept
    assert list(map(len, host._free)) == [400, 256]


def note_mapped_files():
    write_back = Weights.write_back

    def noting(weights, step):
        write_back(weights, step)
        home = weights.stored_weights["model.layers.0.mlp.up_proj.weight"].data_ptr()
        with open("/proc/self/maps") as maps:
            print("inode", next(line.split()[4] for line in maps if int(line.split("-")[0], 16) == home), flush=True)

    Weights.write_back = noting


@pytest.fixture(scope="module")
def replicas(flags, in_bf16, tmp_path_factory):
    """Flags for two ranks, and their resident run."""
    flags = flags | PASSES | RECIPE | {"model_name_or_path": in_bf16("llama"), "ema_decay": 0.5, "eval_steps": 2}
    settings = same_storage(flags) | UNSCORED | {"eval_steps": 0, "save_steps": 0}
    return flags, run_ranks(LINEAR, **settings, output_dir=tmp_path_factory.mktemp("replicas") / "resident")


@needs_linux
@pytest.mark.parametrize("room", ["cpu", "disk"])
def test_replicas_share_the_weights_and_equal_resident_ones(replicas, tmp_path, room):
    flags, resident = replicas
    places = {"frozen_device": room} | ({"gpu_blocks": 1, "ram_blocks": 2} if room == "disk" else {})
    streamed = run_ranks(LINEAR, prepare=note_mapped_files, **flags | places, output_dir=tmp_path / "shared")
    assert_same_weights(resident, streamed)
    assert_same_weights(resident / "ema", streamed / "ema")
    lines = [line for log in tmp_path.glob("shared.*.log") for line in log.read_text().splitlines()]
    inodes = [line for line in lines if line.startswith("inode")]
    assert len(inodes) == 8 and len(set(inodes)) == 1


def test_a_streamed_checkpoint_resumes_resident_and_exports_in_bf16(flags, in_bf16, tmp_path):
    flags = flags | PASSES | UNSCORED | {"model_name_or_path": in_bf16("llama"), "lisa_step_interval": 1}
    streamed = run(LISA, **flags, frozen_device="cpu", output_dir=tmp_path / "streamed")
    resume = same_storage(flags) | {"resume_from_checkpoint": streamed / "checkpoint-3"}
    assert_same_weights(streamed, run(LISA, **resume, output_dir=tmp_path / "resident"))
    small = run(LISA, **resume, export_dtype="bf16", output_dir=tmp_path / "small")
    for folder in (small, streamed / "checkpoint-4"):
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        assert model.dtype == torch.bfloat16
        torch.testing.assert_close(model.float().state_dict(), saved_weights(streamed), rtol=2**-7, atol=0)


@pytest.mark.parametrize("more", [{"frozen_device": "disk"}, {"frozen_dtype": "nf4"}], ids=str)
def test_lora_leaves_its_base_in_the_models_files(flags, in_bf16, tmp_path, monkeypatch, more):
    base, write_back, found = in_bf16("llama"), Weights.write_back, []

    def noting(weights, step):
        write_back(weights, step)
        home = weights.stored("model.layers.0.mlp.up_proj.base_layer.weight").data_ptr()
        for mapping in psutil.Process().memory_maps(grouped=False):
            start = int(mapping.addr.partition("-")[0], 16)
            size = mapping.rss if sys.platform == "win32" else mapping.size  # psutil's name for it there
            found.extend([mapping.path] if start <= home < start + size else [])

    monkeypatch.setattr(Weights, "write_back", noting)
    flags = flags | UNSCORED | {"model_name_or_path": base, "max_steps": 1, "save_steps": 0}
    run(LISA, **flags | more, method="lora", output_dir=tmp_path)
    assert found == [str(base / "model.safetensors")]


@pytest.mark.parametrize(("first", "then"), [("disk", None), (None, "disk")])
def test_a_resumed_run_may_add_or_drop_the_flag(flags, in_bf16, tmp_path, first, then):
    flags = flags | UNSCORED | {"model_name_or_path": in_bf16("llama"), "method": "full", "optim": "adafactor"}
    flags |= PASSES | {"max_steps": 3, "save_steps": 2}
    whole = run(LISA, **flags, frozen_device=first, output_dir=tmp_path / "whole")
    resume = {"resume_from_checkpoint": whole / "checkpoint-2", "output_dir": tmp_path / "resumed"}
    assert_same_weights(whole, run(LISA, **flags | resume, frozen_device=then))
    assert_same_weights(whole, run(LISA, config=whole / "run_config.yaml", output_dir=tmp_path / "again"))


@pytest.mark.parametrize(("optim", "warns"), [("adamw", True), ("adafactor", False)])
def test_a_run_in_which_nothing_can_wait_is_told_so(flags, tmp_path, capsys, optim, warns):
    run(LISA, **flags, method="full", optim=optim, frozen_device="cpu", dry_run=True, output_dir=tmp_path)
    assert ("offloads no weight" in capsys.readouterr().out) == warns


def test_a_head_is_sent_though_there_are_no_blocks(late):
    streamer = Streamer(copies.Copier(torch.device("cpu")), [["head"]])
    streamer.sources["head"] = torch.arange(4.0)
    assert streamer.fetch("head").tolist() == [0, 1, 2, 3]


def test_too_little_disk_is_refused_before_the_weights_load(flags, tmp_path, refusal, monkeypatch):
    flags = flags | {"frozen_device": "disk", "max_steps": 3, "save_total_limit": 2, "optim": "adafactor"}
    run(LISA, **flags | {"save_steps": 3}, output_dir=tmp_path / "real")
    written = sum(path.stat().st_size for path in (tmp_path / "real/checkpoint-3").rglob("*.safetensors"))

    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr("common.model.loading.read_model", lambda *args: pytest.fail("the weights were loaded"))
    monkeypatch.setattr("common.run.plan.refusals.size_text", str)

    def needed(save_steps):
        message = refusal(LISA, **flags | {"save_steps": save_steps}, output_dir=tmp_path / "refused")
        return int(re.search(r"--frozen_device disk needs (\d+)", message)[1])

    assert needed(3) - needed(0) == pytest.approx(written, rel=0.1)
    export = (tmp_path / "real/model.safetensors").stat().st_size
    assert needed(1) - needed(0) == pytest.approx(3 * written - export, rel=0.1)  # two are kept, and a third is written


@pytest.mark.parametrize(
    ("script", "more"),
    [
        (LISA, {"ema_decay": 0.5, "optimizer_state": "keep", "lisa_step_interval": 1}),
        (LISA, {"method": "lora", "lora_r": 8, "frozen_device": "disk"}),
        (LINEAR, RECIPE | {"frozen_device": "disk", "export_dtype": "bf16"}),
    ],
)
def test_the_plan_gives_the_size_of_the_files(flags, in_bf16, tmp_path, script, more):
    flags = flags | more | UNSCORED | {"log_layer_norms": True}  # a checkpoint holds their sketches
    flags |= {"model_name_or_path": in_bf16("wide"), "max_steps": 2, "save_steps": 2}
    run(script, **flags, output_dir=tmp_path / "real")
    run(script, **flags, output_dir=tmp_path, dry_run=True, dry_run_device="cpu")
    plan = json.loads((tmp_path / "plan.json").read_text())
    for key, files in {"checkpoint_bytes": ["checkpoint-2/**/*"], "export_bytes": ["*", "ema/*"]}.items():
        paths = [path for pattern in files for path in (tmp_path / "real").glob(f"{pattern}.safetensors")]
        assert plan[key] == pytest.approx(sum(path.stat().st_size for path in paths), rel=0.1), key


def test_a_mixtures_experts_are_fused_and_split_in_working_files(flags, in_bf16, tmp_path, monkeypatch):
    monkeypatch.setattr("common.model.conversions.PIECE", 1)
    seen = {"loaded": [], "saved": []}

    def watch(owner, name, kind, tensors_of):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            experts = [tensor for key, tensor in tensors_of(*args).items() if ".experts." in key]
            seen[kind] += [tensor.untyped_storage().resizable() for tensor in experts]  # a mapped file's is not
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    flags = flags | UNSCORED | {"model_name_or_path": in_bf16("mixture"), "max_steps": 1, "save_steps": 1}
    watch(loading, "converted_lazily", "loaded", lambda model, dtype: model.state_dict())
    watch(hf.modeling_utils, "safe_save_file", "saved", lambda state, path: state)
    run(LINEAR, **flags | RECIPE, frozen_device="disk", gradient_device="disk", output_dir=tmp_path)
    assert {kind: set(private) for kind, private in seen.items()} == {"loaded": {False}, "saved": {False}}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"frozen_device": "cpu", "fsdp": True}, "Remove --fsdp"),
        ({"frozen_device": "cpu", "torch_compile": True}, "--torch_compile cannot trace"),
        ({"offload_active": False}, "--offload_active has no effect"),
        ({"gpu_blocks": 1}, "--gpu_blocks has no effect"),
        ({"frozen_device": "cpu", "ram_blocks": 1}, "--ram_blocks has no effect"),
        ({"checkpointed_blocks": 1}, "without --gradient_checkpointing"),
        (RECOMPUTE | {"offload_activations": True}, "without --frozen_device disk"),
    ],
)
def test_what_cannot_combine_is_refused(flags, tmp_path, refusal, more, words):
    assert words in refusal(LISA, **flags | more, output_dir=tmp_path)


def test_only_the_first_blocks_are_recomputed(flags, tmp_path, monkeypatch):
    calls, forward = [], hf.models.llama.modeling_llama.LlamaAttention.forward

    def counted(self, *args, **options):
        calls.append(self.layer_idx if torch._C._current_graph_task_id() != -1 else None)
        return forward(self, *args, **options)

    flags = flags | UNSCORED | {"max_steps": 1, "save_steps": 0}
    monkeypatch.setattr(hf.models.llama.modeling_llama.LlamaAttention, "forward", counted)
    plain = run(LISA, **flags, output_dir=tmp_path / "plain")
    assert_same_weights(plain, run(LISA, **flags | RECOMPUTE, checkpointed_blocks=2, output_dir=tmp_path / "two"))
    assert [block for block in calls if block is not None] == [1, 0]


def test_a_killed_run_leaves_no_working_files_and_resumes_exactly(flags, in_bf16, tmp_path):
    flags = flags | RECIPE | {"model_name_or_path": in_bf16("llama"), "frozen_device": "disk", "save_steps": 3}
    flags |= {"max_steps": 6}
    whole = run(LINEAR, **flags, output_dir=tmp_path / "whole")
    flags |= {"resume_from_checkpoint": "auto", "output_dir": tmp_path / "killed"}
    assert Job(LINEAR, flags, prepare=die_within_the_fifth_update).wait() == [KILLED_CODE]
    left = {path.name for path in (tmp_path / "killed").iterdir()}
    assert "checkpoint-3" in left and left - {".lock", "checkpoint-3"} <= {path.name for path in whole.iterdir()}
    assert_same_run(whole, run(LINEAR, **flags))


def die_within_the_fifth_update():
    update = Adafactor._update

    def dying(self, *arguments):
        update(self, *arguments)  # one weight in its working file is now ahead of the rest
        if arguments[1].seed.split("/")[1] == "4":
            os.kill(os.getpid(), KILLED)

    Adafactor._update = dying
