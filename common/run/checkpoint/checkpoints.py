"""Saves, rotates, chooses and restores checkpoints, through Accelerate's `save_state` and `load_state`."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers.dynamic_module_utils import custom_object_save

from common.args import TrainingArguments
from common.base import UsageError
from common.base.distributed import on_main
from common.base.files import remove_path, staging, sync_path
from common.data.batches import global_batch
from common.data.splits import Splits
from common.ema import Ema
from common.freezing import Weights
from common.model.loading import model_fingerprint, own_class, settle_generation
from common.optim import RotatingOptimizer
from common.run import output_dir
from common.run.export import adapter_scale, as_own_class, exported_state_dict, save_model
from common.run.launch import resume_command
from common.run.log.metrics import JOURNALS, RunLog
from common.run.plan.planner import require_fitted
from common.run.signals import StopSignal

from . import manifest
from .state_files import load_training_state, save_training_state


class Checkpoints:
    """Holds --output_dir for the length of a `with` block. Call `choose`, then `start`, then `save`."""

    def __init__(self, args: TrainingArguments, accelerator: Accelerator) -> None:
        self._args, self._accelerator, self._folder = args, accelerator, Path(args.output_dir)
        self._cleanup = contextlib.ExitStack()
        self._signal, self._stop_number = StopSignal(), 0
        self._latest: Path | None = None  # the checkpoint to resume from, then the last one saved
        self._manifest: dict[str, Any] = {}
        self._started = False

    def __enter__(self) -> "Checkpoints":
        if not self._args.dry_run:
            with contextlib.ExitStack() as held:
                on_main(lambda: held.enter_context(output_dir.locked(self._folder)))
                output_dir.require_shared(self._folder)
                if not self._args.resume_from_checkpoint:
                    on_main(lambda: output_dir.require_free(self._folder, self._args))
                self._cleanup = held.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._cleanup.close()
        if isinstance(error, Exception) and self._started:
            note = f"The last good checkpoint is {self._latest}." if self._latest else "No checkpoint was written yet."
            error.last_checkpoint = note  # type: ignore[attr-defined]

    def choose(self, data: Splits, total_steps: int, fixed: dict[str, Any] | None = None) -> Path | None:
        """Pick and check the checkpoint to resume from. Returns the folder to load weights from, if not the base.

        `fixed` holds further values, by description, that a resumed run must not change.
        """
        args, processes = self._args, self._accelerator.num_processes
        require_fitted(args)
        rows_a_step = global_batch(args, processes)
        self._settings = manifest.fixed_settings(args) | {
            "the model (--model_name_or_path)": on_main(lambda: model_fingerprint(args)),
            manifest.TRAINING_ROWS: data.fingerprint,
            "rows a step (--per_device_train_batch_size × --gradient_accumulation_steps × processes)": rows_a_step,
        }
        self._settings |= fixed or {}
        self._template_date = data.template_date
        if args.resume_from_checkpoint == "auto" and on_main(lambda: self._is_finished(total_steps)):
            self._accelerator.print(f"{self._folder} holds this run, finished. There is nothing to do.")
            raise SystemExit(0)
        self._latest, self._manifest = on_main(self._find)
        if self._latest is None:
            return None
        manifest.explain_changed_rows(self._latest, self._manifest, self._settings)
        manifest.require_same_settings(self._latest, self._manifest["settings"], self._settings, args)
        if self._manifest["step"] > total_steps:
            raise UsageError(
                f"{self._latest} is past the run's {total_steps} steps. Raise --max_steps or --num_train_epochs."
            )
        if args.optim == "adamw_8bit" and self._manifest["shards"] != (processes if args.fsdp else 1):
            raise UsageError(
                f"{self._latest} holds 8-bit Adam state in {self._manifest['shards']} shard(s), which cannot be cut "
                "anew. Resume with the same --fsdp and, if that is on, the same number of processes."
            )
        # Sharded weights are restored later, and adapters need the base that they were not yet merged into.
        return self._latest if self._manifest["shards"] == 1 and self._manifest["adapter_scale"] is None else None

    def start(self, weights: Weights, optimizer: torch.optim.Optimizer, ema: Ema, log: RunLog, processor: Any) -> int:
        """Restore the chosen checkpoint, if any, and begin to write to the folder. Returns the steps done."""
        self._weights, self._ema, self._log, self._processor = weights, ema, log, processor
        settle_generation(weights.model, processor)
        accelerator, resumed, done = self._accelerator, self._latest, self._manifest.get("step", 0)
        optimizer = RotatingOptimizer.of(optimizer)
        if self._args.fsdp:
            optimizer.require_shardable()

        # The hooks take over from Accelerate's own handling of a prepared model, which knows no packed weights.
        def save_hook(models: list, model_states: list, folder: str) -> None:
            model_states.clear()
            save_training_state(Path(folder), weights, optimizer, ema)

        def load_hook(models: list, folder: str) -> None:
            models.clear()
            load_training_state(Path(folder), weights, optimizer, ema, self._manifest["ema"])

        accelerator.register_save_state_pre_hook(save_hook)
        accelerator.register_load_state_pre_hook(load_hook)
        if resumed:
            accelerator.load_state(str(resumed))
            weights.write_back(done)
            log.load_state_dict(self._manifest["history"])
        on_main(lambda: output_dir.claim_folder(self._folder, self._args, done if self._is_own(resumed) else None))
        self._cleanup.callback(log.close)
        log.open(done, resumed, optimizer, manifest.content_checksum(self._settings))
        self._signal.listen()
        self._cleanup.callback(self._signal.close)
        self._started = True
        return done

    def stop_requested(self) -> bool:
        """Whether any process got SIGTERM or Ctrl-C. If so, the next `save` ends the run."""
        self._stop_number = max(gather_object([int(self._signal.received())]))
        return self._stop_number > 0

    def save(self, step: int) -> None:
        target = self._folder / f"checkpoint-{step}"
        state = None if self._args.fsdp else exported_state_dict(self._weights, self._weights.checkpoint_dtype)
        with staging(self._folder, target.name) as scratch:
            self._accelerator.save_state(str(scratch))
            self._accelerator.wait_for_everyone()
            on_main(lambda: self._seal(scratch, target, step, state))
        self._latest = target
        on_main(self._rotate)
        self._log.restart_clock()
        if self._stop_number:
            command = resume_command(self._args, self._accelerator)
            self._log.say(f"Stopped after step {step}, which is saved in {target}. To resume:\n{command}")
            self._accelerator.wait_for_everyone()
            raise SystemExit(128 + self._stop_number)

    def _seal(self, scratch: Path, target: Path, step: int, state: dict[str, torch.Tensor] | None) -> None:
        model: Any = self._weights.model
        if state is None:
            if model._auto_class is not None:  # the model comes with its own code
                with as_own_class(model):
                    custom_object_save(model, scratch, config=model.config)
            model.config.save_pretrained(scratch)
            if model.can_generate():
                model.generation_config.to_json_file(scratch / "generation_config.json")
            self._processor.save_pretrained(scratch)
        else:
            save_model(model, state, self._processor, scratch)
        for name in JOURNALS:
            if (self._folder / name).exists():
                shutil.copyfile(self._folder / name, scratch / name)
        content = {
            "step": step,
            "settings": self._settings,
            "template_date": self._template_date,
            "shards": self._accelerator.num_processes if self._args.fsdp else 1,
            "model_class": own_class(model).__name__,
            "chosen": self._args.chosen,
            "adapter_scale": adapter_scale(model),
            "ema": {key: value for key, value in self._ema.state_dict().items() if key != "shadows"},
            "history": self._log.state_dict(),
        }
        manifest.write_manifest(scratch, content)
        scratch.rename(target)
        sync_path(self._folder)

    def _rotate(self) -> None:
        if self._args.save_total_limit:
            for old in output_dir.checkpoint_folders(self._folder)[: -self._args.save_total_limit]:
                remove_path(old)

    def _is_own(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self._folder.resolve()

    def _is_finished(self, total_steps: int) -> bool:
        """From a last checkpoint, the export is simply written again. Without one, training would be redone."""
        return not (self._folder / f"checkpoint-{total_steps}").exists() and output_dir.holds_finished(
            self._folder, self._args, manifest.content_checksum(self._settings)
        )

    def _find(self) -> tuple[Path | None, dict[str, Any]]:
        wanted = self._args.resume_from_checkpoint
        if wanted and wanted != "auto":
            if not Path(wanted).is_dir() or output_dir.checkpoint_folders(Path(wanted)):
                raise UsageError(
                    f"--resume_from_checkpoint {wanted} is no checkpoint. Give a checkpoint-N folder, or `auto`."
                )
            if not self._is_own(Path(wanted)):
                output_dir.require_free(self._folder, self._args)
            return Path(wanted), manifest.read_manifest(Path(wanted))
        candidates = output_dir.checkpoint_folders(self._folder) if wanted else []
        for candidate in reversed(candidates):
            try:
                return candidate, manifest.read_manifest(candidate)
            except manifest.DamagedCheckpoint as damage:
                if candidate == candidates[0]:
                    raise UsageError(
                        f"{damage} There is no earlier one. To start again, remove the checkpoints."
                    ) from None
                print(f"warning: {damage} Falling back to the one before.", flush=True)
        output_dir.require_free(self._folder, self._args)
        return None, {}
