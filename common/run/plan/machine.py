"""The memory and disk that a run may use: the user's limits, or else what is free."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import convert_file_size_to_int

from common.args import TrainingArguments, UsageError
from common.base.files import checkpoint_folders
from common.base.gpu import gpu_module

from .describe import size_text
from .hardware import free_gpu_bytes, free_host_bytes


@dataclass(frozen=True)
class Machine:
    """Sizes are in bytes, and infinite where they are not known. In a CPU run, `device` is the RAM."""

    kind: str  # gpu or cpu
    ranks: int
    device: float
    host: float
    disk: float

    @classmethod
    def of(cls, args: TrainingArguments, kind: str, ranks: int) -> "Machine":
        device, host, disk = _size(args, "max_memory"), _size(args, "max_host_memory"), math.inf
        if kind == "cpu":
            device, host = min(device, host), math.inf
        elif gpu_module():
            machines = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            if not (args.dry_run and args.max_memory):  # which may be for another card
                device = min(device, free_gpu_bytes())
            host = host if args.max_host_memory else machines * free_host_bytes()
        if not args.dry_run:  # the checkpoints that are there are among those that the plan counts
            saved = (path for folder in checkpoint_folders(Path(args.output_dir)) for path in folder.rglob("*"))
            disk = shutil.disk_usage(args.output_dir).free + sum(path.lstat().st_size for path in saved)
        return cls(kind, args.dry_run_processes or ranks, device, host, disk)

    def __str__(self) -> str:
        sizes = {"GPU memory": self.device, "RAM": self.host} if self.kind == "gpu" else {"RAM": self.device}
        return " and ".join(f"{size_text(size)} of {place}" for place, size in sizes.items() if size < math.inf)


def _size(args: TrainingArguments, name: str) -> float:
    text = getattr(args, name)
    try:
        return convert_file_size_to_int(text.upper().replace(" ", "")) if text else math.inf
    except (ValueError, OverflowError):
        raise UsageError(f"--{name} takes a size such as 8GB or 2GiB, not {text!r}.") from None
