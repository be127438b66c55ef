"""Runs a model on a batch to get its loss, by the fastest way that matches the model's own forward pass."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from common.args import TrainingArguments, VisionArguments
from common.base.console import Detail
from common.base.devices import upload
from common.base.errors import UsageError
from common.data.batches import Batch, merged, probe_batches, step_targets
from common.data.splits import Rows
from common.freezing import copies
from common.freezing.policy import StoragePolicy

from . import attention
from .head import TokenLoss, chunked_loss, finish_logits
from .lean_ops import describe_lean_ops
from .offloading import Chunks, Offloader
from .overrides import overridden
from .probes import PositionWatch, fallback_reason, is_close, sees_ahead

_EVALUATED_AT_ONCE = 1 << 14  # tokens, which take long enough to hide the upload of the weights


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, targets, reduction="none")


class TargetLoss:
    """Sums a loss over a batch's target tokens.

    Short cuts are tried against the model's own forward pass, and taken if they match it: joining the rows, applying
    the head only at targets, and --max_chunk_tokens. `report` says which are in use, and why not. --stock_forward
    takes none.
    """

    def __init__(
        self, model: PreTrainedModel, args: TrainingArguments, accelerator: Accelerator, join_rows: bool = True
    ) -> None:
        self.model, self._accelerator = model, accelerator
        self._config = model.config.get_text_config()
        self._own_attention = self._config._attn_implementation
        self._tolerance = 1e-4 if args.mixed_precision == "no" else 5e-2
        self._chunk_tokens, self._offloader = args.max_chunk_tokens, Offloader(args.output_dir)
        policy = StoragePolicy(args)
        uploads_weights = copies.streams_of(accelerator.device) and (policy.frozen_device or policy.quantised)
        if getattr(model, "loss_type", "") is None:  # as for GPT-2: transformers would take this one, with a warning
            model.loss_type = "ForCausalLM"
        vocabulary = model.get_input_embeddings().weight.shape[0]
        length, generator = min(11, args.max_length or 11), torch.Generator().manual_seed(0)
        row = torch.randint(vocabulary // 4, vocabulary // 2, (1, length), generator=generator)
        model.eval()
        uncompiled = torch.compiler.set_stance("force_eager") if args.torch_compile else contextlib.nullcontext()
        with torch.no_grad(), accelerator.autocast(), uncompiled:
            # Some vision-language models read their prompt both ways on purpose.
            if not isinstance(args, VisionArguments) and sees_ahead(model, row.to(accelerator.device)):
                raise UsageError(
                    f"--model_name_or_path {args.model_name_or_path} is not causal: each token sees those after it, "
                    "so the model would read its targets instead of learning them. Give a decoder, such as Llama."
                )
            stock = "--stock_forward is set" if args.stock_forward else ""
            why_whole = stock or fallback_reason(lambda: self._check_head(row.to(accelerator.device)))
            self._lean_head = not why_whole
            longest = args.max_length or getattr(self._config, "max_position_embeddings", None) or math.inf
            why_padded = (stock or fallback_reason(lambda: self._check_joining(row, longest))) if join_rows else ""
            self.joins_rows = join_rows and not why_padded
            why_uncut = why_whole
            if not why_whole and join_rows and (self._chunk_tokens or uploads_weights):
                why_uncut = fallback_reason(lambda: self._check_chunks(row))
        if self._chunk_tokens and why_uncut:
            raise UsageError(
                f"--max_chunk_tokens does not work on this model: {why_uncut}. "
                f"Give --max_batch_tokens {self._chunk_tokens} in its place."
            )
        self._evaluated_at_once = _EVALUATED_AT_ONCE if uploads_weights and join_rows and not why_uncut else 0
        model.train()
        if args.fsdp and not join_rows:
            # Under a frozen language model only images lead back through the blocks, and a rank may have none.
            model.get_input_embeddings().register_forward_hook(_require_gradient)
        own_head = f"falling back to the model's own, at every position: {why_whole}"
        self.report: list[str] = [Detail(f"Head: {own_head if why_whole else 'applied at targets only, in chunks'}")]
        if join_rows:
            rows = f"falling back to padding: {why_padded}" if why_padded else "joined, without padding"
            self.report.append(Detail(f"Rows: {rows}"))
        self.report += describe_lean_ops(model, accelerator.device)

    def __call__(self, batch: Batch, token_loss: TokenLoss = cross_entropy) -> torch.Tensor:
        """The sum of `token_loss` over the targets, each times its entry in the batch's `weights` if there are any.

        `token_loss(logits, targets)` gets fp32 logits with a row for each of some targets, and returns a loss for
        each, or their sum. It may see a target more than once. If it has parameters named `rows` and `positions`, it
        also gets, as CPU tensors, each target's index in the data set and its index in that row's `input_ids`.
        In training, a mixture's auxiliary loss is added once for each target, as the model's own mean would.
        """
        loss, auxiliary = self._losses(batch, token_loss, self._chunk_tokens, summed=True)
        if not self.model.training:
            return loss
        # Rows may reach nothing that trains, such as text rows when the language model is frozen.
        loss = loss + auxiliary
        return loss if loss.requires_grad else loss.requires_grad_()

    def by_row(self, batch: Batch, token_loss: TokenLoss = cross_entropy) -> torch.Tensor:
        """The same sum for each row, without an auxiliary loss."""
        losses, auxiliary = self._losses(batch, token_loss, self._chunk_tokens, summed=False)
        counts = (batch.inputs["labels"][:, 1:] != -100).sum(dim=1).tolist()
        return torch.stack([row.sum() for row in losses.split(counts)]) + 0 * auxiliary

    def evaluate(self, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
        """Summed cross-entropies, each with its number of targets. Batches share the upload of offloaded weights."""
        for group in _runs(batches, lambda batch: batch.inputs["input_ids"].numel(), self._evaluated_at_once):
            batch, limit = group[0], self._chunk_tokens
            if len(group) > 1:  # no chunk is larger than one of the batches
                largest = max(one.tokens if self.joins_rows else one.inputs["input_ids"].numel() for one in group)
                batch, limit = merged(group), min(largest, limit or largest)
            yield float(self._losses(batch, cross_entropy, limit, summed=True)[0]), batch.targets

    def probe(self, rows: Rows, args: TrainingArguments) -> tuple[Callable[[TokenLoss], float], float]:
        """For `AutoRate`: what takes the mean of a loss on a few fixed `rows`; and the targets in a mean step."""
        batches = probe_batches(rows, args)

        def mean_loss(token_loss: TokenLoss) -> float:
            return sum(float(self(batch, token_loss)) for batch in batches) / sum(batch.targets for batch in batches)

        return mean_loss, step_targets(rows, args)

    def _losses(self, batch: Batch, token_loss: TokenLoss, limit: int | None, summed: bool) -> tuple[torch.Tensor, Any]:
        """The loss of each target or of all; and the auxiliary loss, once for each target."""
        inputs = dict(batch.inputs)
        labels, weights = inputs.pop("labels"), inputs.pop("weights", None)
        is_target = nn.functional.pad(labels[:, 1:] != -100, (1, 0))
        rows, positions = is_target.nonzero().unbind(1)  # on the CPU, so the device need not wait
        wanted = inspect.signature(token_loss).parameters
        given = {"positions": positions} if "positions" in wanted else {}
        if "rows" in wanted:
            given["rows"] = torch.tensor(batch.indices, dtype=torch.long)[rows]
        targets, weights = labels[is_target], None if weights is None else weights[is_target]
        chunks = self._chunks_for(inputs["attention_mask"], limit) if limit else None
        if self.joins_rows:
            is_target = is_target[inputs["attention_mask"].bool()][None]
            inputs = attention.join_rows_of(inputs, self._own_attention)
        # A token is predicted at the position before it.
        parts = is_target.split(chunks.sizes, chunks.dim) if chunks else [is_target]
        places = [part.flatten().nonzero()[:, 0] - 1 for part in parts]
        inputs, places, targets, weights = upload((inputs, places, targets, weights), self._accelerator.device)

        def loss_at(logits: torch.Tensor, which: slice) -> torch.Tensor:
            losses = token_loss(logits, targets[which], **{name: value[which] for name, value in given.items()})
            if not losses.ndim and len(logits) > 1 and not (summed and weights is None):  # a sum cannot be taken apart
                ones = enumerate(logits.split(1), start=which.start)
                return torch.cat([loss_at(one, slice(index, index + 1)) for index, one in ones])
            return losses.view(-1) if weights is None else losses * weights[which]

        def finished_loss_at(logits: torch.Tensor, which: slice) -> torch.Tensor:
            return loss_at(finish_logits(logits, self._config).float(), which)

        joined = attention.joined_attention(self._config) if self.joins_rows else contextlib.nullcontext()
        with self._accelerator.autocast(), joined:
            if self._lean_head:
                output, hidden = self._run_without_head(inputs, chunks)
                if chunks:
                    pairs = zip(places, chunks.parts_of(hidden), strict=True)
                    states = [self._offloader.send(_at(place, self._offloader.fetch(part))) for place, part in pairs]
                else:
                    states = [_at(places[0], hidden)]
                head = self.model.get_output_embeddings()
                losses = chunked_loss(states, head, finished_loss_at, summed, self._offloader if chunks else None)
                auxiliary = self._auxiliary(output)
                if not chunks:  # FSDP begins its backward pass at the model's output, on every rank alike
                    auxiliary = auxiliary + 0 * output.logits[0, 0, 0].float()
            else:
                # Only the model knows how it weighs an auxiliary loss, and only with labels does it say.
                asks = self.model.training and len(targets) and getattr(self._config, "output_router_logits", False)
                labels = torch.full_like(inputs["input_ids"], -100).put_(places[0] + 1, targets)
                output = self.model(**inputs, **{"labels": labels} if asks else {}, use_cache=False)
                logits = _at(places[0], output.logits).float()
                losses = loss_at(logits, slice(0, len(targets))) if len(targets) else logits.sum(dim=1)
                losses = losses.sum() if summed else losses
                auxiliary = output.loss - cross_entropy(logits, targets).mean() if asks else 0.0
        if self.joins_rows:
            attention.join_in_backward(self._config, losses)
        return losses, auxiliary * len(targets)

    def _chunks_for(self, mask: torch.Tensor, limit: int) -> Chunks | None:
        """Runs of rows with at most `limit` tokens, or one longer row. None if the whole batch is within it."""
        lengths = mask.sum(dim=1).tolist() if self.joins_rows else [mask.shape[1]] * len(mask)
        if sum(lengths) <= limit:
            return None
        runs = list(_runs(lengths, int, limit))
        if not self.joins_rows:
            return Chunks(0, [len(run) for run in runs], [{} for _ in runs], self._offloader, limit)
        options = upload([attention.row_ends(run, self._own_attention) for run in runs], self._accelerator.device)
        return Chunks(1, [sum(run) for run in runs], options, self._offloader, limit)

    def _auxiliary(self, output: Any) -> torch.Tensor | float:
        auxiliary = getattr(output, "aux_loss", None)
        return 0.0 if auxiliary is None else getattr(self._config, "router_aux_loss_coef", 0.0) * auxiliary

    def _run_without_head(self, inputs: dict[str, Any], chunks: Chunks | None = None) -> tuple[Any, torch.Tensor]:
        """Run the whole model, with its hooks and auxiliary losses, and catch what it hands to its head."""
        caught = []

        def catch(hidden: torch.Tensor) -> torch.Tensor:
            caught.append(hidden)
            first = torch.zeros(1, 1, 1, device=hidden.device) if chunks else hidden[:, :1, :1]
            return first.repeat(1, 1, self.model.get_output_embeddings().out_features)

        in_chunks = chunks.applied(self.model) if chunks else contextlib.nullcontext()
        with overridden(self.model.get_output_embeddings(), forward=catch), in_chunks:
            output = self.model(**inputs, use_cache=False)
        (hidden,) = caught
        return output, hidden

    def _check_head(self, row: torch.Tensor) -> str:
        """Why the head cannot be applied in chunks, or nothing."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return "it is not a plain linear layer"
        # Logits far larger than a model's own show up any cap or scale, in any precision.
        ramp = torch.linspace(-100, 100, head.out_features, device=row.device).expand(*row.shape, -1)
        with overridden(head, forward=lambda hidden: ramp.clone()):
            own = self.model(input_ids=row, labels=row, use_cache=False)
        _, hidden = self._run_without_head({"input_ids": row})
        expected = finish_logits(ramp, self._config)
        same_shapes = hidden.shape[:-1] == row.shape and own.logits.shape == ramp.shape
        if not (same_shapes and torch.allclose(own.logits.float(), expected, atol=1e-3)):
            return "the model changes its logits in a way of its own"
        if getattr(own, "aux_loss", None) is not None:
            with overridden(head, forward=lambda hidden: torch.zeros_like(ramp)):
                own = self.model(input_ids=row, labels=row, use_cache=False)
            if abs(own.loss - torch.tensor(head.out_features).log() - self._auxiliary(own)) > 1e-4:
                return "the model weighs its auxiliary loss in a way of its own"
        return ""

    def _check_joining(self, row: torch.Tensor, max_length: float) -> str:
        """Why the rows cannot be joined, or nothing."""
        if self._own_attention not in attention.JOINED_ATTENTION and "flash" not in self._own_attention:
            return f"{self._own_attention} attention takes no joined rows"
        if (getattr(self._config, "attention_chunk_size", None) or max_length) < max_length:
            return "the model limits attention in a way of its own"
        first_row = torch.arange(row.shape[1] - 1, device=self._accelerator.device)

        def poison_first_row(module: nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            return embedded.index_fill(1, first_row, torch.nan)

        expected, _ = self._probe(row, joined=False)
        with PositionWatch(len(first_row) + row.shape[1]) as positions:
            joined, _ = self._probe(row, joined=True)
        # NaN reaches the second row through any leak, however faint.
        with self.model.get_input_embeddings().register_forward_hook(poison_first_row):
            poisoned, _ = self._probe(row, joined=True)
        if poisoned[len(first_row) - 1 :].isnan().any():
            return "joined rows would leak into each other"
        if not is_close(joined, expected, self._tolerance):
            return "joined rows would get other logits"
        if positions.counted:
            return "the model counts positions from the start of the batch, not of each row"
        return ""

    def _check_chunks(self, row: torch.Tensor) -> str:
        """Why the blocks cannot run a chunk at a time, or nothing."""
        expected, own_auxiliary = self._probe(row, self.joins_rows)
        cut, auxiliary = self._probe(row, self.joins_rows, limit=math.ceil(row.shape[1] / 2))
        if not is_close(cut, expected, self._tolerance):
            return "chunks would get other logits"
        if not math.isclose(auxiliary, own_auxiliary, rel_tol=self._tolerance):
            return "chunks would get another auxiliary loss"
        return ""

    def _probe(self, row: torch.Tensor, joined: bool, limit: int | None = None) -> tuple[torch.Tensor, float]:
        """The logits at the targets of two rows, the first a token shorter than `row`; and the auxiliary loss."""
        ids = torch.cat([row, row.flip(1)])
        mask = torch.ones_like(ids).tril(row.shape[1] - 2)
        batch = Batch({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}, [0, 1])
        self.joins_rows = joined
        logits, auxiliary = self._losses(batch, lambda logits, targets: logits.clone(), limit, summed=False)
        return logits.view(batch.targets, -1), float(auxiliary)


def _at(places: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    return states.flatten(0, 1).index_select(0, places)


def _runs(items: Iterable[Any], size: Callable[[Any], int], limit: int) -> Iterator[list[Any]]:
    """Runs of items whose sizes add up to at most `limit`, or one larger item."""
    run: list[Any] = []
    total = 0
    for item in items:
        if run and total + size(item) > limit:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def _require_gradient(module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
    return output if output.requires_grad or not torch.is_grad_enabled() else output.requires_grad_().clone()
