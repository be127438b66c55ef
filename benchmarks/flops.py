"""The matrix-multiply work that a method needs on given rows, whatever an implementation spends on top.

Padding, recomputation, masked attention, and the last block and the head at positions that predict no target do not
count. The model must be dense: a mixture of experts would be miscounted.
"""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from .rows import IGNORED


def find_blocks(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    name, blocks = max(lists, key=lambda pair: sum(parameter.numel() for parameter in pair[1].parameters()))
    return {f"{name}.{index}": block for index, block in enumerate(blocks)}


@dataclass
class Workload:
    blocks: list[dict[str, tuple[int, int]]]  # for each block, the shapes of its linear layers by name
    head_weights: int
    attention_width: int  # heads × their size
    tokens: int
    targets: int
    attended_pairs: int

    @classmethod
    def of(cls, config: Any, rows: list[dict[str, list[int]]]) -> "Workload":
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        linear = (torch.nn.Linear, Conv1D)
        blocks: list[Any] = [
            {
                name: tuple(layer.weight.shape)
                for name, layer in block.named_modules(prefix=prefix)
                if isinstance(layer, linear)
            }
            for prefix, block in find_blocks(model).items()
        ]
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        lengths = [len(row["input_ids"]) for row in rows]
        return cls(
            blocks=blocks,
            head_weights=model.get_output_embeddings().weight.numel(),
            attention_width=config.num_attention_heads * head_size,
            tokens=sum(lengths),
            targets=sum(label != IGNORED for row in rows for label in row["labels"][1:]),
            attended_pairs=sum(length * (length + 1) // 2 for length in lengths),
        )

    def forward_flops(self) -> int:
        weights = sum(height * width for block in self.blocks for height, width in block.values())
        attention = 4 * self.attention_width * self.attended_pairs * len(self.blocks)
        return 2 * weights * self.tokens + 2 * self.head_weights * self.targets + attention

    def useful_flops(self, active: list[str] | None, trains_embeddings: bool, lora_rank: int = 0) -> int:
        """FLOPs of a pass over all rows that trains the modules `active` (None: all), or else LoRA's adapters."""
        # A product costs 2 FLOPs a weight and position, and so does each of its two gradients.
        flops = 2 * self.head_weights * self.targets * (3 if trains_embeddings else 2)
        backward = trains_embeddings  # backward ends at the lowest thing that trains
        for block in self.blocks:
            positions = self.targets if block is self.blocks[-1] else self.tokens
            trained = [name for name in block if active is None or any(f"{name}.".startswith(f"{a}.") for a in active)]
            backward = backward or bool(trained)
            flops += 4 * self.attention_width * self.attended_pairs * (3 if backward else 1)
            for name, (height, width) in block.items():
                flops += 2 * positions * height * width * (2 if backward else 1)
                if name in trained:
                    flops += (
                        6 * positions * lora_rank * (height + width) if lora_rank else 2 * positions * height * width
                    )
        return flops
