import base64
import io
import json
import pickle
import shutil
import types

import numpy as np
import pytest
import torch
from data_files import arguments, write_jsonl
from PIL import Image
from tiny_vlms import RETRIEVAL, TINY_VLMS, _image_processor, _tokenizer, tiny_processor
from transformers import MllamaProcessor

from common.args import VisionArguments
from common.base import UsageError
from common.data import evaluation_batches, load_vision_data
from common.data.vision import encoder

CHAT = [name for name in TINY_VLMS if name not in RETRIEVAL]
WITH_TEMPLATE = [name for name in CHAT if name != "paligemma"]
ONE = {"image": "a.png", "question": "What?", "answer": "noise"}
NONE = {"question": "Say something long, please.", "answer": "fine"}
TWO = {
    "image": ["a.png", "b.png"],
    "conversations": [
        {"from": "human", "value": "<image>\nSay yes"},
        {"from": "gpt", "value": "yes"},
        {"from": "human", "value": "And <image> say no"},  # the answer, with its end of turn, is also in the question
        {"from": "gpt", "value": "no"},
    ],
}
CAPTIONS = [
    {"image": "a.png", "caption": "one"},
    {"image": "b.png", "caption": "one"},
    {"image": "a.png", "caption": "another"},
]


@pytest.fixture
def folder(tmp_path):
    for seed, (name, shape) in enumerate([("a.png", (40, 50, 3)), ("b.png", (70, 20, 3))]):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(tmp_path / name)
    return tmp_path


