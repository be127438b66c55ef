"""int8 products: train_random_linear.py, with the blocks' linear layers multiplied in 8-bit integers.

A few channels of a layer's input are far larger than the rest, and would leave the others no bits. So the input and
the weight are both rotated by a Hadamard matrix, which spreads those channels out and leaves the product as it is.
Each token and each row of the weight then gets one scale. Weights are stored, updated and exported as ever, their
gradients stay in the mixed precision, and held-out scores use exact products.

    accelerate launch -m examples.int8_matmul --config configs/recommended.yaml \\
        --model_name_or_path HuggingFaceTB/SmolLM2-1.7B --dataset demo --output_dir outputs/int8

This can gain only on a wide model, and where int8 is faster than 16 bits. `make gpu-check` measures it on your GPU.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

import train_random_linear
from common.args import UsageError, parse_args, refuse_unused
from common.freezing import find_blocks
from common.model.offloading import expanded
from common.run import Checkpoints
from common.run.launch import exit_codes, launch_options, launched

GROUP = 64  # channels that are rotated together
_TOKEN_MULTIPLE = 32  # CUDA's int8 product takes no fewer than 17 rows, and is fastest on whole tiles
# Uncompiled, quantising would pass over each tensor five times, and cost more than the product saves.
_fused = torch.compile(dynamic=True)


@functools.cache
def hadamard(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Orthogonal and symmetric, so it is its own inverse. Its entries are ±1/8, which any dtype holds exactly."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / GROUP**0.5).to(device, dtype)


def rotate(rows: torch.Tensor) -> torch.Tensor:
    return (rows.reshape(-1, GROUP) @ hadamard(rows.dtype, rows.device)).view(rows.shape)


def quantise(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes, and a column with each row's fp32 scale."""
    scales = rows.abs().amax(dim=1, keepdim=True).float().clamp_min(1e-30) / 127
    return (rows / scales).round().to(torch.int8), scales


@_fused
def forward_product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T`."""
    (input_codes, token_scales), (codes, row_scales) = quantise(inputs), quantise(weight)
    return (torch._int_mm(input_codes, codes.T) * token_scales * row_scales.T).to(inputs.dtype)  # noqa: SLF001


@_fused
def backward_product(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`gradient @ weight`, with forward's codes. This sum runs over the rows, so their scales join the gradient."""
    codes, row_scales = quantise(weight)
    gradient_codes, token_scales = quantise(gradient * row_scales.T)
    by_columns = codes.T.contiguous().T  # the layout that the fast kernels take
    return (torch._int_mm(gradient_codes, by_columns) * token_scales).to(gradient.dtype)  # noqa: SLF001


def padded(rows: torch.Tensor) -> torch.Tensor:
    missing = -len(rows) % _TOKEN_MULTIPLE
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows.contiguous()


class Int8Linear(torch.autograd.Function):
    """Quantises the weight at each use. Kept codes would take a byte of the GPU for each parameter."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        rotated = rotate(expanded(weight).detach().to(inputs.dtype))
        return forward_product(rotate(padded(inputs.detach())), rotated)[: len(inputs)]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight), of_inputs = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            rotated = rotate(expanded(weight).detach().to(gradient.dtype))
            of_inputs = rotate(backward_product(padded(gradient), rotated)[: len(gradient)])
        return of_inputs, None if inputs is None else gradient.T @ inputs


def int8_forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not (layer.training and inputs.numel()):
        return F.linear(inputs, layer.weight, layer.bias)
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
    outputs = Int8Linear.apply(inputs.flatten(0, -2).to(dtype), layer.weight).unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def use_int8_products(model: nn.Module) -> int:
    """In every linear layer of the blocks whose sides allow it. Returns how many those are."""
    modules = (module for block in find_blocks(model) for module in model.get_submodule(block).modules())
    layers = [one for one in modules if type(one) is nn.Linear and one.in_features % GROUP == one.out_features % 8 == 0]
    for layer in layers:
        layer.forward = functools.partial(int8_forward, layer)  # type: ignore[method-assign]
    return len(layers)


class Int8Accelerator(Accelerator):
    """Converts the model where Accelerate's own fp8 does, so the script's loop needs no change."""

    def prepare_model(self, model: nn.Module, *args: Any, **options: Any) -> nn.Module:
        if not (count := use_int8_products(model)):
            raise UsageError(
                f"No block has an nn.Linear with a multiple of {GROUP} inputs. Use train_random_linear.py."
            )
        self.print(f"Products: {count} linear layers in rotated int8")
        return super().prepare_model(model, *args, **options)


@dataclass
class Arguments(train_random_linear.Arguments):
    """Fine-tune a causal language model by rotating through its linear layers, with products in int8."""

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_unused(self, ["torch_compile"], "with int8 products, which are compiled already")

    def describe_method(self) -> str:
        return f"{super().describe_method()}, with products in int8"


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Int8Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train_random_linear.train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
