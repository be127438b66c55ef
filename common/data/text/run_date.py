"""The date that a chat template prints. It is that of the run's first start, so that a resume gets the same rows."""

import contextlib
import datetime
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.base.files import MANIFEST, RUN_CONFIG


def template_date(args: TrainingArguments, owner: Any) -> str | None:
    """The day of the run's first start, if the template of this tokenizer or processor prints the date."""
    if "strftime_now" not in str(getattr(owner, "chat_template", None)):
        return None
    with contextlib.suppress(ValueError):
        return datetime.date.fromisoformat(str(args.resumed.get("template_date"))).isoformat()
    # A finished run may have no checkpoint left, or one without a date. The files' age must do.
    files = []
    if args.resume_from_checkpoint == "auto":
        files = [*Path(args.output_dir).glob(f"checkpoint-*/{MANIFEST}"), Path(args.output_dir, RUN_CONFIG)]
    elif args.resume_from_checkpoint:
        files = [Path(args.resume_from_checkpoint, MANIFEST), Path(args.resume_from_checkpoint).parent / RUN_CONFIG]
    ages = [path.stat().st_mtime for path in files if path.is_file()]
    return (datetime.date.fromtimestamp(min(ages)) if ages else datetime.date.today()).isoformat()
