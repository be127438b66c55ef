"""The plain values that `Weights` and `Ema` read."""

from dataclasses import dataclass


@dataclass
class Settings:
    """Any object with these fields will do. A script passes its flags, whose help describes each of them."""

    seed: int = 42
    factored: bool = True  # whether the optimizer is Adafactor or Spectral, which need no fp32 masters of matrices
    optimizer_state: str = "keep"
    mixed_precision: str = "no"
    frozen_dtype: str | None = None
    frozen_device: str | None = None
    gpu_blocks: int | None = None
    ram_blocks: int | None = None
    offload_active: bool | None = None
    gradient_device: str | None = None
    secondary_device: str | None = None
    output_dir: str = "."  # holds the working files of whatever is offloaded to the disk
    flush_allocator: bool = False
    fsdp: bool = False
    stock_forward: bool = False
    ema_decay: float = 0.0
    ema_device: str = "cpu"
    ema_warmup: bool = False
