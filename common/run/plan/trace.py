"""Finds what a micro-batch holds and does, by running the real `Weights` and loss on fake tensors."""

import contextlib
import copy
import functools
import itertools
import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from common.base import UsageError
from common.data.batches import Batch
from common.data.vision.processors import side_in_pixels
from common.freezing import Weights, copies
from common.freezing.backend import Backend
from common.freezing.copies import Copier, Transfer
from common.freezing.host import HostAllocator
from common.freezing.layers import parameter_aliases, replace_parameter
from common.freezing.storage import lazy_weight
from common.freezing.streaming import in_backward
from common.model import head, offloading, tune_blocks
from common.model import loss as loss_module
from common.model.attention import JOINED_ATTENTION
from common.model.loss import TargetLoss

from .fake_tensors import LiveBytes, gpu_kernels
from .hardware import attention_kernels
from .loops import measured_loops
from .stand_ins import repeating, use_stand_ins
from .workload import PLACEMENT_FLAGS, Workload

TRACED = "fake tensors"
_TRACED_CHUNKS = 3  # the one in use, and one in each direction on the bus. More hold no more of the device
# A trace is kept under all flags but those that are known not to bear on it.
_NOT_FOR_TRAINING = {"max_memory", "max_host_memory", "per_device_eval_batch_size", "max_batch_tokens"}
_NOT_FOR_TRAINING |= {"sampling_batch_size"}
_NOT_FOR_TRAINING |= set(PLACEMENT_FLAGS)  # all blocks are traced as streamed, and `Footprint` adds those that stay
_NOT_FOR_EVALUATION = _NOT_FOR_TRAINING | {"per_device_train_batch_size", "gradient_accumulation_steps"}
_NOT_FOR_EVALUATION |= {"gradient_checkpointing", "checkpointed_blocks", "offload_activations"}
_NOT_FOR_EVALUATION |= {"offload_active", "gradient_device", "secondary_device"}
_NOT_FOR_PROMPTS = _NOT_FOR_EVALUATION | {"max_chunk_tokens"}


@dataclass
class Trace:
    peak: Counter[str] = field(default_factory=Counter)  # the device's bytes by part, beyond weights and state
    rows: float = 1  # that were traced
    offloaded_bytes: int = 0  # of activations
    work: Counter[tuple[bool, str]] = field(default_factory=Counter)  # see `LiveBytes`
    source: str = TRACED


def find_trace(work: Workload, active: set[str], rows: float, prompt: int = 0) -> Trace:
    """Of a micro-batch that trains `active`. Without any, of an evaluation, or of reading prompts of that length."""
    ignored = _NOT_FOR_TRAINING if active else _NOT_FOR_PROMPTS if prompt else _NOT_FOR_EVALUATION
    flags = {flag.name: getattr(work.args, flag.name) for flag in fields(work.args) if flag.name not in ignored}
    if work.on_gpu:  # to which RAM and the disk are the same
        flags |= {"frozen_device": bool(work.args.frozen_device), "gradient_device": None}
    key = repr(flags), frozenset(active), rows, prompt, bool(active) and work.sums_gradients
    if key not in work.outline.traces:
        work.outline.traces[key] = _new_trace(work.changed(dict.fromkeys(PLACEMENT_FLAGS)), active, rows, prompt)
    return work.outline.traces[key]


def least_trace(work: Workload, active: set[str], rows: float) -> Trace:
    """A lower bound that takes no time, for streamed weights and a backward pass that reaches the first block."""
    reaches = any(work.block_of[name] in work.blocks[:1] for name in active)
    if not (work.on_gpu and work.offloaded and reaches) or work.image_side:
        return Trace()
    if not work.policy.offloads_active:  # as it ends, all gradients are there, and the last two blocks
        streamed = work.elements(name for name in work.offloaded - active if work.block_of[name] in work.blocks[:2])
        gradients = 4 * work.elements(active - work.sparse_gradient_sizes.keys() - work.outline.trained_rows.keys())
        return Trace(Counter(gradients=gradients, streamed_weights=0 if work.policy.quantised else 2 * streamed))
    width = work.model.config.get_text_config().hidden_size * work.policy.autocast_dtype.itemsize
    checkpoints = 0 if work.args.offload_activations else len(work.blocks) * rows * work.row_tokens * width
    return Trace(Counter(activations=int(checkpoints)))


