"""Small random models in the proportions of real ones, and rows that fill their batches. Built offline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.utils import is_torchvision_available

_WORDS = ["<unk>", "<pad>", "<image>", "<eos>", "word"]
_IDS = {"pad_token_id": 1, "bos_token_id": 3, "eos_token_id": 3}
_IMAGE_SIDE, _PATCH = 64, 8
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<eos> {% endfor %}"
)


def _config(kind: str, width: int) -> hf.PreTrainedConfig:
    encoder = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 6, "num_attention_heads": 4}
    text = encoder | _IDS | {"vocab_size": 8 * width, "max_position_embeddings": 1024}
    decoder = text | {"intermediate_size": width * 11 // 4, "num_hidden_layers": 8, "num_key_value_heads": 2}
    vision = encoder | {"image_size": _IMAGE_SIDE, "patch_size": _PATCH}
    if kind == "llava":
        return hf.LlavaConfig(vision_config=vision, text_config=decoder, image_token_index=_WORDS.index("<image>"))
    if kind == "clip":
        return hf.CLIPConfig(vision_config=vision, text_config=text, projection_dim=width)
    if kind == "gpt2":
        return hf.GPT2Config(**_IDS, vocab_size=64 * width, n_embd=width, n_layer=6, n_head=4)
    if kind == "mixtral":
        return hf.MixtralConfig(**decoder, num_local_experts=4, num_experts_per_tok=2)
    if kind == "qwen3_5":
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": width // 4}
        return hf.Qwen3_5TextConfig(
            **decoder, **heads, linear_key_head_dim=width // 4, linear_value_head_dim=width // 4
        )
    return hf.LlamaConfig(**decoder)


def word_tokenizer(more_words: Sequence[str] = ()) -> hf.PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*_WORDS, *more_words])}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_WORDS[:-1])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def save_model(kind: str, width: int, folder: Path, more_words: Sequence[str] = ()) -> None:
    """`kind` is llama, gpt2, mixtral, qwen3_5, llava or clip."""
    processor = word_tokenizer(more_words)
    auto_class = {"llava": hf.AutoModelForImageTextToText, "clip": hf.AutoModel}.get(kind, hf.AutoModelForCausalLM)
    if kind in ("llava", "clip"):
        images = getattr(hf, "CLIPImageProcessor" if is_torchvision_available() else "CLIPImageProcessorPil")(
            size={"shortest_edge": _IMAGE_SIDE}, crop_size={"height": _IMAGE_SIDE, "width": _IMAGE_SIDE}
        )
        processor = (
            hf.CLIPProcessor(images, processor)
            if kind == "clip"
            else hf.LlavaProcessor(images, processor, _PATCH, "default", _TEMPLATE, num_additional_image_tokens=1)
        )
    torch.manual_seed(0)
    auto_class.from_config(_config(kind, width)).save_pretrained(folder)
    processor.save_pretrained(folder)


def write_rows(kind: str, count: int, length: int, path: Path) -> Path:
    """Rows that are cut to exactly `length` tokens."""
    words = " ".join(["word"] * length)
    row: dict[str, Any] = {"text": " ".join([words] * count)}
    if kind in ("llava", "clip"):
        Image.effect_noise((_IMAGE_SIDE, _IMAGE_SIDE), 64).save(path.with_suffix(".png"))
        text = {"caption": words} if kind == "clip" else {"question": "word", "answer": words}
        row = {"image": path.with_suffix(".png").name, **text}
    path.write_text((json.dumps(row) + "\n") * (1 if "text" in row else count))
    return path
