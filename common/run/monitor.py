"""Reports on a run: to the console, `metrics.jsonl`, the trackers and `summary.json`."""

import contextlib
import importlib.metadata
import io
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from common.args import RotationArguments, UsageError
from common.base.console import say
from common.base.distributed import on_main
from common.base.files import write_atomically
from common.base.gpu import precision_hints
from common.base.memory import memory_in_use, peak_memory
from common.base.progress import progress_bar
from common.data import Splits, Step
from common.data.batches import global_batch
from common.ema import Ema
from common.freezing import Weights
from common.model.evaluation import score_with_ema
from common.model.replay import Replay

from .best import BestModel
from .comparison import Comparison
from .log import describe_run, journals, layer_norms, planned_steps
from .log.card import PICTURE, model_card
from .log.layer_norms import LayerNorms, with_distances
from .log.pictures import run_picture
from .log.report import describe_steps, group_title
from .log.trackers import Trackers
from .log.turns import Turns
from .model_files import add_file
from .outline import Outline
from .output_dir import require_usable, run_config, script_name

_SKETCHES = "layer_sketches.safetensors"  # in a checkpoint: those of step 0
_LIBRARIES = ("torch", "transformers", "accelerate", "datasets", "bitsandbytes", "peft")


def dry_run(outline: Outline, args: RotationArguments, accelerator: Accelerator, notes: Iterable[str] = ()) -> None:
    """--dry_run: print what would train, the script's `notes`, and the plan."""
    steps = planned_steps(outline.model, args, accelerator.num_processes, outline.load_data)
    outline.plan(args, accelerator, _summary(outline, steps, args, notes), steps)