def _new_trace(work: Workload, active: set[str], rows: float, prompt: int) -> Trace:
    ways = [(False, True), (False, False)] if work.image_side else [(True, True), (True, False), (False, False)]
    for join, shortened in ways:
        logging.disable(logging.ERROR)  # fake tensors log each failure at length
        try:
            with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
                warnings.simplefilter("ignore")
                with MemoryTrace(work, join, shortened).running() as run:
                    if prompt:
                        return run.read_prompts(math.ceil(rows), prompt)
                    return run.train(active, rows) if active else run.evaluate(rows)
        except UsageError:
            raise
        except Exception as error:  # whatever a model raises when it looks at values that are not there
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}"
        finally:
            logging.disable(logging.NOTSET)
    rows, elements = math.ceil(rows * prompt / work.row_tokens or rows), work.trained_elements(active)
    peak = Counter(activations=_estimate_activations(work, rows, training=bool(active)), gradients=4 * elements)
    flops = (4 * sum(work.sizes.values()) + 2 * elements) * rows * work.row_tokens
    source = f"layer shapes, as the model does not run on fake tensors ({reason})"
    return Trace(peak, rows, work=Counter({(False, "flops"): flops}), source=source)


class _UncheckedLoss(TargetLoss):
    """Takes the short cuts whose checks need values. Full rows take about as much memory joined as padded."""

    def __init__(self, work: Workload, *arguments: Any) -> None:
        self._known, self._may_join = work.outline.traces, work.joins_rows
        super().__init__(*arguments)

    def _check_head(self, row: torch.Tensor) -> str:
        if "head" not in self._known:
            self._known["head"] = super()._check_head(row)
        return self._known["head"]

    def _check_joining(self, row: torch.Tensor, max_length: float) -> str:
        return "" if self._may_join and self._own_attention in JOINED_ATTENTION else "no joined rows"

    def _check_chunks(self, row: torch.Tensor) -> str:
        return "it has an auxiliary loss" if getattr(self._config, "output_router_logits", False) else ""


class _FakeHost(HostAllocator):
    def __init__(self, memory: LiveBytes, part: str, on_gpu: bool, place: str | None, folder: str) -> None:
        self.shares, self.writes = False, True
        self._fake = functools.partial(memory.fake, part=f"host {part}" if on_gpu or place == "disk" else part)

    def empty(self, shape: Any, dtype: torch.dtype, shared: bool = False) -> torch.Tensor:
        return self._fake(shape, dtype)

    def zeros(self, shape: Any) -> torch.Tensor:
        return self._fake(shape, torch.float32)

    reused = empty


class _FakeCopier(Copier):
    """Counts each copy, and finishes it at once. All fake tensors are on the CPU, so their parts tell the host's."""

    def __init__(self, memory: LiveBytes, on_gpu: bool, device: torch.device) -> None:
        super().__init__(device)
        self.enabled, self._memory = on_gpu, memory

    def upload(self, source: torch.Tensor) -> Transfer:
        """A small target would be real, and so would all that is computed from it."""
        if not (self.enabled and isinstance(source, FakeTensor) and source.is_cpu):
            return super().upload(source)
        target = self._memory.fake(source.shape, source.dtype, "activations")
        return Transfer(target, self._start(target, source, "up"))

    def read_ahead(self, sources: list[torch.Tensor]) -> None:
        pass

    def _start(self, target: torch.Tensor, source: torch.Tensor, kind: str) -> Future:
        memory, traffic = self._memory, "activation copies"
        if kind == "up" and memory.part_of(source) == "host weights":
            traffic = "weight uploads"
            memory.count(target, "streamed_weights")
        elif memory.part_of(target) == "host weights":
            traffic = "gradient copies"
            memory.count(source, "gradients")
        memory.work[in_backward(), traffic] += source.nbytes
        (done := Future[None]()).set_result(None)
        return done