def load(folder, rows, model="llava", processor=None, **flags):
    if rows is not None:
        (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = "retrieval" if model in RETRIEVAL else "chat"
    flags = {"dataset": str(folder / "data.jsonl"), "task": task, "max_length": 256, **flags}
    args = VisionArguments(model_name_or_path=model, output_dir="unused", **flags)
    return load_vision_data(args, processor or tiny_processor(model))


def turn(role, *parts):
    typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": typed}


def conversations(folder):
    a, b = Image.open(folder / "a.png"), Image.open(folder / "b.png")
    return [
        [turn("user", NONE["question"]), turn("assistant", "fine")],
        [turn("user", a, "What?"), turn("assistant", "noise")],
        [
            turn("user", a, "Say yes"),
            turn("assistant", "yes"),
            turn("user", "And ", b, " say no"),
            turn("assistant", "no"),
        ],
    ]


def targets(processor, batch):
    assert torch.equal(batch["labels"][batch["labels"] >= 0], batch["input_ids"][batch["labels"] >= 0])
    return [processor.decode(row[row >= 0]) for row in batch["labels"]]


def assert_same(batch, expected):
    assert batch.keys() - {"labels"} == expected.keys() - {"labels"}
    for key in expected:
        assert torch.equal(batch[key], expected[key]), key


def stock_inputs(processor, messages, **options):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


@pytest.mark.parametrize("model", WITH_TEMPLATE)
def test_rows_are_what_the_processor_makes_at_inference(folder, model):
    processor = tiny_processor(model)
    rows = load(folder, [NONE, ONE, TWO], model).train
    for index, messages in enumerate(conversations(folder)):
        assert_same(rows.batch([index]), stock_inputs(processor, messages))
        inputs, answers = rows.prompts([index])
        assert_same(inputs, stock_inputs(processor, messages[:-1], add_generation_prompt=True))
        assert answers == [messages[-1]["content"][0]["text"]]
    batch = rows.batch([0, 1, 2])
    assert targets(processor, batch) == ["fine<eos>", "noise<eos>", "yes<eos>no<eos>"]
    assert (batch["input_ids"] == processor.tokenizer.bos_token_id).sum(1).tolist() == [1, 1, 1]
    length = int(batch["attention_mask"][2].sum())
    assert batch["labels"][2, length - 4 : length - 1].min() >= 0  # the answer "no", not the question's


@pytest.mark.parametrize("model", CHAT)
@torch.no_grad()
def test_a_row_gets_the_same_results_in_a_mixed_batch(folder, model):
    rows, network = pickle.loads(pickle.dumps(load(folder, [NONE, ONE, TWO], model).train)), TINY_VLMS[model]().eval()
    indices = [0, len(rows) - 1, 1]
    logits = network(**rows.batch(indices)).logits
    greedy = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = network.generate(**rows.prompts(indices)[0], **greedy).logits[0]
    for line, index in enumerate(indices):
        alone = network(**rows.batch([index])).logits[0]
        torch.testing.assert_close(logits[line, : len(alone)], alone)
        torch.testing.assert_close(generated[line], alone[rows.prompts([index])[0]["input_ids"].shape[1] - 1])


def test_paligemma_rows_are_its_processors(folder):
    processor = tiny_processor("paligemma")
    rows = load(folder, [ONE, TWO, NONE], "paligemma").train
    a, b = Image.open(folder / "a.png"), Image.open(folder / "b.png")
    stock = [("What?", [a], "noise"), ("Say yes", [a], "yes"), ("Say yes\nyes\nAnd  say no", [a, b], "no")]
    for index, (question, images, answer) in enumerate(stock):
        text = "<image>" * len(images) + question
        assert_same(rows.batch([index]), processor(text=[text], images=[images], suffix=[answer], return_tensors="pt"))
    assert processor.decode(rows.batch([3])["input_ids"][0]) == f"<bos>{NONE['question']}\nfine<eos>"
    with pytest.raises(UsageError, match="--train_on_prompt has no effect on PaliGemma"):
        load(folder, [ONE], "paligemma", train_on_prompt=True)


@pytest.mark.parametrize("model", ["llava", "smolvlm", "gemma3", "internvl", "qwen3_vl"])
def test_prompts_can_be_targets_but_images_never(folder, model):
    processor = tiny_processor(model)
    (text,) = targets(processor, load(folder, [ONE], model, train_on_prompt=True).train.batch([0]))
    assert "What?<eos>\n<turn>assistant\nnoise<eos>" in text
    assert "<image>" not in text


def test_tokens_that_merge_beside_an_image_do_not_move_the_targets(folder):
    processor = tiny_processor("gemma3")
    processor.tokenizer.add_tokens(["\n\n\n"])  # as Gemma's own tokenizer has
    processor.chat_template = processor.chat_template.replace("<boi>", "<boi>\n")
    batch = load(folder, [TWO], "gemma3", processor).train.batch([0])
    assert_same(batch, stock_inputs(processor, conversations(folder)[2]))
    assert targets(processor, batch) == ["yes<eos>no<eos>"]


@pytest.mark.parametrize("model", ["llava", "gemma3"])
def test_a_processor_without_a_template_gets_the_default(folder, model):
    processor = tiny_processor(model)
    processor.chat_template = None
    splits = load(folder, [TWO], model, processor)
    assert any("default one" in line for line in splits.report)
    assert_same(splits.train.batch([0]), stock_inputs(processor, conversations(folder)[2]))
    assert targets(processor, splits.train.batch([0])) == ["yes<eos>no<eos>"]


def test_a_template_without_bos_gets_the_tokenizers(folder):
    processor = tiny_processor("llava")
    template = processor.chat_template.replace("{{ bos_token }}", "")
    batch = load(folder, [ONE], "llava", processor, chat_template=template).train.batch([0])
    assert processor.decode(batch["input_ids"][0]).startswith("<bos><turn>")
    assert targets(processor, batch) == ["noise<eos>"]


def test_every_shape_gives_the_same_batch(folder):
    import datasets

    url = "data:image/png;base64," + base64.b64encode((folder / "a.png").read_bytes()).decode()
    answer = {"role": "assistant", "content": "noise"}
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    shapes = [
        ONE,
        {"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}, answer]},
        {"images": ["a.png"], "messages": [{"role": "user", "content": "<image>What?"}, answer]},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}, parts[1]]}, answer]},
        {"messages": [{"role": "user", "content": parts}, answer]},
    ]
    rows = load(folder, shapes).train
    expected = rows.batch([0])
    for index in range(1, len(shapes)):
        assert_same(rows.batch([index]), expected)
    table = datasets.Dataset.from_list([ONE | {"image": {"bytes": (folder / "a.png").read_bytes(), "path": None}}])
    table.cast_column("image", datasets.Image()).to_parquet(folder / "data.parquet")
    assert_same(load(folder, None, dataset=str(folder / "data.parquet")).train.batch([0]), expected)


