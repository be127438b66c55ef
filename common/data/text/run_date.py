"""The date that a chat template prints. It is that of the run's first start, so that a resume gets the same rows."""

import contextlib
import datetime
import functools
import json
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.base.files import MANIFEST, RUN_CONFIG


def template_date(args: TrainingArguments, owner: Any) -> str | None:
    """None unless the template of this tokenizer or processor asks for the date."""
    if "strftime_now" not in str(getattr(owner, "chat_template", None)):
        return None
    for path in _records_of_the_run(args):
        with contextlib.suppress(OSError, ValueError):  # a damaged checkpoint is reported when it is chosen
            saved = json.loads(path.read_bytes()) if path.suffix == ".json" else None
            if isinstance(saved, dict) and saved.get("template_date"):
                return datetime.date.fromisoformat(str(saved["template_date"])).isoformat()
    # The first release recorded no date, and a finished run may have no checkpoint left. The files' age must do.
    ages = [path.stat().st_mtime for path in _records_of_the_run(args) if path.is_file()]
    return (datetime.date.fromtimestamp(min(ages)) if ages else datetime.date.today()).isoformat()


@functools.cache
def fixed_clock(date: str) -> str:
    """Jinja that redefines `strftime_now` to give `date`, and prints nothing. Templates take no Python functions."""
    day = datetime.date.fromisoformat(date)
    values = {f"%{letter}": day.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(value)})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _records_of_the_run(args: TrainingArguments) -> list[Path]:
    if not args.resume_from_checkpoint:
        return []
    if args.resume_from_checkpoint == "auto":
        folder = Path(args.output_dir)
        manifests = [path for path in folder.glob(f"checkpoint-*/{MANIFEST}") if path.parent.name[11:].isdigit()]
        return [*sorted(manifests), folder / RUN_CONFIG]
    checkpoint = Path(args.resume_from_checkpoint)
    return [checkpoint / MANIFEST, checkpoint.parent / RUN_CONFIG]
