"""Published models' shapes, and random weights of such a shape that never fill the memory.

python -m benchmarks.shapes Llama-3.1-8B outputs/llama_8b --tokenizer HuggingFaceTB/SmolLM2-135M --weights
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPConfig,
    GptOssConfig,
    LlamaConfig,
    PreTrainedConfig,
    Qwen2_5_VLConfig,
    Qwen3_5TextConfig,
    Qwen3MoeConfig,
)


def _llama_3(hidden: int, intermediate: int, layers: int, heads: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        dtype=torch.bfloat16,
    )


def _tower(hidden: int, intermediate: int, layers: int, heads: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


SHAPES = {
    "Llama-3.1-8B": _llama_3(4096, 14336, 32, 32),
    "Llama-3.1-70B": _llama_3(8192, 28672, 80, 64),
    # Its language model, in which three blocks in four have linear attention.
    "Qwen3.5-9B": Qwen3_5TextConfig(
        **_tower(4096, 12288, 32, 16),
        vocab_size=248320,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=262144,
        dtype=torch.bfloat16,
    ),
    "Qwen3-30B-A3B": Qwen3MoeConfig(
        **_tower(2048, 6144, 48, 32),
        vocab_size=151936,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        max_position_embeddings=40960,
        dtype=torch.bfloat16,
    ),
    # With its experts unpacked from MXFP4, as they train.
    "gpt-oss-20b": GptOssConfig(
        **_tower(2880, 2880, 24, 64),
        vocab_size=201088,
        num_key_value_heads=8,
        head_dim=64,
        num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128,
        dtype=torch.bfloat16,
    ),
}
_QWEN_ROTARY = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
IMAGE_SHAPES = {  # for plans alone
    "Qwen2.5-VL-7B": Qwen2_5_VLConfig(
        text_config=_tower(3584, 18944, 28, 28) | {"num_key_value_heads": 4, "rope_parameters": _QWEN_ROTARY},
        vision_config={"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "out_hidden_size": 3584},
        dtype=torch.bfloat16,
    ),
    "CLIP-L-336": CLIPConfig(
        text_config=_tower(768, 3072, 12, 12),
        vision_config=_tower(1024, 4096, 24, 16) | {"image_size": 336, "patch_size": 14},
        projection_dim=768,
    ),
}


def save_random_weights(config: PreTrainedConfig, folder: Path) -> None:
    """In bf16, a file for each tensor. Each is a window on one pool of random values, which is quick to make."""
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    generator = torch.Generator().manual_seed(0)
    values = (0.02 * torch.randn((1 << 22) + 15, generator=generator)).bfloat16()
    pool = values.repeat(2 + max(shape.numel() for shape in shapes.values()) // len(values))
    files = {}
    for number, (name, shape) in enumerate(shapes.items(), start=1):
        start = int(torch.randint(len(values), (), generator=generator))
        weight = pool[start : start + shape.numel()].view(shape) if len(shape) > 1 else pool.new_ones(shape)
        files[name] = f"model-{number:05d}-of-{len(shapes):05d}.safetensors"
        save_file({name: weight}, folder / files[name], metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[*SHAPES, *IMAGE_SHAPES])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", help="Hub id or folder of a tokenizer to save beside the config")
    parser.add_argument("--weights", action="store_true", help="also write random weights; a plan needs none")
    args = parser.parse_args()
    if args.weights and args.shape not in SHAPES:
        parser.error(f"--weights takes only {', '.join(SHAPES)}.")
    (SHAPES | IMAGE_SHAPES)[args.shape].save_pretrained(args.folder)
    if args.tokenizer:
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(args.folder)
    if args.weights:
        save_random_weights(SHAPES[args.shape], args.folder)


if __name__ == "__main__":
    main()
