"""Saves, rotates and restores checkpoints, through Accelerate's `save_state` and `load_state`."""

import contextlib
import os
import shutil
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from common.args import TrainingArguments
from common.args.parsing import changed_flags
from common.base import RunError
from common.base.console import say
from common.base.distributed import on_main
from common.base.files import (
    REMOVED_PREFIX,
    checkpoint_folders,
    patiently,
    remove_path,
    saved_manifest,
    set_aside,
    staging,
    sync_path,
)
from common.base.memory import keep_heap
from common.data import Splits, Step
from common.ema import Ema
from common.freezing import Weights
from common.model.conversions import taking_conversions
from common.model.loading import own_class, require_trained
from common.optim import RotatingOptimizer
from common.run import output_dir
from common.run.export import (
    adapter_scale,
    copy_export,
    export_model,
    exported_state_dict,
    prepare_export,
    save_configs,
    save_model,
)
from common.run.launch import resume_command
from common.run.log import end_token_warning
from common.run.monitor import Monitor
from common.run.optimizer_checks import require_countable, require_shardable
from common.run.outline import require_fitted
from common.run.signals import StopSignal
from common.run.upload import open_repository, upload_model

from . import manifest, migration, resume
from .state_files import load_training_state, save_training_state

_MOST_UNSAVED_SECONDS = 3600


