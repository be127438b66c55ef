"""A base is read whole or refused, and its export keeps its files but for what training changed."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from runs import run, saved_weights, summary
from safetensors.torch import save_file
from tiny_tokenizers import CHATML, LLAMA3

from common.run import Monitor


def read(path):
    return json.loads(path.read_bytes())


def edit(path, *removed, **changes):
    kept = {key: value for key, value in read(path).items() if key not in removed}
    path.write_text(json.dumps(kept | changes))


def add_weights(folder, more):
    save_file({name: one.clone() for name, one in (saved_weights(folder) | more).items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.fixture
def base(flags, tmp_path):
    return shutil.copytree(flags["model_name_or_path"], tmp_path / "base")


@pytest.fixture
def job(flags, base, tmp_path):
    return flags | {"model_name_or_path": base, "max_steps": 2, "output_dir": tmp_path / "out"}


@pytest.fixture
def version_4(base):
    """As transformers 4 wrote a model."""
    edit(base / "config.json", "rope_parameters", "dtype", rope_theta=5e5, torch_dtype="float32")
    edit(base / "tokenizer_config.json", "eos_token", tokenizer_class="PreTrainedTokenizerFast", chat_template=LLAMA3)
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (base / "tokenizer.model").write_bytes(b"for converters")
    edit(base / "generation_config.json", eos_token_id=[1, 6])
    return {path.name: path.read_bytes() for path in base.iterdir() if path.suffix != ".safetensors"}


def test_an_export_has_its_bases_files_even_if_the_base_is_gone(job, base, version_4, monkeypatch):
    for stale in ("README.md", "pytorch_model.bin", "training_args.bin", "notes.py"):
        (base / stale).write_text("of the base")
    opened = Monitor.open
    monkeypatch.setattr(Monitor, "open", lambda *args: (opened(*args), base.rename(base.with_name("gone"))))
    out = run("train_lisa", **job, save_steps=1, log_layer_norms=False)
    for folder in (out, out / "checkpoint-1"):
        assert {name: (folder / name).read_bytes() for name in version_4} == version_4
        assert not [path for path in folder.glob("*.*") if path.read_bytes() == b"of the base"]


def test_only_what_training_changed_differs(job, base, version_4):
    edit(base / "config.json", _name_or_path="/home/someone/model")
    tokens = [f"<t{number}>" for number in range(13)]
    (base.parent / "more.json").write_text(json.dumps({"add_tokens": tokens, "chat_template": CHATML}))
    out = run("train_lisa", **job, config=base.parent / "more.json", export_dtype="bf16")
    own = {name: json.loads(content) for name, content in version_4.items() if name.endswith(".json")}
    assert read(out / "config.json") == own["config.json"] | {"vocab_size": 289, "torch_dtype": "bfloat16"}
    assert read(out / "generation_config.json") == own["generation_config.json"] | {"eos_token_id": [1, 6, 3]}
    assert read(out / "tokenizer.json") | {"added_tokens": 0} == own["tokenizer.json"] | {"added_tokens": 0}
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token, len(tokenizer)) == (CHATML, "</s>", 289)
    assert "chat_template" not in read(out / "tokenizer_config.json")


def test_an_image_size_goes_into_the_file_that_the_base_has_it_in(vision_flags, tmp_path):
    flags = vision_flags("idefics3")
    base = shutil.copytree(flags["model_name_or_path"], tmp_path / "base")
    images = read(base / "processor_config.json")["image_processor"]
    (base / "preprocessor_config.json").write_text(json.dumps(images))
    edit(base / "processor_config.json", "image_processor")
    more = {"model_name_or_path": base, "max_steps": 1, "image_size": 16}
    out = run("train_vlm_layerdecay", **flags | more, output_dir=tmp_path / "out")
    assert read(out / "preprocessor_config.json")["size"] == {"longest_edge": 16} != images["size"]
    assert "image_processor" not in read(out / "processor_config.json")
    assert hf.AutoProcessor.from_pretrained(out).image_seq_len == 1


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight_scale", "score.weight", "model.norm.bias"])
def test_a_tensor_that_would_be_ignored_is_refused(job, base, refusal, name):
    add_weights(base, {name: torch.ones(1), "model.layers.0.self_attn.masked_bias": torch.ones(1)})
    text = refusal("train_lisa", **job)
    assert name in text and "masked_bias" not in text


@pytest.mark.parametrize("scale", ["weight_scale_inv", "weight_scale"])
def test_the_scales_of_fp8_weights_are_applied_or_refused(job, base, refusal, scale, tmp_path):
    weights = {name: weight for name, weight in saved_weights(base).items() if name.endswith("_proj.weight")}
    packed = {name: (weight * 64).to(torch.float8_e4m3fn) for name, weight in weights.items()}
    add_weights(base, {name: weight.float() / 64 for name, weight in packed.items()})
    exact = summary(run("train_lisa", **job | {"output_dir": tmp_path / "exact"}))["eval_loss_before"]
    add_weights(base, packed | {name[: -len("weight")] + scale: torch.full((1, 1), 1 / 64) for name in packed})
    edit(base / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    if scale == "weight_scale":
        assert "weight_scale" in refusal("train_lisa", **job)
    else:
        assert summary(run("train_lisa", **job))["eval_loss_before"] == pytest.approx(exact, abs=1e-5)


def test_a_head_that_would_stay_random_is_refused(job, base, refusal):
    hf.AutoModel.from_pretrained(base).save_pretrained(base.with_name("headless"))
    shutil.copy(base.with_name("headless") / "model.safetensors", base)
    assert "lack lm_head.weight" in refusal("train_lisa", **job, method="lora", chat_template=CHATML)


def test_an_adapter_is_refused_alone_and_beside_a_model(job, base, refusal, tmp_path):
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=2))
    adapted.save_pretrained(tmp_path / "adapter")
    text = refusal("train_lisa", **job | {"model_name_or_path": tmp_path / "adapter"})
    assert f"is an adapter for {base}" in text and "merge_and_unload" in text
    adapted.save_pretrained(base)
    assert "both a model and an adapter_config.json" in refusal("train_lisa", **job, method="lora")


@pytest.mark.parametrize("own_head", [True, False])
def test_the_files_say_whether_the_head_is_tied(job, base, own_head):
    edit(base / "config.json", tie_word_embeddings=True)
    if not own_head:
        add_weights(base, {"lm_head.weight": saved_weights(base)["model.embed_tokens.weight"]})
    (base.parent / "more.json").write_text(json.dumps({"add_tokens": [f"<t{number}>" for number in range(13)]}))
    out = run("train_lisa", **job, config=base.parent / "more.json", method="lora", lora_r=2)
    assert read(out / "config.json")["tie_word_embeddings"] != own_head
    head = hf.AutoModelForCausalLM.from_pretrained(out).lm_head.weight
    assert len(head) == 289 and head[:276].equal(saved_weights(base)["lm_head.weight"][:276])
    ids, adapted = torch.tensor([[0, 288, 20]]), peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    expected = hf.AutoModelForCausalLM.from_pretrained(out)(ids).logits
    torch.testing.assert_close(adapted(ids).logits, expected, atol=1e-5, rtol=0)


def test_stale_shards_do_not_hide_a_head(job, base):
    edit(base / "config.json", tie_word_embeddings=True)
    (base / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    assert read(run("train_lisa", **job | {"max_steps": 1}) / "config.json")["tie_word_embeddings"] is False