def test_image_folder(folder):
    (folder / "elsewhere").mkdir()
    with pytest.raises(UsageError, match=r"line 1.*a\.png does not exist.*--image_folder"):
        load(folder / "elsewhere", [ONE])
    moved = load(folder / "elsewhere", [ONE], image_folder=str(folder))
    assert moved.fingerprint == load(folder, [ONE]).fingerprint
    assert moved.fingerprint != load(folder, [ONE | {"image": "b.png"}]).fingerprint
    with pytest.raises(UsageError, match="--image_folder has no effect"):
        load(folder, [NONE], image_folder=str(folder))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ONE | {"image": "gone.png"}, "gone.png does not exist"),
        (ONE | {"image": "half.png"}, "half.png cannot be decoded"),
        (TWO | {"image": "a.png"}, r"1 image\(s\) but 2 <image>"),
        (ONE | {"answer": "this: <image>"}, "stands in an answer"),
        (ONE | {"question": "x" * 300 + "<image>"}, r"needs 3\d\d tokens.*--max_length 256"),
        ({"text": "alone"}, "plain text"),
    ],
)
@pytest.mark.parametrize("model", ["llava", "smolvlm"])
def test_a_bad_row_is_named_or_skipped(folder, model, row, message):
    (folder / "half.png").write_bytes((folder / "a.png").read_bytes()[:3000])
    with pytest.raises(UsageError, match=rf"data\.jsonl, line 2: .*{message}"):
        load(folder, [ONE, row], model)
    splits = load(folder, [ONE, row], model, skip_bad_rows=True)
    assert (len(splits.train), splits.dropped_rows) == (1, 1)


def test_a_template_that_hides_images_is_refused(folder):
    template = tiny_processor("llava").chat_template.replace("<image>", "")
    with pytest.raises(UsageError, match=r"line 1: the row has 1 image.*--chat_template that shows images"):
        load(folder, [ONE], chat_template=template)


@pytest.mark.parametrize("model", ["llava", "paligemma"])
def test_only_text_is_truncated(folder, model):
    processor = tiny_processor(model)
    whole = load(folder, [ONE], model).train.batch([0])
    first_target = int((whole["labels"][0] >= 0).nonzero()[0])
    long_question = ONE | {"question": "x" * 100_000}
    splits = load(folder, [ONE, long_question], model, max_length=first_target + 2)
    assert targets(processor, splits.train.batch([0])) == ["no"]
    assert splits.train.prompts([0])[1] == ["noise"]
    assert (len(splits.train), splits.dropped_rows) == (1, 1)
    assert any(line.startswith("Truncated 1 training") for line in splits.report)
    with pytest.raises(UsageError, match=f"line 1: the row needs {whole['input_ids'].shape[1]} tokens"):
        load(folder, [ONE], model, max_length=15)
    with pytest.raises(UsageError, match="No training row is left"):
        load(folder, [ONE], model, max_length=first_target)


def test_the_cache_is_reused_until_an_image_changes(folder, monkeypatch):
    first = load(folder, [ONE, TWO])
    decoded, decode = [], encoder.decode_image
    monkeypatch.setattr(encoder, "decode_image", lambda source, _: decoded.append(source) or decode(source))
    assert load(folder, [ONE, TWO]).fingerprint == first.fingerprint
    assert decoded == [str(folder / "a.png")]  # for the summary's example
    shutil.copy(folder / "a.png", folder / "b.png")
    assert load(folder, [ONE, TWO]).fingerprint != first.fingerprint
    (folder / "b.png").unlink()
    with pytest.raises(UsageError, match=r"line 2.*b\.png does not exist"):
        load(folder, [ONE, TWO])


def test_cross_attention_never_sees_the_blank_images_that_pad_a_batch(folder):
    llava, accelerator = tiny_processor("llava"), types.SimpleNamespace(process_index=0, num_processes=1)
    images = _image_processor("Mllama", size={"height": 32, "width": 32})
    tokenizer = _tokenizer(extra_special_tokens={"image_token": "<image>"})
    mllama = MllamaProcessor(images, tokenizer, chat_template=llava.chat_template)
    for processor, expected in ((mllama, [[0, 3], [1], [2]]), (llava, [[0, 1, 2, 3]])):
        rows = load(folder, [ONE, NONE, TWO, ONE], processor=processor).train
        assert [batch.indices for batch in evaluation_batches(rows, arguments("a"), accelerator)] == expected


def test_rows_are_held_out_with_their_copies(folder):
    splits = load(folder, [ONE | {"answer": str(number)} for number in range(6)], eval_dataset_size=2)
    answers = splits.train.prompts([0, 1, 2, 3])[1] + splits.eval.prompts([0, 1])[1]
    assert sorted(answers) == list("012345")
    assert not any("warning" in line for line in splits.report)
    repeated = load(folder, [ONE | {"answer": str(number % 3)} for number in range(6)], eval_dataset_size=1)
    assert len(repeated.train) == 4 and repeated.eval.prompts([0])[1][0] not in repeated.train.prompts(range(4))[1]


