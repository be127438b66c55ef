"""The flags, and how they are read from the command line and a config file."""

from common.base import UsageError

from .flags import RotationArguments, TrainingArguments, VisionArguments
from .parsing import flag, parse_args, refuse_unused

__all__ = [
    "RotationArguments",
    "TrainingArguments",
    "UsageError",
    "VisionArguments",
    "flag",
    "parse_args",
    "refuse_unused",
]
