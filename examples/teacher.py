"""Runs a teacher over the training rows once, and keeps its top log-probabilities beside the prepared data."""

import hashlib
import math
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import save
from transformers import AutoTokenizer

from common.args import UsageError
from common.base.devices import flush_allocator
from common.base.distributed import on_main
from common.base.files import sync_path
from common.base.progress import progress_bar
from common.data import Batch, Splits
from common.data.cache import cache_folder
from common.freezing import Weights
from common.model import TargetLoss, load_config, load_model, tune_blocks
from common.model.evaluation import evaluating
from common.model.loading import model_fingerprint
from common.model.predictions import log_probs_of, top_predictions
from common.run import Outline, fit_memory
from train_random_linear import Arguments, outline_run

__all__ = ["Teacher", "log_probs_of"]  # the second is for a loss of your own on what `Teacher.read` gives

ROWS_PER_FILE = 64  # a rank writes whole files, and an interrupted run keeps them
_SHARED_FLAGS = {"dataset", "output_dir", "cache_dir", "trust_remote_code", "attn_implementation", "max_memory"}
_SHARED_FLAGS |= {"max_host_memory", "frozen_device", "per_device_eval_batch_size"}


class Teacher:
    """Build it, and call `predict`, on every rank. `tokenizer` and `vocabulary` are the student's."""

    def __init__(self, args: Any, data: Splits, tokenizer: Any, vocabulary: int) -> None:
        # The teacher is fitted to the machine on its own, so it takes no memory flag that was chosen for the student.
        given = {name: getattr(args, name) for name in _SHARED_FLAGS & args.given}
        self._args = Arguments(
            model_name_or_path=args.teacher,
            model_revision=args.teacher_revision,
            mixed_precision=args.mixed_precision,
            max_instant_params="0",
            eval_only=True,
            **given,
        )
        self._args.given = frozenset(given)
        if self._args.source(flag="teacher").load(AutoTokenizer).get_vocab() != tokenizer.get_vocab():
            raise UsageError(f"--teacher {args.teacher} has another vocabulary. Give one with the student's tokenizer.")
        config = load_config(self._args).get_text_config()
        if 0 < (positions := getattr(config, "max_position_embeddings", None) or 0) < data.longest_row:
            raise UsageError(
                f"--teacher {args.teacher} has {positions:,} positions, and the longest row {data.longest_row:,} "
                f"tokens. Give another teacher, or cut the rows with --max_length {positions}."
            )
        self._args.max_length = data.longest_row
        self._vocabulary = min(vocabulary, config.vocab_size)  # one tokenizer may go with heads of several sizes
        if args.top_k > self._vocabulary:
            raise UsageError(f"--top_k {args.top_k} is more than the {self._vocabulary:,} tokens. Give 0 to keep all.")
        self._data, self._kept = data, args.top_k or self._vocabulary
        self.name = " at ".join(filter(None, [model_fingerprint(self._args), self._args.model_revision]))
        key = [self.name, data.fingerprint, self._kept, self._vocabulary, args.mixed_precision]
        digest = hashlib.sha256(repr(key).encode() + Path(__file__).read_bytes())  # people edit this file
        self.folder = cache_folder(args.cache_dir) / f"teacher-{digest.hexdigest()[:32]}"

    def predict(self, accelerator: Accelerator) -> None:
        """Write the files that are missing, and free the teacher."""
        count = math.ceil(len(self._data.train) / ROWS_PER_FILE)

        def missing() -> list[int]:
            return [number for number in range(count) if not self._file(number).exists()]

        accelerator.print(f"Teacher: its predictions take {8 * self._kept + 12:,} bytes a target in {self.folder}")
        if numbers := on_main(missing):
            self._run(numbers[accelerator.process_index :: accelerator.num_processes], accelerator)
            flush_allocator(accelerator.device)
            accelerator.wait_for_everyone()
        if missing():
            raise UsageError(f"{self.folder} is not the same folder on every machine. Give a shared --cache_dir.")

    def read(self, rows: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each of some targets, the teacher's top tokens and their `log_probs_of`."""
        ids, log_probs = torch.empty(len(rows), self._kept, dtype=torch.int32), torch.empty(len(rows), self._kept + 1)
        for row in rows.unique().tolist():
            with safe_open(self._file(row // ROWS_PER_FILE), "pt") as file:
                places = torch.searchsorted(file.get_tensor(f"{row}.positions"), positions[rows == row])
                ids[rows == row] = file.get_tensor(f"{row}.ids")[places]
                log_probs[rows == row] = file.get_tensor(f"{row}.log_probs")[places]
        return ids, log_probs

    def _file(self, number: int) -> Path:
        return self.folder / f"{number:06d}.safetensors"

    def _outline(self, args: Arguments) -> Outline:
        """The teacher's work is planned as --eval_only on the training rows."""
        return replace(outline_run(args), load_data=lambda: replace(self._data, eval=self._data.train))

    def _run(self, numbers: list[int], accelerator: Accelerator) -> None:
        args, rows = self._args, self._data.train
        outline = fit_memory(self._outline, args, accelerator)
        model = load_model(outline.model, args)
        tune_blocks(model, outline.blocks, args)
        weights = Weights(model, args, accelerator, outline.blocks, outline.linear_layers)
        target_loss, size = TargetLoss(model, args, accelerator), args.per_device_eval_batch_size
        self.folder.mkdir(parents=True, exist_ok=True)
        with evaluating(weights), weights.unquantised():
            for number in progress_bar(numbers, unit="file", shown=accelerator.is_main_process):
                tensors: dict[str, torch.Tensor] = {}
                for indices in torch.arange(len(rows))[number * ROWS_PER_FILE :][:ROWS_PER_FILE].split(size):
                    tensors |= self._predictions(target_loss, Batch(rows.batch(indices.tolist()), indices.tolist()))
                partial = self.folder / f"{uuid.uuid4()}.partial"  # another run may be writing the same file
                partial.write_bytes(save(tensors))
                sync_path(partial)
                partial.replace(self._file(number))

    def _predictions(self, target_loss: TargetLoss, batch: Batch) -> dict[str, torch.Tensor]:
        by_row = top_predictions(target_loss, batch, self._kept, self._vocabulary)
        return {f"{row}.{name}": part for row, parts in by_row.items() for name, part in parts.items()}