class MemoryTrace:
    """One rank's model without contents. Its methods work within `running()`. `shortened`: stand_ins.py, loops.py."""

    def __init__(self, work: Workload, join: bool, shortened: bool = False) -> None:
        self._work, self._join, self._shortened, self.memory = work, join, shortened, LiveBytes()
        self._copier = functools.partial(_FakeCopier, self.memory, work.on_gpu)
        # Masters and shards are `Footprint`'s matter. They change a micro-batch only through these flags.
        self._args = copy.copy(work.args)
        vars(self._args).update(torch_compile=False, fsdp=False, secondary_device=None)
        vars(self._args).update(offload_active=work.policy.offloads_active)
        if work.args.fsdp:
            in_fp32 = work.policy.compute_dtype == torch.float32
            vars(self._args).update(optim="adamw", frozen_dtype="fp32" if in_fp32 else work.args.mixed_precision)
        precision = work.policy.autocast_dtype
        self._autocast = functools.partial(torch.autocast, "cpu", precision, enabled=precision != torch.float32)

    @contextlib.contextmanager
    def running(self) -> Iterator["MemoryTrace"]:
        work, memory, self._model = self._work, self.memory, copy.deepcopy(self._work.model)
        host = functools.partial(_FakeHost, memory, "activations", work.on_gpu)
        is_sparse = work.policy.lean_embeddings or (work.outline.trained_rows and not work.args.fsdp)
        losses = repeating(head.piecewise_losses, memory) if self._shortened else head.piecewise_losses
        with contextlib.ExitStack() as stack:
            for context in (
                patch.object(loss_module, "sees_ahead", lambda *_: False),  # it needs values
                patch.multiple(offloading, HostAllocator=host, Copier=self._copier),
                *([patch.object(nn.functional, "embedding", _embed)] if is_sparse else []),
                patch.object(head, "piecewise_losses", losses),
                *(measured_loops(self._model, memory, work.outline.traces) if self._shortened else ()),
                *(self._as_on_gpu() if work.on_gpu else ()),
                memory,
            ):
                stack.enter_context(context)
            self._load()
            yield self

    def train(self, active: set[str], rows: float) -> Trace:
        work, memory = self._work, self.memory
        drawn, active = active, self._most_demanding(active) if work.policy.offloads_active else active
        self.weights.activate(active)
        left_out = use_stand_ins(self._model, work, active, memory) if self._shortened else set()
        self._model.train()
        batch, traced_rows = self.micro_batch(rows)
        memory.restart()
        for name in active:
            self._watch_gradient(name)
        earlier = []  # the sums that the step's earlier micro-batches leave
        for name in active if work.sums_gradients else ():
            if name not in work.sparse_gradient_sizes:
                self.weights.gradients[name].add(
                    memory.fake(self.weights.masters[name].shape, torch.float32, "gradients")
                )
                self._count_gradient(self.weights.gradients[name].dense)
            elif not work.policy.offloads_active:
                earlier.append(memory.fake(work.gradient_sizes[name], torch.float32, "gradients"))
        memory.work.clear()
        self.loss(batch).backward()
        if not work.sums_gradients:  # otherwise their sums are among the earlier micro-batches'
            memory.peak["gradients"] += 4 * work.own_elements(
                left_out - work.offloaded if work.policy.offloads_active else left_out
            )
        for name in drawn ^ (active - left_out):
            self._count_gradient_work(name, batch.tokens, sign=1 if name in drawn else -1)
        return Trace(memory.peak, traced_rows, round(memory.most_offloaded * rows / traced_rows), memory.work)

    def _most_demanding(self, active: set[str]) -> set[str]:
        """What to trace in place of `active`, if gradients leave the device.

        It then holds most in a block that trains whole, as a draw can make one, while the next block's weights arrive
        and the gradients of the one before leave. Or it does in the last that trains, beside all the checkpoints.
        """
        work = self._work
        first_of_kind = {work.block_kinds[block]: block for block in reversed(work.blocks)}
        towers = itertools.groupby(work.blocks, key=lambda block: block.rpartition(".")[0])
        whole = {*first_of_kind.values(), *(block for _, tower in towers for block in itertools.islice(tower, 3))}
        matrices = {name for name in active if name in work.offloaded and work.block_of[name]}
        training = [block for block in work.blocks if block in map(work.block_of.get, matrices)]
        recomputed = {b for b in training[:-1] if getattr(self._model.get_submodule(b), "gradient_checkpointing", 0)}
        needless = {name for name in matrices if self._shortened and work.block_of[name] in recomputed}
        return active - needless | {name for name in work.trainable if work.block_of[name] in whole}

    def _count_gradient_work(self, name: str, tokens: int, sign: int) -> None:
        """Of a weight that trains but was not traced so, or the reverse."""
        work, shape = self._work, self._work.shapes[name]
        if len(shape) > 1:
            used = getattr(work.model.config.get_text_config(), "num_experts_per_tok", 1) if len(shape) == 3 else 1
            self.memory.work[True, "flops"] += sign * 2 * tokens * used * shape[-2:].numel()
        if work.on_gpu and name in work.offloaded:
            itemsize = 4 if work.args.max_chunk_tokens else work.policy.dtype.itemsize  # chunks are summed first
            self.memory.work[True, "gradient copies"] += sign * itemsize * shape.numel()

    def micro_batch(self, rows: float) -> tuple[Batch, float]:
        """With the rows that it has. Of one that runs in chunks, the first few stand for all."""
        work, traced_rows = self._work, rows
        if work.args.max_chunk_tokens:
            traced_rows = min(rows, _TRACED_CHUNKS * math.ceil(work.args.max_chunk_tokens / work.row_tokens))
        batch = self._batch(traced_rows)
        whole = (1, batch.tokens) if self._join and work.joins_rows else batch.inputs["input_ids"].shape
        self.memory.whole_batch = whole, rows / traced_rows
        return batch, traced_rows

    def evaluate(self, rows: float) -> Trace:
        self._model.eval()
        if self._shortened:
            use_stand_ins(self._model, self._work, set(), self.memory)
        batch = self._batch(rows)
        self.memory.restart()
        self.memory.reads = 0.0
        with torch.no_grad(), self.weights.unquantised():
            if self._target_loss:
                next(self._target_loss.evaluate(itertools.repeat(batch, _TRACED_CHUNKS)))
            else:
                self.loss(batch)
        return Trace(self.memory.peak, rows, self.memory.most_offloaded)

    def read_prompts(self, rows: int, length: int) -> Trace:
        """Generation's first pass, which fills the model's cache: keys and values, or recurrent states."""
        ids = torch.full((rows, length), self._model.config.get_text_config().vocab_size // 2)
        self.memory.restart()
        self.memory.reads = 0.0
        with self.weights.evaluating(), self._autocast():
            self._model(input_ids=ids, use_cache=True, logits_to_keep=1)
        return Trace(self.memory.peak, rows)

    def loss(self, batch: Batch) -> torch.Tensor:
        outline = self._work.outline
        if self._target_loss:
            return self._target_loss(batch, outline.token_loss)
        with self._autocast():
            output = self._model(**{key: value for key, value in batch.inputs.items() if not key.endswith("_id")})
        # The embeddings of the other ranks, and of the other micro-batches under --grad_cache, are copies of these.
        count = self._work.ranks
        if self._model.training and getattr(self._args, "grad_cache", False):
            count *= self._args.gradient_accumulation_steps
        images, texts = (rows.float().repeat(count, 1) for rows in (output.image_embeds, output.text_embeds))
        if outline.pair_loss is None:  # the script has not handed over its loss; any needs the similarities
            return (images @ texts.T).logsumexp(dim=1).sum()
        ids = self.memory.fake(len(images), torch.long, "activations")
        return outline.pair_loss(self._model, images, texts, ids, ids)

    def _load(self) -> None:
        """As a script sets a model up."""
        work, args, model, cpu = self._work, self._args, self._model, torch.device("cpu")
        # A vision tower's blocks need not be among the workload's.
        layers = [name for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)]
        tune_blocks(model, [name for name in layers if name not in work.blocks] + work.blocks, args)
        for name, aliases in parameter_aliases(model).items():
            in_files = self.memory.fake(work.shapes[name], work.file_dtype, "host weights")
            replace_parameter(model, aliases, lazy_weight(in_files, work.policy.compute_dtype, cpu))
        for module in model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                fake = self.memory.fake(buffer.shape, buffer.dtype, "weights")
                setattr(module, key, fake if buffer.is_floating_point() else torch.zeros_like(buffer, device="cpu"))
        accelerator: Any = SimpleNamespace(device=cpu, autocast=self._autocast, num_processes=1)
        backend = Backend(
            allocator=functools.partial(_FakeHost, self.memory, "weights", work.on_gpu),
            copier=self._copier,
            quantise=self._quantised,
            flush=lambda device: None,
            require_finite=lambda name, weight: None,
            sum_over_ranks=lambda value: [value],
        )
        rows = None if work.args.fsdp else work.outline.trained_rows  # FSDP reduces whole gradients
        self.weights = Weights(model, args, accelerator, work.blocks, work.outline.linear_layers, rows, backend)
        contrasts = getattr(args, "task", None) == "retrieval"
        self._target_loss = None if contrasts else _UncheckedLoss(work, model, args, accelerator, self._join)

    def _batch(self, rows: float) -> Batch:
        with self._autocast():
            inputs = self._work.longest_batch(self._model, rows)
        self.weights.drop_copies()
        return Batch(inputs, [0] * len(inputs["input_ids"]))

    def _watch_gradient(self, name: str) -> None:
        """Tell the weight's gradient from the activations."""
        total, make_buffer = self.weights.gradients[name], self.weights.gradients[name].buffer

        def buffer(rows: int) -> torch.Tensor:
            self._count_gradient(made := make_buffer(rows))
            return made

        total.buffer = buffer  # type: ignore[method-assign]
        self.weights.parameters[name].register_post_accumulate_grad_hook(lambda _: self._count_gradient(total.dense))

    def _count_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not self.memory.part_of(gradient).startswith("host"):
            self.memory.count(gradient, "gradients", 1 / self._work.shards)

    def _quantised(self, weight: torch.Tensor, kind: str, dtype: torch.dtype, device: torch.device) -> Any:
        return SimpleNamespace(expand=functools.partial(self.memory.fake, weight.shape, dtype, "expanded_weights"))

    def _as_on_gpu(self) -> list[Any]:
        on_host = property(lambda tensor: self.memory.part_of(tensor).startswith("host"))
        return [
            gpu_kernels(*attention_kernels(self._work.policy.autocast_dtype)),
            patch.object(FakeTensor, "is_cpu", on_host),
            patch.object(copies, "streams_of", lambda device: True),
        ]


