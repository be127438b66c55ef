"""Every architecture trains through the command line, and stock transformers agrees with what it exports."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from tiny_vlms import RETRIEVAL, TINY_VLMS, save_tiny_vlm

from train_vlm_layerdecay import main

# The images, the question and the answer.
QUESTIONS = [
    ([0], "What?", "noise"),
    ([], "Say something.", "something"),
    ([1, 2], "Alike?", "no"),
    ([3], "And?", "more"),
]
CAPTIONS = ["one", "second", "a third", "4"]
IMAGE_SIZES = {"smolvlm": 48, "internvl": 48, "qwen3_vl": 32, "dual_encoder": 48}


def train(folder, name, *flags):
    main(
        [
            *("--model_name_or_path", str(save_tiny_vlm(name, folder / "model")), "--output_dir", str(folder / "out")),
            *("--save_steps", "0", "--report_to", "none", *flags),
        ]
    )
    return json.loads((folder / "out/summary.json").read_text())


def train_on_rows(folder, name, rows, *flags):
    """Returns the summary and the images."""
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(0, 256, (30 + 15 * n, 50, 3), np.uint8)) for n in range(4)]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags += ("--image_size", str(IMAGE_SIZES[name])) if name in IMAGE_SIZES else ()
    flags += ("--vision_layer_decay", "0.8", "--language_layer_decay", "0.9", "--ema_decay", "0.5")
    flags += ("--max_steps", "4", "--learning_rate", "2e-3", "--per_device_eval_batch_size", "3")
    return train(folder, name, "--dataset", str(data), "--eval_dataset", str(data), *flags), images


def stock_inputs(processor, images, question, answer):
    """One row, with labels, by each model's own documented way."""
    if isinstance(processor, tf.PaliGemmaProcessor):
        return processor(
            text=["<image>" * len(images) + question], images=[images], suffix=[answer], return_tensors="pt"
        )
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    span = slice(-len(answer) - 2, -1)  # a token a letter, then EOS and a line break
    inputs["labels"][0, span] = inputs["input_ids"][0, span]
    return inputs


def assert_every_part_moved(name, model):
    start = dict(TINY_VLMS[name]().named_parameters())
    moved = [key for key, parameter in model.named_parameters() if not torch.equal(parameter, start[key])]
    assert any("patch_embed" in key for key in moved)
    assert len(moved) > 0.7 * len(start)  # LLaVA does not use its last vision block


@pytest.mark.parametrize("name", [name for name in TINY_VLMS if name not in RETRIEVAL])
def test_chat(tmp_path, name):
    questions = [row for row in QUESTIONS if row[0] or name != "paligemma"]  # its own processor needs an image
    rows = [{"images": [f"{n}.png" for n in shown], "question": q, "answer": a} for shown, q, a in questions]
    flags = ("--eval_generate", "--max_new_tokens", "2", "--per_device_train_batch_size", "2")
    summary, images = train_on_rows(tmp_path, name, rows, *flags)
    assert summary["eval_loss"] < summary["eval_loss_before"]
    for export, key in (("out", "eval_loss"), ("out/ema", "ema_eval_loss")):
        processor = tf.AutoProcessor.from_pretrained(tmp_path / export)
        model = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / export)
        batches = [stock_inputs(processor, [images[n] for n in shown], q, a) for shown, q, a in questions]
        with torch.no_grad():
            losses = [float(model(**batch).loss) for batch in batches]
        weights = [len(answer) + 1 for *_, answer in questions]
        assert np.average(losses, weights=weights) == pytest.approx(summary[key], abs=1e-5)
        assert_every_part_moved(name, model)


@pytest.mark.parametrize("name", RETRIEVAL)
def test_retrieval(tmp_path, name):
    rows = [{"image": f"{number}.png", "caption": caption} for number, caption in enumerate(CAPTIONS)]
    summary, images = train_on_rows(tmp_path, name, rows)
    assert summary["eval_loss"] < summary["eval_loss_before"]
    for export, key in (("out", "eval_loss"), ("out/ema", "ema_eval_loss")):
        processor = tf.AutoProcessor.from_pretrained(tmp_path / export)
        model = tf.AutoModel.from_pretrained(tmp_path / export)
        padding = "max_length" if name == "siglip" else True
        with torch.no_grad():
            output = model(
                **processor(text=CAPTIONS, images=images, padding=padding, return_tensors="pt"), return_loss=True
            )
        assert float(output.loss) == pytest.approx(summary[key], abs=1e-4)
        assert_every_part_moved(name, model)


def test_a_tiny_model_learns_the_retrieval_demo(tmp_path):
    flags = ("--max_steps", "40", "--learning_rate", "2e-3", "--per_device_train_batch_size", "16")
    assert train(tmp_path, "clip", "--dataset", "demo", *flags)["eval_image_to_text_r1"] >= 0.4


def test_a_tiny_model_learns_the_chat_demo(tmp_path):
    flags = ("--max_steps", "150", "--learning_rate", "1e-2", "--warmup_steps", "20", "--vision_layer_decay", "0.3")
    flags += ("--eval_dataset_size", "36", "--eval_generate", "--max_new_tokens", "9")
    summary = train(tmp_path, "llava", "--dataset", "demo", *flags)
    assert summary["eval_exact_match"] >= 0.4  # without the image, a guess gets 0.25
