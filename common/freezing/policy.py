"""The rules for what is stored in which form. A run follows them, and --dry_run adds them up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .layers import embedding_names, head_names, is_inside
from .settings import Settings

FLOAT_DTYPES = {"no": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class StoragePolicy:
    """Takes the settings as they are when it is built."""

    def __init__(self, args: Settings | Any) -> None:
        self.autocast_dtype = FLOAT_DTYPES[str(args.mixed_precision)]
        self.frozen = args.frozen_dtype or str(args.mixed_precision).replace("no", "fp32")
        self.quantised = self.frozen not in FLOAT_DTYPES
        self.frozen_device = args.frozen_device
        self.gpu_blocks, self.ram_blocks = args.gpu_blocks or 0, args.ram_blocks or 0
        self.gradient_device = args.gradient_device or "cpu"
        self.secondary_device = args.secondary_device
        self.frozen_state = getattr(args, "optimizer_state", "reset")  # a script in which nothing freezes has none
        self.flushes = args.flush_allocator
        self.sharded = args.fsdp
        self.factored = args.factored  # Adafactor rounds its updates into the weights itself
        # Under Adafactor an active weight needs no master, so it can be offloaded too, with its gradient.
        can_offload_active = bool(args.frozen_device) and args.factored and not args.secondary_device
        self.offloads_active = can_offload_active and args.offload_active is not False
        self.lean_embeddings = args.factored and not (args.fsdp or args.stock_forward)  # sparse gradients; see Weights

        # Of the export, and of every parameter that is not packed.
        self.dtype = self.autocast_dtype
        if not self.quantised and FLOAT_DTYPES[self.frozen] != self.autocast_dtype:
            self.dtype = FLOAT_DTYPES[self.frozen] if self.sharded else torch.float32
        # FSDP gathers 16-bit weights in fp32, unless the forward pass runs in their own dtype.
        self.compute_dtype = torch.float32 if self.sharded and self.dtype != self.autocast_dtype else self.dtype
        # A model that is streamed must resume from a checkpoint's files as they are, without conversion.
        self.checkpoint_dtype = self.frozen_dtype(is_packable=bool(self.frozen_device))

    def loads_lazily(self, model: nn.Module) -> bool:
        """Whether the model stays in its files' dtype while it loads. LoRA's base is its own precise copy."""
        return bool(self.frozen_device) or (self.quantised and hasattr(model, "peft_config"))

    def packable(self, linear_layers: dict[str, list[str]]) -> set[str]:
        """The weights that are stored in another form while they are frozen."""
        if FLOAT_DTYPES.get(self.frozen) == self.dtype:
            return set()
        return _linear_weights(linear_layers)

    def offloaded(self, model: nn.Module, linear_layers: dict[str, list[str]]) -> set[str]:
        """The weights on --frozen_device: those of the linear layers, the embeddings and the head."""
        if not self.frozen_device:
            return set()
        return _linear_weights(linear_layers) | embedding_names(model) | set(head_names(model))

    def places(self, model: nn.Module, blocks: Sequence[str], linear_layers: dict[str, list[str]]) -> dict[str, str]:
        """Where each `offloaded` weight is stored: `device`, `cpu` or `disk`.

        The GPU takes `gpu_blocks`. RAM takes `ram_blocks` more, and first the head, which may change at every step.
        Each place's blocks are spread over the model, so that copies from a slow one overlap the others' computation.
        """
        offloaded = self.offloaded(model, linear_layers)
        spread = sorted(range(len(blocks)), key=lambda number: (number + 1) * _GOLDEN_RATIO % 1)
        paths = [blocks[number] for number in spread]
        on_gpu, in_ram = paths[: self.gpu_blocks], [*head_names(model), *paths[self.gpu_blocks :]][: self.ram_blocks]
        places = dict.fromkeys(offloaded, str(self.frozen_device))
        for place, chosen in (("device", on_gpu), ("cpu", in_ram)):
            places |= {name: place for path in chosen for name in offloaded if is_inside(name, path)}
        return places

    def frozen_dtype(self, is_packable: bool) -> torch.dtype:
        """Of a frozen weight, or of its precise copy if it is quantised."""
        return FLOAT_DTYPES.get(self.frozen, self.dtype) if is_packable else self.dtype

    def stays_in_files(self, name: str, file_dtype: torch.dtype, is_packable: bool, place: str | None) -> bool:
        """A weight under an adapter never changes, so the model's own files can serve in place of a copy."""
        same_values = self.quantised or file_dtype == self.frozen_dtype(is_packable)
        is_offloaded = bool(self.frozen_device or self.quantised) and place == self.frozen_device
        return is_offloaded and ".base_layer." in name and same_values

    def needs_master(self, shape: torch.Size, on_secondary_device: bool) -> bool:
        """Whether an active weight needs a separate fp32 copy for the optimizer to update."""
        return on_secondary_device or (self.dtype != torch.float32 and not (self.factored and len(shape) > 1))


def _linear_weights(linear_layers: dict[str, list[str]]) -> set[str]:
    return {name for names in linear_layers.values() for name in names if not name.endswith("bias")}