def _embed(ids: torch.Tensor, weight: torch.Tensor, *options: Any) -> torch.Tensor:
    """Fake tensors cannot be sparse. In place of the rows that were seen, the output keeps its gradient."""
    with torch.no_grad():
        rows = torch.embedding(weight, ids)
    return rows.requires_grad_(weight.requires_grad).clone()


def _estimate_activations(work: Workload, rows: int, training: bool) -> int:
    """Activations from the layer shapes: each linear layer keeps its input and output, and the logits exist whole."""
    model, args, units = work.model, work.args, work.block_of
    text, vision = model.config.get_text_config(), getattr(model.config, "vision_config", None)
    tokens, size = rows * work.row_tokens, work.policy.autocast_dtype.itemsize
    widths: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        if weight.ndim in (2, 3) and units[name]:
            turns = getattr(text, "num_experts_per_tok", None) or 1 if weight.ndim == 3 else 1
            widths[units[name]] += turns * sum(weight.shape[-2:])
    largest, layers = max(widths.values(), default=0), widths.total()
    if training and args.gradient_checkpointing:
        recomputed = min(args.checkpointed_blocks or len(widths), len(widths))
        layers = largest * (1 + len(widths) - recomputed) + recomputed * text.hidden_size
    total = tokens * size * (layers if training else largest)
    if getattr(args, "task", None) != "retrieval":
        total += tokens * text.vocab_size * 4 * 3  # logits, log-probabilities and their gradient
    if side := work.image_side:
        patches = rows * (side // (side_in_pixels(getattr(vision, "patch_size", 0)) or 14)) ** 2
        depth = getattr(vision, "num_hidden_layers", 1) if training and not args.gradient_checkpointing else 1
        total += patches * size * depth * 18 * getattr(vision, "hidden_size", 0)  # a ViT block's widths add up to 18
    return total
