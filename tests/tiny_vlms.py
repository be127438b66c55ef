"""Tiny random vision-language models and their processors, built offline."""

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.utils import is_torchvision_available

IMAGE_SIDE = 32
VISION_BLOCKS = 2
LANGUAGE_BLOCKS = 3
RETRIEVAL = ["clip", "siglip", "dual_encoder"]
NEED_TORCHVISION = ["internvl", "qwen2_5_vl", "qwen3_vl"]

_SPECIAL = [
    *("<pad>", "<bos>", "<turn>", "<eos>", "<image>", "<video>", "<boi>", "<eoi>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
_IDS = {token: index for index, token in enumerate(_SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
_TOKEN_IDS = {"pad_token_id": _IDS["<pad>"], "bos_token_id": _IDS["<bos>"], "eos_token_id": _IDS["<eos>"]}
_WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_VISION = {**_WIDTHS, "num_hidden_layers": VISION_BLOCKS, "image_size": IMAGE_SIDE, "patch_size": 8}
_ENCODER = {**_WIDTHS, **_TOKEN_IDS, "num_hidden_layers": LANGUAGE_BLOCKS, "vocab_size": len(_IDS)}
_ENCODER["max_position_embeddings"] = 32
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
_SIGLIP_VISION = {**_VISION, "model_type": "siglip_vision_model", "vision_use_head": False}
_IMAGE = {"image_token_id": _IDS["<image>"]}
_QWEN_VISION = {"depth": VISION_BLOCKS, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
_QWEN_VISION |= {"patch_size": 8, "out_hidden_size": 32}
_QWEN_TEXT = {**_DECODER, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_IDS = {**_IMAGE, "video_token_id": _IDS["<video>"]}
_QWEN_IDS |= {"vision_start_token_id": _IDS["<boi>"], "vision_end_token_id": _IDS["<eoi>"]}
_IDEFICS = {**_IMAGE, "scale_factor": 2, "pad_token_id": _IDS["<pad>"]}
_PALIGEMMA_EXTRA_TOKENS = 1152  # its processor adds <loc…> and <seg…>

# For each: the config class, the vision config, the text config and the other settings.
_CONFIGS = {
    "internvl": ("InternVLConfig", _VISION, {**_DECODER, "model_type": "qwen2"}, {**_IMAGE, "image_seq_length": 4}),
    "llava": (
        "LlavaConfig",
        {**_VISION, "model_type": "clip_vision_model"},
        {**_DECODER, "model_type": "llama"},
        {"image_token_index": _IDS["<image>"], "image_seq_length": 16},
    ),
    "idefics3": ("Idefics3Config", _VISION, {**_DECODER, "model_type": "llama"}, _IDEFICS),
    "smolvlm": ("SmolVLMConfig", _VISION, {**_DECODER, "model_type": "llama"}, _IDEFICS),
    "qwen2_5_vl": (
        "Qwen2_5_VLConfig",
        {**_QWEN_VISION, "window_size": 32, "fullatt_block_indexes": [1]},
        _QWEN_TEXT,
        _QWEN_IDS,
    ),
    "qwen3_vl": (
        "Qwen3VLConfig",
        {**_QWEN_VISION, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        _QWEN_TEXT,
        _QWEN_IDS,
    ),
    "gemma3": (
        "Gemma3Config",
        _SIGLIP_VISION,
        {**_DECODER, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        {
            "mm_tokens_per_image": 4,
            "image_token_index": _IDS["<image>"],
            "boi_token_index": _IDS["<boi>"],
            "eoi_token_index": _IDS["<eoi>"],
        },
    ),
    "paligemma": (
        "PaliGemmaConfig",
        _SIGLIP_VISION,
        {**_DECODER, "model_type": "gemma", "vocab_size": len(_IDS) + _PALIGEMMA_EXTRA_TOKENS},
        {"image_token_index": _IDS["<image>"], "projection_dim": 32, "hidden_size": 32},
    ),
    "clip": ("CLIPConfig", _VISION, _ENCODER, {"projection_dim": 16}),
    "siglip": ("SiglipConfig", _VISION, _ENCODER, {}),
    "dual_encoder": (
        "VisionTextDualEncoderConfig",
        {**_VISION, "model_type": "dinov2"},
        {**_ENCODER, "model_type": "bert"},
        {"projection_dim": 16},
    ),
}


def _builder(name):
    def build():
        config_class, vision, text, others = _CONFIGS[name]
        config = getattr(tf, config_class)(vision_config=dict(vision), text_config=dict(text), **others)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = (tf.AutoModel if name in RETRIEVAL else tf.AutoModelForImageTextToText).from_config(config)
            if name == "gemma3":  # starts at zero, which would hide the image from the model
                torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.02)
        return model

    return build


TINY_VLMS = {name: _builder(name) for name in _CONFIGS}


def _tokenizer(wrap="<bos> $A", **settings):
    """One token a byte. It adds BOS, as the chat template does too: the classic way to get two."""
    backend = Tokenizer(models.BPE(_IDS, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        single=wrap, pair=f"{wrap} $B:1", special_tokens=[(token, _IDS[token]) for token in ("<bos>", "<eos>")]
    )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", **settings
    )


def _template(image):
    """Like many released templates, it reads only content that is a list of parts."""
    return (
        "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}<eos>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )


def tiny_processor(name):
    if name in NEED_TORCHVISION and not is_torchvision_available():
        pytest.skip(f"the processor of {name} needs torchvision")
    square = {"height": IMAGE_SIDE, "width": IMAGE_SIDE}
    cropped = {"size": {"shortest_edge": IMAGE_SIDE}, "crop_size": square}
    if name == "internvl":
        tokens = {"start_image_token": "<boi>", "end_image_token": "<eoi>", "context_image_token": "<image>"}
        return tf.InternVLProcessor(
            tf.GotOcr2ImageProcessor(size=square, max_patches=2),
            _tokenizer(extra_special_tokens={**tokens, "video_token": "<video>"}),
            tf.InternVLVideoProcessor(size=square),
            image_seq_length=4,
            chat_template=_template("<image>\n"),
        )
    if name == "llava":
        return tf.LlavaProcessor(
            _image_processor("CLIP", **cropped),
            _tokenizer(),
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=_template("<image>\n"),
        )
    if name in ("idefics3", "smolvlm"):  # SmolVLM-256M ships this processor too
        sizes = {"size": {"longest_edge": 2 * IMAGE_SIDE}, "max_image_size": {"longest_edge": IMAGE_SIDE}}
        return tf.Idefics3Processor(
            _image_processor("Idefics3", **sizes), _tokenizer(), image_seq_len=4, chat_template=_template("<image>")
        )
    if name in ("qwen2_5_vl", "qwen3_vl"):
        sizes = {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}, "patch_size": 8}
        return (tf.Qwen3VLProcessor if name == "qwen3_vl" else tf.Qwen2_5_VLProcessor)(
            tf.Qwen2VLImageProcessor(**sizes),
            _tokenizer(extra_special_tokens={"image_token": "<image>", "video_token": "<video>"}),
            (tf.Qwen3VLVideoProcessor if name == "qwen3_vl" else tf.Qwen2VLVideoProcessor)(**sizes),
            chat_template=_template("<boi><image><eoi>"),
        )
    if name == "gemma3":
        return tf.Gemma3Processor(
            _image_processor("Gemma3", size=square),
            _tokenizer(extra_special_tokens={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}),
            image_seq_length=4,
            chat_template=_template("<boi>"),
        )
    if name == "paligemma":
        images = _image_processor("Siglip", size=square)
        images.image_seq_length = 16
        return tf.PaliGemmaProcessor(images, _tokenizer("$A", extra_special_tokens={"image_token": "<image>"}))
    if name == "siglip":
        tokenizer = _tokenizer("$A <eos>", model_max_length=32, model_input_names=["input_ids"])
        return tf.SiglipProcessor(_image_processor("Siglip", size=square), tokenizer)
    tokenizer = _tokenizer("<bos> $A <eos>", model_max_length=32)
    if name == "clip":
        return tf.CLIPProcessor(_image_processor("CLIP", **cropped), tokenizer)
    return tf.VisionTextDualEncoderProcessor(_image_processor("Bit", **cropped), tokenizer)


def _image_processor(family, **settings):
    try:
        return getattr(tf, f"{family}ImageProcessor{'' if is_torchvision_available() else 'Pil'}")(**settings)
    except ImportError:
        pytest.skip(f"in transformers {tf.__version__}, the image processor of {family} needs torchvision")


def save_tiny_vlm(name, folder):
    tiny_processor(name).save_pretrained(folder)
    TINY_VLMS[name]().save_pretrained(folder)
    return folder