def test_the_captions_of_an_image_stay_on_one_side(folder):
    rows = [{"image": f"{name}.png", "caption": f"{name} {number}"} for number in range(3) for name in "ab"]
    data = load(folder, rows, "clip", eval_dataset_size=1)
    assert len(data.train) == 3 and data.eval.batch([0])["image_id"] not in data.train.batch([0, 1, 2])["image_id"]
    named = load(folder, rows, "clip", eval_dataset=str(write_jsonl(folder / "eval.jsonl", rows[:1])))
    assert len(named.train) == 3 and named.eval.batch([0])["image_id"] not in named.train.batch([0, 1, 2])["image_id"]
    shutil.copy(folder / "a.png", folder / "copy.png")
    others = [{"image": "copy.png", "caption": "new"}, rows[1]]
    data = load(folder, rows[:1], "clip", eval_dataset=str(write_jsonl(folder / "eval.jsonl", others)))
    assert [tiny_processor("clip").decode(data.eval.batch([0])["input_ids"][0]), len(data.eval)] == ["<bos>b 0<eos>", 1]


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (3, 90)])
@pytest.mark.parametrize("model", ["llava", "smolvlm"])
def test_tiny_images_keep_their_colour(folder, model, size):
    Image.new("RGB", size, "red").save(folder / "a.png")
    channels = load(folder, [ONE], model).train.batch([0])["pixel_values"].flatten(0, -4)[0].mean((1, 2))
    assert channels.sign().tolist() == [1, -1, -1]


def test_a_chat_model_learns_captions_as_answers(folder):
    rows = load(folder, [{"image": "a.png", "caption": ["one", "two"]}]).train
    assert targets(tiny_processor("llava"), rows.batch([0, 1])) == ["one<eos>", "two<eos>"]
    assert_same(
        rows.batch([1]), load(folder, [ONE | {"question": "Describe the image.", "answer": "two"}]).train.batch([0])
    )


@pytest.mark.parametrize("model", RETRIEVAL)
@torch.no_grad()
def test_retrieval_batches_give_the_stock_logits(folder, model):
    batch = pickle.loads(pickle.dumps(load(folder, CAPTIONS, model, max_length=20).train)).batch([0, 1, 2])
    images, captions = batch.pop("image_id"), batch.pop("caption_id")
    assert images.dtype == captions.dtype == torch.int64
    assert images[0] == images[2] != images[1]
    assert captions[0] == captions[1] != captions[2]
    stock = tiny_processor(model)(
        text=[row["caption"] for row in CAPTIONS],
        images=[Image.open(folder / row["image"]) for row in CAPTIONS],
        padding="max_length" if model == "siglip" else True,
        return_tensors="pt",
    )
    network = TINY_VLMS[model]().eval()
    torch.testing.assert_close(network(**batch).logits_per_image, network(**stock).logits_per_image)


def test_an_embedded_image_with_several_captions(folder):
    content = io.BytesIO()
    Image.open(folder / "b.png").save(content, "BMP")
    url = "data:image/bmp;base64," + base64.b64encode(content.getvalue()).decode()
    splits = load(folder, [CAPTIONS[1], {"image": url, "captions": ["short", "x" * 50]}], "clip", max_length=8)
    batch = splits.train.batch([2, 0, 1])
    assert tiny_processor("clip").decode(batch["input_ids"][0]) == "<bos>xxxxxx<eos>"
    assert torch.equal(batch["pixel_values"][0], batch["pixel_values"][1])
    assert batch["image_id"][0] == batch["image_id"][2]
    assert any(line.startswith("Truncated 1 training") for line in splits.report)


def test_retrieval_refuses_what_it_cannot_use(folder):
    with pytest.raises(UsageError, match=r"line 1: retrieval needs an image and a caption.*--text_column"):
        load(folder, [ONE], "clip")
    with pytest.raises(UsageError, match="--train_on_prompt has no effect in retrieval"):
        load(folder, CAPTIONS, "clip", train_on_prompt=True)
    batch = load(folder, [ONE], "clip", text_column="answer").train.batch([0])
    assert tiny_processor("clip").decode(batch["input_ids"][0]) == "<bos>noise<eos>"
