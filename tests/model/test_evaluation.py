"""Held-out scores do not depend on how rows are batched, and their cost grows as it should."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from late_device import LateStreams
from runs import EVAL_ROWS, run, summary
from tiny_models import IDS, SIZES, padded_batch, write_rows
from tiny_tokenizers import tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import train_vlm_layerdecay
from common.freezing.copies import Copier
from common.model import evaluation

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
GENERATORS = {
    "learned positions": lambda: hf.GPT2Config(**IDS, n_embd=32, n_layer=2, n_head=4, n_positions=64),
    "long rope": lambda: hf.Phi3Config(**SIZES, original_max_position_embeddings=32, rope_parameters=dict(LONG_ROPE)),
    "reads padding": lambda: hf.RwkvConfig(**IDS, hidden_size=32, num_hidden_layers=2),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_answers_are_the_same_at_every_batch_size(name, flags, tmp_path):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(GENERATORS[name]())
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    rows = [*EVAL_ROWS[:3], {"question": "7" * 59, "answer": "7"}]
    flags = flags | {"model_name_or_path": tmp_path / "base", "eval_dataset": write_rows(tmp_path / "e.jsonl", rows)}
    out = run("train_lisa", **flags | {"max_steps": 1}, eval_generate=True, max_new_tokens=8, output_dir=tmp_path / "o")

    expected = []
    for row in rows:
        prompt = tokenizer(row["question"] + "\n", return_tensors="pt").input_ids
        room = min(8, getattr(model.config, "max_position_embeddings", 1024) - prompt.shape[1])
        tokens = model.eval().generate(prompt, max_new_tokens=room, do_sample=False, pad_token_id=1)
        expected.append(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True).strip())
    answers = (out / "generations/step-0.jsonl").read_text("utf-8").split("\n")[:-1]
    assert [json.loads(line)["answer"] for line in answers] == expected


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("bias", [None, torch.tensor(-2.0)])
def test_retrieval_scores_are_those_of_the_whole_matrix_which_is_never_built(bias, monkeypatch):
    torch.manual_seed(0)
    image_ids, caption_ids = torch.arange(1100) // 2, torch.arange(1100)  # two captions an image
    distinct = F.normalize(torch.randn(550, 8), dim=1)
    images = distinct[image_ids]
    texts = F.normalize(images + 0.3 * torch.randn(1100, 8), dim=1)
    model = torch.nn.Module()
    model.logit_scale, model.logit_bias = torch.tensor(2.0), bias
    monkeypatch.setattr(evaluation, "evaluation_batches", lambda *_: [None])
    with LargestTensor() as largest:
        scores = evaluation.score_retrieval(
            lambda batch: (images, texts, image_ids, caption_ids),
            lambda *rows: train_vlm_layerdecay.contrastive_loss(model, *rows),
            SimpleNamespace(model=model, drop_copies=lambda: None, unquantised=nullcontext),
            *([], None, None),
        )
    assert largest.elements <= 256 * 1100

    logits, positives = images @ texts.T * model.logit_scale.exp(), (image_ids[:, None] == image_ids).float()
    loss = (F.cross_entropy(logits, positives / 2) + F.cross_entropy(logits.T, positives / 2)) / 2
    if bias is not None:
        loss = F.binary_cross_entropy_with_logits(logits + bias, positives, reduction="sum") / 1100
    assert scores["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    for k in (1, 5, 10):
        found_text = (image_ids[(distinct @ texts.T).topk(k).indices] == torch.arange(550)[:, None]).any(dim=1)
        found_image = ((texts @ distinct.T).topk(k).indices == image_ids[:, None]).any(dim=1)
        assert scores[f"eval_image_to_text_r{k}"] == pytest.approx(found_text.float().mean().item())
        assert scores[f"eval_text_to_image_r{k}"] == pytest.approx(found_image.float().mean().item())


def test_an_evaluation_uploads_each_quantised_weight_once(flags, tmp_path, monkeypatch):
    uploads, upload = [], Copier.upload
    LateStreams(monkeypatch)
    monkeypatch.setattr(Copier, "upload", lambda self, source: uploads.append(source.shape) or upload(self, source))
    flags = flags | {"max_steps": 1, "per_device_eval_batch_size": 1, "lisa_n_layers": 1}
    out = run("train_lisa", **flags, frozen_dtype="int8", output_dir=tmp_path)
    assert uploads.count((32, 64)) == 4 + 1 + 3  # of the down projections: before, to train one block, and after
    exported = hf.AutoModelForCausalLM.from_pretrained(out)(**padded_batch(EVAL_ROWS)).loss
    assert summary(out)["eval_loss"] == pytest.approx(exported.item(), abs=1e-5)
