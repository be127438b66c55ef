"""The rules for what is stored in which form. A run follows them, and --dry_run adds them up."""

import torch

from common.args import TrainingArguments

FLOAT_DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class StoragePolicy:
    def __init__(self, args: TrainingArguments) -> None:
        self.sharded = args.fsdp
        self.autocast_dtype = FLOAT_DTYPES[str(args.mixed_precision)]
        # Adafactor rounds its updates into the weights itself, and takes an embedding's gradient as the rows seen.
        self.factored = args.optim == "adafactor"
        self.lean_embeddings = self.factored and not self.sharded
        # A script need not have these flags.
        self.secondary_device: str | None = getattr(args, "secondary_device", None)
        self.frozen_state: str = getattr(args, "optimizer_state", "reset")
        self.flushes: bool = getattr(args, "flush_allocator", False)
        self.frozen: str = getattr(args, "frozen_dtype", None) or str(args.mixed_precision).replace("no", "fp32")

        self.quantised = self.frozen not in FLOAT_DTYPES
        self.dtype = torch.float32  # of the export, and of every parameter that is not packed
        if self.sharded and not self.quantised:
            self.dtype = FLOAT_DTYPES[self.frozen]
        elif self.quantised or self.frozen == args.mixed_precision:
            self.dtype = self.autocast_dtype
        # FSDP gathers 16-bit weights in fp32, unless the forward pass runs in their own dtype.
        self.compute_dtype = torch.float32 if self.sharded and self.dtype != self.autocast_dtype else self.dtype

    def packable(self, linear_layers: dict[str, list[str]]) -> set[str]:
        """The weights that are stored in another form while they are frozen."""
        if FLOAT_DTYPES.get(self.frozen) == self.dtype:
            return set()
        return {name for names in linear_layers.values() for name in names if not name.endswith("bias")}

    def needs_master(self, shape: torch.Size, on_secondary_device: bool) -> bool:
        """Whether an active weight needs a separate fp32 copy for the optimizer to update."""
        return on_secondary_device or (self.dtype != torch.float32 and not (self.factored and len(shape) > 1))