class Monitor:
    """`score` gives the held-out scores of the weights as they are. `notes` go into the start-up summary.

    Only rank 0 prints and writes. `Checkpoints` opens it, and has it evaluate once a checkpoint that is due is safe.
    """

    def __init__(
        self,
        args: RotationArguments,
        accelerator: Accelerator,
        outline: Outline,
        data: Splits,
        total_steps: int,
        weights: Weights,
        ema: Ema,
        score: Callable[[], dict[str, Any]],
        notes: Iterable[str] = (),
        replay: Replay | None = None,
    ) -> None:
        self._args, self._accelerator, self._outline, self._data = args, accelerator, outline, data
        self._total, self._weights, self._ema, self._score, self._replay = total_steps, weights, ema, score, replay
        self._report, self._folder = _summary(outline, total_steps, args, notes), Path(args.output_dir)
        if not replay and (args.replay_weight or args.compare_with_base):
            self._report.append("warning: this script does not replay or measure drift, so the model may forget more")
        self._steps_per_epoch = math.ceil(len(data.train) / global_batch(args, accelerator.num_processes))
        self._script = script_name(args)
        self._held_out = getattr(data.eval, "fingerprint", lambda: None)()  # a fork's own rows need not have one
        self._history: dict[str, Any] = {"tokens": 0, "seconds": 0.0, "before": {}, "unlogged": [0.0, 0]}
        self._history |= {"scores": {}, "evaluation_is_due": False}
        self._turns = Turns(outline.rotation.modules, total_steps)
        self.best = BestModel(args, total_steps, data.scored_on)
        self.rate_record: dict[str, Any] = {}  # `AutoRate` keeps its state here
        self._comparison: Comparison | None = None
        self._sketches: dict[str, torch.Tensor] = {}
        self._failed: set[str] = set()
        self._trackers: Any = None
        self._bar = tqdm(disable=True)

    def begin(self) -> None:
        """Score the untrained model."""
        if self.step == 0:
            self.evaluate()

    def record(self, step: Step, loss: float, learning_rate: float, grad_norm: torch.Tensor, **own: float) -> None:
        """Count a finished step, and log it if that is due. A fork's `own` values are logged along with the loss."""
        history, active = self._history, self._outline.rotation.active(self._weights, step.number)
        self.step = step.number
        history["seconds"] += time.perf_counter() - self._clock
        history["tokens"] += step.tokens
        self.restart_clock()
        if math.isfinite(loss):
            summed, count = history["unlogged"]  # the losses since the last line
            history["unlogged"] = [summed + loss, count + 1]
            self.best.record_training(loss, step.targets)
        self._turns.end_step(step.number, active)
        self._bar.set_postfix_str(f"loss {loss:.4f}, {self._speed_text()}", refresh=False)
        self._bar.update()
        own = {name: float(value) for name, value in own.items()}
        if step.is_due(self._args.logging_steps):
            self._log_step(loss, learning_rate, grad_norm, active, own)
        elif step.number == self._first_step:
            self._say_progress(loss, learning_rate, grad_norm, own)
        history["evaluation_is_due"] = self.best.evaluates_after(step)

    @property
    def evaluation_is_due(self) -> bool:
        return self._history["evaluation_is_due"]

    def has_trained(self) -> bool:
        """Whether the last step is done."""
        return self.step == self._total or self.best.out_of_patience()

    def evaluate(self) -> None:
        scores, norms = score_with_ema(self._scores_with_drift, self._ema), None
        if self._args.log_layer_norms:  # under --fsdp, a rank that went on alone would leave the others waiting
            with contextlib.nullcontext() if self._args.fsdp else self._optional(journals.LAYER_NORMS):
                norms = layer_norms(self._weights, self._outline.blocks, self._args, self.step)
        answers = {key: scores.pop(key) for key in list(scores) if key.endswith("answers")}
        self.best.record(self.step, scores)
        self._history |= {"scores": scores, "evaluation_is_due": False}
        if self.step == 0:
            self._history["before"] = {f"{key}_before": one for key, one in scores.items() if key.startswith("eval_")}
            self._sketches = {layer: sketch for layer, (_, sketch) in (norms or {}).items()}
        if self._comparison and (self.step == 0 or self.best.may_be_exported(self.step, self.has_trained())):
            with contextlib.nullcontext() if self._accelerator.num_processes > 1 else self._optional("the answers"):
                self._comparison.ask(self.step)
        if self._accelerator.is_main_process:
            self._log_scores(scores, answers, norms)
        self.restart_clock()

    def end(self) -> None:
        """Call after the export. Writes the model card and, last of all, the summary that marks the run as finished."""
        summary = self._run_summary()

        def write() -> None:
            for folder in [self._folder, self._folder / "ema"] if self._ema.enabled else [self._folder]:
                with self._optional(PICTURE):
                    records, turns = journals.read(self._folder / journals.METRICS), self._turns
                    picture = run_picture(records, list(turns.modules), turns.changes, summary["steps"])
                    picture.save(png := io.BytesIO(), "PNG")
                    add_file(folder, PICTURE, png.getvalue())
                with self._optional("README.md"):
                    card = model_card(self._args, self._script, summary, averaged=folder != self._folder)
                    add_file(folder, "README.md", card.encode())
            write_atomically(self._folder / "summary.json", json.dumps(summary, indent=2) + "\n")

        on_main(write)
        self.close()
        done = (
            f"Done: {self._speed_text()}, peak memory {summary['peak_memory_bytes'] / 2**20:,.0f} MiB. "
            f"The model is in {self._folder}"
        )
        lines = [*self.best.remarks(), done]
        if self._comparison:
            result = self._comparison.describe(summary, self.best.training_losses(), self.best.kept_step or self.step)
            lines = ["", *result, *lines, self._comparison.chat_command()]
        self.say(*lines)

    def state_dict(self) -> dict[str, Any]:
        parts = {"turns": self._turns.changes, "best": self.best.state_dict(), "rate": self.rate_record}
        return self._history | parts | {"held_out": self._held_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history |= state
        self._turns.changes = self._history.pop("turns")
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
            self._report.append("The held-out rows have changed, so earlier scores no longer count")

    def save_to(self, checkpoint: Path) -> None:
        journals.save(self._folder, checkpoint)
        if self._sketches:
            save_file(self._sketches, checkpoint / _SKETCHES)

    def open(self, done: int, resumed: Path | None, processor: Any, fingerprint: str) -> None:
        args, optimizer = self._args, self._outline.optimizer
        self.step, self._first_step, self._fingerprint = done, done + 1, fingerprint
        if done == self._total:  # also if the run was meant to be longer when the checkpoint was saved
            self._history["evaluation_is_due"] |= not self.best.has_scored(done)
        if resumed and (resumed / _SKETCHES).exists():
            self._sketches = {layer: sketch.clone() for layer, sketch in load_file(resumed / _SKETCHES).items()}
        if self._replay and self._replay.writer and args.compare_with_base:
            writer = self._replay.writer
            self._comparison = Comparison(self._weights, writer, self._data, processor, args, self._accelerator)
        optimizer.register_step_pre_hook(self._turns.note_update)
        if self._accelerator.is_main_process:
            journals.restore(self._folder, resumed)
            keys = {"name": "name", "lr_scale": "lr_scale", "weight_decay": "weight_decay", "param_names": "members"}
            groups = [{saved: group[key] for saved, key in keys.items()} for group in optimizer.param_groups]
            write_atomically(self._folder / "param_groups.json", json.dumps(groups, indent=2) + "\n")
        self._trackers = Trackers(self._accelerator, self._script, run_config(args), done)
        lines = [
            *self._report,
            *describe_steps(args, self._accelerator, self._total, len(self._data.train)),
            *self._outline.fit,
            *precision_hints(args.mixed_precision, self._accelerator.device),
            *([f"Resuming from {resumed}, after step {done}"] if resumed else []),
        ]
        self.say(*lines)
        transformers.logging.disable_progress_bar()  # it would fail a save once the terminal has gone
        self._bar = progress_bar(total=self._total, initial=done, unit="step", shown=self._accelerator.is_main_process)
        self.restart_clock()

    def close(self) -> None:
        self._bar.close()
        if self._trackers:
            self._trackers.close()

    def say(self, *messages: str) -> None:
        for message in messages if self._accelerator.is_main_process else ():
            say(message)

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def _scores_with_drift(self) -> dict[str, Any]:
        has_drift = self._replay and self._replay.writer and self.step > 0
        return self._score() | ({"drift": self._replay.drift()} if self._replay and has_drift else {})

    def _log_step(
        self, loss: float, learning_rate: float, grad_norm: torch.Tensor, active: list[str], own: dict[str, float]
    ) -> None:
        step, weights, optimizer = self.step, self._weights, self._outline.optimizer
        (summed, count), self._history["unlogged"] = self._history["unlogged"], [0.0, 0]
        if not self._accelerator.is_main_process:
            return
        values: dict[str, Any] = {
            "loss": loss,
            "mean_loss": summed / count if count else loss,
            "epoch": step / self._steps_per_epoch,
            "learning_rate": learning_rate,
            "grad_norm": float(grad_norm) if grad_norm.isfinite() else None,  # None: fp16 skipped the step
            "tokens_per_second": self._speed(),
            "train_seconds": self._history["seconds"],
            "active_params": sum(weights.parameters[name].numel() for name in weights.masters),
            "optimizer_state_bytes": optimizer.state_bytes(weights.master_device),
            "memory_bytes": memory_in_use(self._accelerator.device),
            **own,
        }
        self._append(journals.METRICS, {**values, "active": active})
        if self._turns.modules:
            values |= {"active_modules": len(active), "coverage": self._turns.coverage()}
        curves = {f"train/{key}": value for key, value in values.items() if value is not None}
        rates = {f"rates/{group_title(group)}": group["lr"] for group in optimizer.param_groups}
        with self._optional("--report_to"):
            self._accelerator.log(curves | rates, step)
        self._say_progress(values["mean_loss"], learning_rate, grad_norm, own)

    def _say_progress(self, loss: float, learning_rate: float, grad_norm: torch.Tensor, own: dict[str, float]) -> None:
        step, epoch = self.step, self.step / self._steps_per_epoch
        left = tqdm.format_interval(self._history["seconds"] / step * (self._total - step))
        further = "".join(f"{name} {value:.4g}, " for name, value in own.items())
        self.say(
            f"step {step}/{self._total}: loss {loss:.4f}, {further}lr {learning_rate:.3g}, "
            f"grad norm {float(grad_norm):.3g}, epoch {epoch:.2f}, {self._speed_text()}, {left} left"
        )

    def _log_scores(self, scores: dict[str, float], answers: dict[str, Any], norms: LayerNorms | None) -> None:
        step = self.step
        if scores:
            self._append(journals.METRICS, scores)
            rows = f", on {self._data.scored_on}" if self._data.eval else ""  # drift needs none
            self.say(f"step {step}{rows}: {journals.list_scores(scores)}")
        for key, rows in answers.items():
            with self._optional("generations/"):
                journals.write_answers(self._folder, step, key, rows)
        for row in answers.get("answers", [])[:1]:
            prompt, answer, reference = (" ".join(row[part].split()) for part in ("prompt", "answer", "reference"))
            self.say(f"  prompt: {prompt[-200:]}\n  answer: {answer[:200]}\n  reference: {reference[:200]}")
        layers = with_distances(norms or {}, self._sketches)
        if layers:
            self._append(journals.LAYER_NORMS, {"layers": layers})
        with self._optional("--report_to"):
            self._accelerator.log({key.replace("eval_", "eval/"): value for key, value in scores.items()}, step)
            self._trackers.turns(step, list(self._turns.modules), self._turns.changes)
            if layers:
                self._trackers.layers(step, layers)

    def _run_summary(self) -> dict[str, Any]:
        """Its scores are those of the exported model."""
        held = self._weights.held_bytes() + self._outline.optimizer.state_bytes() + self._ema.held_bytes()
        return {
            "steps": self.step,
            "num_processes": self._accelerator.num_processes,
            "train_rows": len(self._data.train),
            "dropped_rows": self._data.dropped_rows,
            **({"sources": self._data.sources} if self._data.sources else {}),
            **(self._replay.summary() if self._replay else {}),
            "learning_rate": self.rate_record.get("learning_rate", self._args.learning_rate),
            "train_tokens": self._history["tokens"],
            "train_seconds": self._history["seconds"],
            "tokens_per_second": self._speed(),
            "peak_memory_bytes": max(gather_object([peak_memory(self._accelerator.device)])),
            "state_bytes": max(gather_object([held])),
            **({"coverage": self._turns.coverage(self.best.kept_step)} if self._turns.modules else {}),
            **({"scored_on": self._data.scored_on} if self._data.eval else {}),
            **self._history["before"],
            **self._history["scores"],
            **self.best.summary(),
            "fingerprint": self._fingerprint,
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES if find_spec(name)},
        }

    def _speed(self) -> float:
        return self._history["tokens"] / (self._history["seconds"] or math.inf)

    def _speed_text(self) -> str:
        speed = self._speed()
        return f"{speed:,.0f} tokens/s" if speed >= 10 else f"{speed:.2g} tokens/s"

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with self._optional(name):
            journals.append(self._folder / name, {"step": self.step, **record})

    @contextlib.contextmanager
    def _optional(self, output: str) -> Iterator[None]:
        """No log or picture is worth ending a run for, as long as the model can still be saved."""
        try:
            yield
        except Exception as error:
            require_usable(self._folder)
            if output not in self._failed:
                self._failed.add(output)
                self.say(f"warning: writing {output} failed, and the run goes on: {error!r}")


def _summary(outline: Outline, steps: int | None, args: RotationArguments, notes: Iterable[str]) -> list[str]:
    turns = describe_run(outline.model, outline.rotation, steps, args) if outline.rotation.modules else []
    return [*turns, *notes]
