"""Records a run: the console, `metrics.jsonl`, the trackers and `summary.json`."""

import contextlib
import importlib.metadata
import io
import itertools
import json
import math
import shutil
import time
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from common.args import TrainingArguments, UsageError, refuse_unused
from common.base.console import say
from common.base.devices import memory_in_use, peak_memory, precision_hints
from common.base.distributed import on_main
from common.base.files import write_atomically
from common.base.progress import progress_bar
from common.data.batches import Step, global_batch
from common.data.splits import Splits
from common.ema import Ema
from common.freezing import Weights
from common.optim import RotatingOptimizer
from common.run.best import BestModel
from common.run.model_files import add_file
from common.run.output_dir import require_usable, run_config, script_name

from .card import PICTURE, model_card
from .layer_norms import LayerNorms, with_distances
from .pictures import run_picture
from .report import describe_steps, group_title
from .trackers import Trackers

_SKETCHES = "layer_sketches.safetensors"  # in a checkpoint: those of step 0
_JOURNALS = ("metrics.jsonl", "layer_norms.jsonl")  # a checkpoint carries a copy of each
_TURNS_KEPT = 500  # more than their picture can show; in a longer run, neighbours are merged
_LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "bitsandbytes", "peft")


class RunLog:
    """Only rank 0 prints and writes. `Checkpoints.start` opens the log.

    `report` is the start-up summary, after the data's own lines. `rotating` names the modules that take turns.
    """

    def __init__(
        self,
        args: TrainingArguments,
        accelerator: Accelerator,
        data: Splits,
        total_steps: int,
        report: list[str],
        rotating: Iterable[str] = (),
        best: BestModel | None = None,
    ) -> None:
        if best is None:
            refuse_unused(args, ["load_best_model_at_end", "early_stopping_patience", "eval_only"], "in this script")
        self.best = best or BestModel(args)
        self._args, self._accelerator, self._data, self._total = args, accelerator, data, total_steps
        self._report, self._folder = report, Path(args.output_dir)
        self._steps_per_epoch = math.ceil(len(data.train) / global_batch(args, accelerator.num_processes))
        self._script = script_name(args)
        self._held_out = getattr(data.eval, "fingerprint", lambda: None)()  # a fork's own rows need not have one
        self._modules = {name: number for number, name in enumerate(rotating)}
        self._history: dict[str, Any] = {"tokens": 0, "seconds": 0.0, "turns": [], "before": {}, "unlogged": [0.0, 0]}
        self.rate_record: dict[str, Any] = {}  # `AutoRate` keeps its state here
        self._updated: set[str] = set()  # the modules, at any depth, whose weights this step changed
        self._sketches: dict[str, torch.Tensor] = {}
        self._failed: set[str] = set()
        self._trackers: Any = None
        self._scores: dict[str, float] = {}
        self._bar = tqdm(disable=True)

    def advance(self, step: Step, loss: float, active: Iterable[str] = ()) -> None:
        """Count a finished step."""
        self.step = step.number
        self._history["seconds"] += time.perf_counter() - self._clock
        self._history["tokens"] += step.tokens
        summed, count = self._history["unlogged"]  # the losses since the last line
        self._history["unlogged"] = [summed + loss, count + 1] if math.isfinite(loss) else [summed, count]
        self.restart_clock()
        self._loss, self._active, turns = loss, list(active), self._history["turns"]
        numbers = sorted(self._modules[name] for name in self._active if name in self._updated)
        self._updated.clear()
        span = math.ceil(self._total / _TURNS_KEPT)
        if turns and (turns[-1][0] - 1) // span == (step.number - 1) // span:
            turns[-1][1] = sorted({*turns[-1][1], *numbers})
        elif numbers != (turns[-1][1] if turns else []):
            turns.append([step.number, numbers])
        self._bar.set_postfix_str(f"loss {loss:.4f}, {self._speed_text()}", refresh=False)
        self._bar.update()

    def training(
        self,
        step: int,
        learning_rate: float,
        grad_norm: torch.Tensor,
        weights: Weights,
        optimizer: RotatingOptimizer,
    ) -> None:
        """Write a line for the step that `advance` counted last."""
        if not self._accelerator.is_main_process:
            return
        (summed, count), self._history["unlogged"] = self._history["unlogged"], [0.0, 0]
        values = {
            "loss": self._loss,
            "mean_loss": summed / count if count else self._loss,
            "epoch": step / self._steps_per_epoch,
            "learning_rate": learning_rate,
            "grad_norm": float(grad_norm) if grad_norm.isfinite() else None,  # None: fp16 skipped the step
            "tokens_per_second": self._speed(),
            "train_seconds": self._history["seconds"],
            "active_params": sum(weights.parameters[name].numel() for name in weights.masters),
            "optimizer_state_bytes": optimizer.state_bytes(weights.master_device),
            "memory_bytes": memory_in_use(self._accelerator.device),
        }
        self._append("metrics.jsonl", {"step": step, **values, "active": self._active})
        if self._modules:
            values |= {"active_modules": len(self._active), "coverage": self._coverage()}
        curves = {f"train/{key}": value for key, value in values.items() if value is not None}
        rates = {f"rates/{group_title(group)}": group["lr"] for group in optimizer.param_groups}
        with self._optional("--report_to"):
            self._accelerator.log(curves | rates, step)
        left = tqdm.format_interval(self._history["seconds"] / step * (self._total - step))
        self.say(
            f"step {step}/{self._total}: loss {values['mean_loss']:.4f}, lr {learning_rate:.3g}, "
            f"grad norm {float(grad_norm):.3g}, epoch {values['epoch']:.2f}, {self._speed_text()}, {left} left"
        )

    def evaluation(self, step: int, scores: dict[str, Any], layer_norms: LayerNorms | None = None) -> None:
        answers = {key: rows for key, rows in scores.items() if key.endswith("answers")}
        self._scores = {key: value for key, value in scores.items() if key not in answers}
        self.best.record(step, self._scores)
        if step == 0:
            live = {key: value for key, value in self._scores.items() if key.startswith("eval_")}
            self._history["before"] = {f"{key}_before": value for key, value in live.items()}
            self._sketches = {layer: sketch for layer, (_, sketch) in (layer_norms or {}).items()}
        if not self._accelerator.is_main_process:
            return
        if self._scores:
            self._append("metrics.jsonl", {"step": step, **self._scores})
            self.say(f"step {step}, held out: {list_scores(self._scores)}")
        for key, rows in answers.items():
            with self._optional("generations/"):
                write_answers(self._folder, step, key, rows)
        for row in answers.get("answers", [])[:1]:
            prompt, answer, reference = (" ".join(row[part].split()) for part in ("prompt", "answer", "reference"))
            self.say(f"  prompt: {prompt[-200:]}\n  answer: {answer[:200]}\n  reference: {reference[:200]}")
        layers = with_distances(layer_norms or {}, self._sketches)
        if layers:
            self._append("layer_norms.jsonl", {"step": step, "layers": layers})
        with self._optional("--report_to"):
            self._accelerator.log({key.replace("eval_", "eval/"): value for key, value in self._scores.items()}, step)
            self._trackers.turns(step, list(self._modules), self._history["turns"])
            if layers:
                self._trackers.layers(step, layers)
            for key, rows in answers.items():
                self._trackers.answers(step, key, rows)
        self.restart_clock()

    def has_trained(self) -> bool:
        """Whether the last step is done."""
        return self.step == self._total or self.best.out_of_patience()

    def finish(self, weights: Weights, optimizer: RotatingOptimizer, ema: Ema) -> None:
        """Write the model card and, last of all, the summary that marks the run as finished."""
        held = weights.held_bytes() + optimizer.state_bytes() + ema.held_bytes()
        exported_step = self.best.step if self._args.load_best_model_at_end else None
        summary = {
            "steps": self._total,
            "num_processes": self._accelerator.num_processes,
            "train_rows": len(self._data.train),
            "dropped_rows": self._data.dropped_rows,
            **({"sources": self._data.sources} if self._data.sources else {}),
            "learning_rate": self.rate_record.get("learning_rate", self._args.learning_rate),
            "train_tokens": self._history["tokens"],
            "train_seconds": self._history["seconds"],
            "tokens_per_second": self._speed(),
            "peak_memory_bytes": max(gather_object([peak_memory(self._accelerator.device)])),
            "state_bytes": max(gather_object([held])),
            **({"coverage": self._coverage(exported_step)} if self._modules else {}),
            **self._history["before"],
            **self._scores,
            **self.best.summary(),
            "fingerprint": self._fingerprint,
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES if find_spec(name)},
        }

        def write() -> None:
            for folder in [self._folder, self._folder / "ema"] if ema.enabled else [self._folder]:
                with self._optional(PICTURE):
                    journal = self._folder / "metrics.jsonl"
                    records = list(map(json.loads, journal.read_bytes().splitlines())) if journal.exists() else []
                    picture = run_picture(records, list(self._modules), self._history["turns"], summary["steps"])
                    picture.save(png := io.BytesIO(), "PNG")
                    add_file(folder, PICTURE, png.getvalue())
                with self._optional("README.md"):
                    card = model_card(self._args, self._script, summary, averaged=folder != self._folder)
                    add_file(folder, "README.md", card.encode())
            write_atomically(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")

        on_main(write)
        self.close()
        for remark in self.best.remarks(self._total):
            self.say(remark)
        self.say(
            f"Done: {self._speed_text()}, peak memory {summary['peak_memory_bytes'] / 2**20:,.0f} MiB. "
            f"The model is in {self._folder}"
        )

    def state_dict(self) -> dict[str, Any]:
        return self._history | {"best": self.best.state_dict(), "held_out": self._held_out, "rate": self.rate_record}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history |= state
        self.rate_record |= self._history.pop("rate", {})
        best, held_out = self._history.pop("best", None), self._history.pop("held_out", self._held_out)
        if held_out == self._held_out:
            if best:
                self.best.load_state_dict(best)
        elif self._args.load_best_model_at_end:
            raise UsageError(
                "The held-out rows are not the checkpoint's, so --load_best_model_at_end cannot compare their losses. "
                "Restore them. --eval_only scores a checkpoint on other rows."
            )
        else:
            self._history["before"] = {}
            self._report = [*self._report, "The held-out rows have changed, so earlier scores no longer count"]

    def save_to(self, checkpoint: Path) -> None:
        for name in _JOURNALS:
            if (self._folder / name).is_file():
                shutil.copyfile(self._folder / name, checkpoint / name)
        if self._sketches:
            save_file(self._sketches, checkpoint / _SKETCHES)

    def open(self, done: int, resumed: Path | None, optimizer: RotatingOptimizer, fingerprint: str) -> None:
        self.step, self._fingerprint = done, fingerprint
        if resumed and (resumed / _SKETCHES).exists():
            self._sketches = {layer: sketch.clone() for layer, sketch in load_file(resumed / _SKETCHES).items()}
        optimizer.register_step_pre_hook(self._note_update)
        if self._accelerator.is_main_process:
            for name in _JOURNALS:
                if resumed and (resumed / name).exists():
                    write_atomically(self._folder / name, _journal_so_far(resumed, name, done, self._total))
                else:
                    (self._folder / name).unlink(missing_ok=True)
            keys = {"name": "name", "lr_scale": "lr_scale", "weight_decay": "weight_decay", "param_names": "members"}
            groups = [{saved: group[key] for saved, key in keys.items()} for group in optimizer.param_groups]
            write_atomically(self._folder / "param_groups.json", json.dumps(groups, indent=2) + "\n")
        args = self._args
        self._trackers = Trackers(self._accelerator, self._script, run_config(args), done)
        lines = [
            *self._data.report,
            *self._report,
            *describe_steps(args, self._accelerator, self._total, len(self._data.train)),
            *precision_hints(args.mixed_precision, self._accelerator.device),
            *([f"Resuming from {resumed}, after step {done}"] if resumed else []),
        ]
        self.say("\n".join(lines))
        transformers.logging.disable_progress_bar()  # it would fail a save once the terminal has gone
        self._bar = progress_bar(total=self._total, initial=done, unit="step", shown=self._accelerator.is_main_process)
        self.restart_clock()

    def close(self) -> None:
        self._bar.close()
        if self._trackers:
            self._trackers.close()

    def say(self, text: str) -> None:
        if self._accelerator.is_main_process:
            say(text)

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def _note_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Being drawn is not enough for coverage: fp16 skips steps, and some layers get no gradient."""
        for group in optimizer.param_groups:
            for name, master in zip(group["active"], group["params"], strict=True):
                if group["lr"] and master.grad is not None:
                    self._updated.update(itertools.accumulate(name.split("."), "{}.{}".format))

    def _speed(self) -> float:
        return self._history["tokens"] / (self._history["seconds"] or math.inf)

    def _speed_text(self) -> str:
        speed = self._speed()
        return f"{speed:,.0f} tokens/s" if speed >= 10 else f"{speed:.2g} tokens/s"

    def _coverage(self, until: int | None = None) -> float:
        turns = [numbers for step, numbers in self._history["turns"] if until is None or step <= until]
        return len(set().union(*turns)) / len(self._modules)

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with self._optional(name), (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    @contextlib.contextmanager
    def _optional(self, output: str) -> Iterator[None]:
        """No log or picture is worth ending a run for, as long as the model can still be saved."""
        try:
            yield
        except Exception as error:
            require_usable(self._folder)
            if output not in self._failed:
                self._failed.add(output)
                self.say(f"warning: writing to {output} failed, and the run goes on: {error!r}")


def list_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{key} {value:.4f}" for key, value in scores.items())


def write_answers(folder: Path, step: int, key: str, rows: list[dict[str, Any]]) -> None:
    path = folder / "generations" / f"{key.removesuffix('answers')}step-{step}.jsonl"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _journal_so_far(checkpoint: Path, name: str, done: int, total: int) -> str:
    """The checkpoint's copy, which ends at its step whatever a killed run wrote afterwards.

    A run's last evaluation comes after its last checkpoint. If the run is extended, that line is kept.
    """
    saved, live = (checkpoint / name).read_text(encoding="utf-8"), checkpoint.absolute().parent / name
    written = live.read_text(encoding="utf-8", errors="replace") if live.is_file() else ""
    if done == total or not written.startswith(saved):
        return saved
    later = written.removeprefix(saved).splitlines(keepends=True)
    return saved + "".join(line for line in later if line.startswith(f'{{"step": {done},') and line.endswith("\n"))
