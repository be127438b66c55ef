"""Makes a resumed run start from the base model that it began with: the same commit, class and storage type."""

import contextlib
import json
from pathlib import Path
from typing import Any

from common.args import TrainingArguments
from common.base import UsageError
from common.base.files import MANIFEST
from common.run.output_dir import checkpoint_folders, saved_flags

MODEL_SETTING = "the model (--model_name_or_path)"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def recall_base_model(args: TrainingArguments) -> None:
    """Settle `args` before the model's config is read. The checkpoint is verified later, when it is chosen."""
    if not args.resume_from_checkpoint:
        return
    folder, checkpoints = Path(args.output_dir), [Path(args.resume_from_checkpoint)]
    model = revision = None
    if args.resume_from_checkpoint == "auto":
        checkpoints = checkpoint_folders(folder)
        flags = saved_flags(folder)  # a finished run need not have a checkpoint
        model, revision = flags.get("model_name_or_path"), flags.get("model_revision")
    for checkpoint in reversed(checkpoints):
        with contextlib.suppress(*_UNREADABLE):
            manifest = json.loads((checkpoint / MANIFEST).read_bytes())
            model, revision = manifest["settings"][MODEL_SETTING], manifest.get("model_revision")
            args.resumed_model_class = manifest["model_class"]
            _recall_storage(args, manifest["settings"].get("--frozen_dtype"))
            break
    if model == args.model_name_or_path:
        args.model_revision = args.model_revision or revision


def _recall_storage(args: Any, saved: str | None) -> None:
    """--frozen_device changes the default of --frozen_dtype, yet a resumed run may add or drop it."""
    is_default = "frozen_dtype" not in args.given and getattr(args, "frozen_dtype", None) == "fp32"
    if is_default and saved in ("fp32", "bf16", "fp16") and not (args.fsdp or args.torch_compile):
        args.frozen_dtype, args.given = saved, args.given | {"frozen_dtype"}


def require_same_revision(checkpoint: Path, manifest: dict[str, Any], args: TrainingArguments) -> None:
    saved = manifest.get("model_revision")
    if saved and saved != args.model_revision:
        raise UsageError(
            f"The checkpoint {checkpoint} comes from commit {saved} of {args.model_name_or_path}, and "
            f"--model_revision names {args.model_revision}. Remove the flag, or start a new run."
        )