class Checkpoints:
    """Holds --output_dir for the length of a `with` block. Call `choose`, `start`, `save_if_due` and `export`."""

    def __init__(self, args: TrainingArguments, accelerator: Accelerator) -> None:
        self._args, self._accelerator, self._folder = args, accelerator, Path(args.output_dir)
        self._cleanup = contextlib.ExitStack()
        self._signal, self._stop_number = StopSignal(), 0
        self._latest: Path | None = None  # the checkpoint to resume from, then the last one saved
        self._manifest: dict[str, Any] = {}
        self._shards = accelerator.num_processes if args.fsdp else 1
        self._started = False
        if migration.migrated(args.resumed).get("skips_bad_rows"):
            args.skip_bad_rows = True

    def __enter__(self) -> "Checkpoints":
        if not self._args.dry_run:
            with contextlib.ExitStack() as held:
                on_main(lambda: held.enter_context(output_dir.locked(self._folder)))
                output_dir.require_shared(self._folder)
                may_only_upload = self._args.push_to_hub and (self._folder / "summary.json").exists()
                if not (self._args.resume_from_checkpoint or may_only_upload):
                    on_main(lambda: output_dir.require_free(self._folder, self._args))
                on_main(lambda: output_dir.require_inputs_outside(self._folder, self._args))
                if self._args.push_to_hub:
                    on_main(lambda: open_repository(self._args))
                self._cleanup = held.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if isinstance(error, Exception) and self._started:
                try:
                    output_dir.require_usable(self._folder)  # if it is not, that is the cause of whatever failed
                except RunError as cause:
                    cause.last_checkpoint = self._last_good()  # type: ignore[attr-defined]
                    raise cause from error
                self._rescue(error)
                error.last_checkpoint = self._last_good()  # type: ignore[attr-defined]
            if error is None and self._started:
                self._upload()

    def choose(self, data: Splits, total_steps: int, fixed: dict[str, Any] | None = None) -> Path | None:
        """Pick and check the checkpoint to resume from. Returns the folder to load weights from, if not the base.

        `fixed` holds further values, by description, that a resumed run must not change.
        """
        args = self._args
        require_fitted(args)
        args.freeze()  # for a script that does not call `fit_memory`
        self._settings = resume.run_settings(args, data, self._accelerator.num_processes) | (fixed or {})
        self._template_date, self._end_token = data.template_date, data.end_token
        on_main(lambda: output_dir.require_inputs_outside(self._folder, args, data.files))
        if on_main(lambda: resume.is_finished(args, self._settings, total_steps)):
            verb = "train" if args.push_to_hub else "do"
            on_main(lambda: say(f"{self._folder} holds this run, finished. There is nothing to {verb}."))
            self._upload()
            raise SystemExit(0)
        for line in data.report if self._accelerator.is_main_process else ():
            say(line)  # now, since the weights may take minutes to load
        found, saved = on_main(lambda: resume.find_checkpoint(args))
        if found is None:
            return None
        self._latest = found
        self._manifest = on_main(lambda: resume.with_todays_rows(found, saved, self._settings, args, data))
        resume.require_resumable(self._latest, self._manifest, self._settings, args, data, total_steps, self._shards)
        # Sharded weights are restored later, and adapters need the base that they were not yet merged into.
        return self._latest if self._manifest["shards"] == 1 and self._manifest["adapter_scale"] is None else None

    def start(self, weights: Weights, optimizer: RotatingOptimizer, ema: Ema, log: Monitor, processor: Any) -> int:
        """Restore the chosen checkpoint, if any, and begin to write to the folder. Returns the steps done."""
        self._weights, self._ema, self._log, self._processor = weights, ema, log, processor
        accelerator, resumed, done = self._accelerator, self._latest, self._manifest.get("step", 0)
        if self._args.fsdp:
            require_shardable(optimizer)
        require_countable(optimizer, weights.parameters, self._shards)
        members = [name for group in optimizer.param_groups for name in group["members"]]
        # For a fork that leaves out `added_rows`.
        for line in end_token_warning(weights.model, processor, self._end_token, members, "Train the embeddings"):
            log.say(line)
        prepare_export(weights.model, processor, self._args)
        on_main(lambda: require_trained(weights.model, members, weights.trained_rows, self._args))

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
        continued = resumed if resumed and resume.is_own(resumed, self._args) else None
        best = resume.best_checkpoint(resumed, done, log.best.kept_step)
        on_main(lambda: migration.record_model(self._folder, continued))
        on_main(lambda: output_dir.claim_folder(self._folder, self._args, continued, done))
        if best:
            on_main(lambda: self._fetch(best, f"checkpoint-{log.best.step}"))
        self._cleanup.callback(log.close)
        log.open(done, resumed, processor, manifest.content_checksum(self._settings))
        if accelerator.device.type == "cpu":
            keep_heap()  # only now, since loading must give its memory back
        self._signal.listen()
        self._cleanup.callback(self._signal.close)
        self._started, self._saved_step, self._ended_step = True, done, done
        self._saved_at = self._ended_at = time.monotonic()
        self._evaluate_if_due()
        return done

    def save_if_due(self, step: Step) -> None:
        """Call after each step. On SIGTERM, SIGHUP or Ctrl-C, this saves and then ends the run.

        An evaluation that is due follows, so that an error in it costs no steps.
        """
        self._ended_step = step.number
        ranks = gather_object([(int(self._signal.received()), self._hour_is_up())])
        self._stop_number = max(number for number, _ in ranks)
        if self._stop_number or step.is_due(self._args.save_steps) or any(is_up for _, is_up in ranks):
            self.save(step.number)
        self._evaluate_if_due()

    def save(self, step: int) -> None:
        output_dir.require_usable(self._folder)
        target = self._folder / f"checkpoint-{step}"
        state = None if self._args.fsdp else exported_state_dict(self._weights, self._weights.policy.checkpoint_dtype)
        with staging(self._folder, target.name) as scratch:
            self._accelerator.save_state(str(scratch))
            if self._log.best.kept_step == step:
                export_model(self._weights, self._ema, self._processor, self._args, scratch / output_dir.EXPORT)
            self._accelerator.wait_for_everyone()
            on_main(lambda: self._seal(scratch, target, step, state))
        self._latest, self._saved_step, self._saved_at = target, step, time.monotonic()
        on_main(self._rotate)
        self._log.restart_clock()
        if self._stop_number:
            command = resume_command(self._args, self._accelerator)
            self._log.say(f"Stopped after step {step}, which is saved in {target}. To resume:\n{command}")
            self._accelerator.wait_for_everyone()
            raise SystemExit(128 + self._stop_number)

    def export(self) -> None:
        """Write the last model, or with --load_best_model_at_end the best one. A worse one replaces nothing."""
        step, kept = self._log.step, self._log.best.kept_step
        if not self._args.export_worse_model and (cause := self._log.best.why_worse()):
            if self._saved_step < step and kept in (None, step):
                self.save(step)
            raise RunError(
                f"The model is worse than its base: {cause}. So no model is exported or replaced. Try a lower "
                "--learning_rate, fewer steps or more rows. To have it anyway, resume with --export_worse_model."
            )
        if kept in (None, step):
            export_model(self._weights, self._ema, self._processor, self._args)
        else:
            best = self._folder / f"checkpoint-{kept}"
            on_main(lambda: manifest.verified_manifest(best))
            on_main(lambda: copy_export(best / output_dir.EXPORT, self._folder, self._weights, self._args))

    def _hour_is_up(self) -> bool:
        """Whether one more step like the last would leave over an hour unsaved. A given --save_steps decides alone."""
        before, self._ended_at = self._ended_at, time.monotonic()
        next_end = 2 * self._ended_at - max(before, self._saved_at)
        return next_end - self._saved_at > _MOST_UNSAVED_SECONDS and not changed_flags(self._args, ["save_steps"])

    def _evaluate_if_due(self) -> None:
        """Then keep the model if it is the best so far, and the run if it ends early."""
        log, step = self._log, self._log.step
        if not log.evaluation_is_due:
            return
        log.evaluate()
        is_best, checkpoint = log.best.kept_step == step, self._folder / f"checkpoint-{step}"
        if not on_main(checkpoint.exists):
            if is_best or (self._args.save_steps and log.best.out_of_patience()):
                self.save(step)
        elif is_best and not log.has_trained():  # a run that resumes from it evaluates again, and so learns that too
            export_model(self._weights, self._ema, self._processor, self._args, checkpoint / output_dir.EXPORT)
            log.restart_clock()

    def _upload(self) -> None:
        """The other ranks do not wait, since it may take hours."""
        if self._args.push_to_hub and self._accelerator.is_main_process:
            migration.record_model(self._folder, None)
            upload_model(self._args)

    def _rescue(self, error: Exception) -> None:
        """Save the steps that an error in an evaluation or the export would cost. Inside a step, nothing is whole."""
        log = self._log
        is_between_steps = log.step > self._ended_step or log.evaluation_is_due or log.has_trained()
        if is_between_steps and log.step > self._saved_step and self._accelerator.num_processes == 1:
            traceback.clear_frames(error.__traceback__)  # frees their tensors, in case memory ran out
            self._stop_number = 0
            with contextlib.suppress(Exception):  # the first error is the one to report
                self.save(log.step)

    def _fetch(self, checkpoint: Path, name: str) -> None:
        if not (self._folder / name).exists():
            with staging(self._folder, name) as scratch:
                shutil.copytree(checkpoint, scratch, dirs_exist_ok=True)
                patiently(scratch.rename, self._folder / name)

    def _seal(self, scratch: Path, target: Path, step: int, state: dict[str, torch.Tensor] | None) -> None:
        model: Any = self._weights.model
        if state is None:
            save_configs(model, scratch, model.dtype)
        else:
            with taking_conversions(self._weights.host):
                save_model(model, state, scratch)
        self._log.save_to(scratch)
        content = {
            "step": step,
            "run_version": self._args.run_version,
            "settings": self._settings,
            "template_date": self._template_date,
            "skips_bad_rows": self._args.skip_bad_rows,
            "shards": self._shards,
            "model_class": own_class(model).__name__,
            "given": sorted(self._args.given),
            "chosen": self._args.chosen,
            "model_revision": self._args.model_revision,
            "adapter_scale": adapter_scale(model),
            "ema": {key: value for key, value in self._ema.state_dict().items() if key != "shadows"},
            "history": self._log.state_dict(),
        }
        manifest.write_manifest(scratch, content)
        if target.exists():  # another run's, copied in meanwhile
            patiently(set_aside, target)
        patiently(scratch.rename, target)
        sync_path(self._folder)

    def _rotate(self) -> None:
        found = {path: migration.migrated(saved_manifest(path)) for path in checkpoint_folders(self._folder)}
        own = [
            path
            for path, saved in found.items()
            if "settings" in saved and not manifest.changed_settings(saved["settings"], self._settings, self._args)
        ]
        kept = own[-self._args.save_total_limit :]  # all, if the limit is 0
        if self._args.load_best_model_at_end:  # each needs the best checkpoint of its time in order to resume
            kept += [self._folder / f"checkpoint-{found[path]['history']['best']['best'][0]}" for path in kept]
        for path in self._folder.glob(f"{REMOVED_PREFIX}checkpoint-*"):
            remove_path(path)
        for path in (path for path in own if path not in kept):
            try:
                output_dir.remove_checkpoint(path)
            except OSError as error:
                say(f"warning: {path} cannot be removed now ({error.strerror}). The next save will try again")

    def _last_good(self) -> str:
        if self._latest is None:
            return "No checkpoint was written yet."
        if not os.path.isdir(self._latest):
            return f"The last good checkpoint was {self._latest}, which is no longer there."
        return f"The last good checkpoint is {self._latest}."
