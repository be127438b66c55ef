import json

import pytest
import transformers as tf
from PIL import Image
from tiny_vlms import IMAGE_SIDE, RETRIEVAL, TINY_VLMS, tiny_processor
from transformers.utils import is_torchvision_available

from common.args import VisionArguments
from common.base import UsageError
from common.data import load_processor


def load(name, folder, **flags):
    args = VisionArguments(model_name_or_path=str(folder), dry_run=True, **flags)
    return load_processor(args, TINY_VLMS[name]().config)


def saved(name, folder):
    tiny_processor(name).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "side", "image_tokens"),
    [
        ("smolvlm", 16, 1),
        ("idefics3", 48, 9),
        ("internvl", 48, 9),
        ("qwen2_5_vl", 48, 8),  # 2 × 4 cells: the most that keep the shape within 48 × 48 pixels
        ("qwen3_vl", 48, 8),
        ("llava", IMAGE_SIDE, 16),
        ("dual_encoder", 48, 0),
    ],
)
def test_a_saved_processor_keeps_the_image_size_and_fits_the_model(tmp_path, name, side, image_tokens):
    load(name, saved(name, tmp_path / "start"), image_size=side).save_pretrained(tmp_path / "export")
    processor, model = tf.AutoProcessor.from_pretrained(tmp_path / "export"), TINY_VLMS[name]()
    text = "a" if name in RETRIEVAL else "<boi><image><eoi>" if "qwen" in name else "<image>"
    inputs = processor(text=[text], images=[Image.new("RGB", (200, 100), "red")], return_tensors="pt")
    assert (inputs["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<image>")).sum() == image_tokens
    assert "qwen" in name or inputs["pixel_values"].squeeze().shape == (3, side, side)
    assert model(**inputs)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smolvlm", "multiple of 16 for this model, not 44. Try 48"),
        ("dual_encoder", "multiple of 8"),
        *((name, "takes 32 pixels") for name in ("llava", "gemma3", "paligemma", "clip", "siglip")),
    ],
)
def test_a_size_that_cannot_work_is_refused(tmp_path, name, message):
    with pytest.raises(UsageError, match=f"--image_size.*{message}"):
        load(name, saved(name, tmp_path), image_size=44)


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
@pytest.mark.parametrize(
    ("name", "classes"),
    [("internvl", ("InternVL", "GotOcr2", "InternVL")), ("qwen2_5_vl", ("Qwen2_5_VL", "Qwen2VL", "Qwen2VL"))],
)
def test_missing_torchvision_gets_one_line(tmp_path, name, classes):
    tiny_processor("llava").tokenizer.save_pretrained(tmp_path)
    settings = {
        "processor_class": f"{classes[0]}Processor",
        "image_processor": {"image_processor_type": f"{classes[1]}ImageProcessor"},
        "video_processor": {"video_processor_type": f"{classes[2]}VideoProcessor"},
    }
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match=r"^--model\w+ \S+ needs torchvision. Run `pip install torchvision`.$"):
        load(name, tmp_path)


def test_a_tokenizer_replaces_the_processors_and_gets_a_pad_token(tmp_path):
    tokenizer = tiny_processor("clip").tokenizer
    tokenizer.pad_token = None
    tokenizer._set_processor_class("LlavaProcessor")  # as in a tokenizer that was taken from a processor
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert "LlavaProcessor" in (tmp_path / "tokenizer/tokenizer_config.json").read_text()
    processor = load("llava", saved("llava", tmp_path / "model"), tokenizer=str(tmp_path / "tokenizer"))
    assert isinstance(processor, tf.LlavaProcessor)
    padded = processor(text=["a", "ab"], padding=True)["input_ids"]
    assert processor.decode(padded[0]) == "<bos>a<eos><eos>"


def test_a_tokenizer_without_the_image_token_is_refused(tmp_path):
    tf.BertTokenizer().save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(UsageError, match="--tokenizer must give <image> the id 4"):
        load("llava", saved("llava", tmp_path / "model"), tokenizer=str(tmp_path / "tokenizer"))


def test_the_tokenizer_flag_supplies_a_missing_processor(tmp_path):
    TINY_VLMS["dual_encoder"]().config.save_pretrained(tmp_path / "model")
    with pytest.raises(UsageError, match=r"has no processor.*--tokenizer"):
        load("dual_encoder", tmp_path / "model")
    processor = load("dual_encoder", tmp_path / "model", tokenizer=str(saved("dual_encoder", tmp_path / "processor")))
    assert isinstance(processor, tf.VisionTextDualEncoderProcessor)
