"""Models that are more than a plain decoder, or not one at all."""

import json
import math
import shutil

import pytest
import torch
import transformers as hf
from runs import EVAL_ROWS, assert_same_weights, run, run_ranks, saved_weights, summary
from safetensors.torch import save_file
from tiny_models import EXPERTS, IDS, SIZES, padded_batch
from tiny_tokenizers import tiny_tokenizer
from transformers.integrations.mxfp4 import FP4_VALUES

from common.model import loading

TEXT = SIZES | {"num_hidden_layers": 2, "head_dim": 8}
VISION = {"hidden_size": 32, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}  # the larger
LINEAR_ATTENTION = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"n_groups": 1, "chunk_size": 8}
CONFIGS = {
    "qwen3_5": lambda: hf.Qwen3_5Config(
        text_config=TEXT | LINEAR_ATTENTION,
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
    ),
    "mistral3": lambda: hf.Mistral3Config(text_config=dict(TEXT), vision_config=VISION | {"head_dim": 16}),
    "gemma3": lambda: hf.Gemma3Config(text_config=dict(TEXT), vision_config=dict(VISION)),
    "gpt_oss": lambda: hf.GptOssConfig(**TEXT, **EXPERTS, sliding_window=6),
    "llama4": lambda: hf.Llama4TextConfig(**TEXT, num_local_experts=2, intermediate_size_mlp=32),
    "nemotron_h": lambda: hf.NemotronHConfig(
        **IDS,
        **MAMBA,
        hidden_size=32,
        intermediate_size=32,
        hybrid_override_pattern="M*-",
        mamba_num_heads=8,
        mamba_head_dim=8,
        ssm_state_size=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
    ),
    "mamba2": lambda: hf.Mamba2Config(
        **IDS, **MAMBA, hidden_size=32, num_hidden_layers=2, num_heads=8, head_dim=8, state_size=4
    ),
    "bert": lambda: hf.BertConfig(**IDS, **VISION),
    "bart": lambda: hf.BartConfig(**IDS, d_model=16, encoder_layers=1, decoder_layers=1),
}


def save(name, folder):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    auto_class = hf.AutoModelForImageTextToText if config.sub_configs else hf.AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder)
    if name == "bart":  # `from_config` keeps only the decoder
        CONFIGS[name]().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def rewrite_weights(folder, weights):
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def short(flags, tmp_path):
    return flags | {"max_steps": 2, "output_dir": tmp_path / "out", "model_name_or_path": tmp_path / "base"}


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "gemma3"])
def test_a_text_run_exports_the_class_tensors_and_processor_of_its_base(name, short, tmp_path):
    base = save(name, tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    if name == "qwen3_5":  # its files hold a draft head, for which transformers has no module
        rewrite_weights(base, saved_weights(base) | {"mtp.fc.weight": torch.randn(4, 4)})
    out = run("train_lisa", **short, save_steps=2)
    before = saved_weights(base)
    for folder in (out, out / "checkpoint-2"):
        after = saved_weights(folder)
        assert read_config(folder)["architectures"] == read_config(base)["architectures"]
        assert after.keys() == before.keys()
        changed = [key for key in before if not before[key].equal(after[key])]
        assert any("q_proj" in key for key in changed)
        assert all("language_model" in key or "lm_head" in key for key in changed)
        for path in base.glob("*processor_config.json"):
            assert (folder / path.name).read_bytes() == path.read_bytes()


def test_a_checkpoint_of_the_language_model_alone_still_resumes(short, tmp_path, monkeypatch):
    save("qwen3_5", tmp_path / "base")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(loading, "_class_for_text", lambda *_: hf.AutoModelForCausalLM)
        first = run("train_random_linear", **short, save_steps=1, max_instant_params="50%")
    assert read_config(first)["architectures"] == ["Qwen3_5ForCausalLM"]
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": first / "checkpoint-1"}
    assert_same_weights(first, run("train_random_linear", **short | again, max_instant_params="50%"))


@pytest.mark.parametrize("name", ["bert", "bart"])
def test_a_model_that_is_not_causal_is_refused(name, short, tmp_path, refusal):
    save(name, tmp_path / "base")
    assert "is not causal" in refusal("train_lisa", **short)


def test_weights_that_did_not_load_are_refused(short, tmp_path, refusal, model_folder):
    base = shutil.copytree(model_folder("llama"), tmp_path / "base")
    rewrite_weights(base, {key.replace("2.mlp", "2.ffn"): value for key, value in saved_weights(base).items()})
    text = refusal("train_lisa", **short)
    assert "lack 3 of the weights" in text and "layers.2.mlp.gate_proj" in text and "layers.2.ffn.gate_proj" in text


@pytest.mark.parametrize(("name", "new"), [("llama", "lm_head.weight"), ("clip", "visual_projection.weight")])
def test_a_new_head_or_projection_is_a_notice(name, new, flags, vision_flags, tmp_path, capsys):
    script, flags = ("train_lisa", flags) if name == "llama" else ("train_vlm_layerdecay", vision_flags(name))
    base = shutil.copytree(flags["model_name_or_path"], tmp_path / "base")
    rewrite_weights(base, {key: value for key, value in saved_weights(base).items() if key != new})
    out = run(script, **flags | {"model_name_or_path": base, "max_steps": 1}, output_dir=tmp_path / "out")
    assert f"lack {new}, so" in capsys.readouterr().out and new in saved_weights(out)


@pytest.mark.parametrize(
    ("name", "adapted", "left_out"),
    [("llama4", "q_proj", "router"), ("nemotron_h", "in_proj", "out_proj"), ("mamba2", "in_proj", "out_proj")],
)
def test_lora_adapts_what_it_can_and_lists_the_rest(name, adapted, left_out, short, tmp_path, capsys):
    before = saved_weights(save(name, tmp_path / "base"))
    after = saved_weights(run("train_lisa", **short, method="lora", lora_r=2))
    changed = {key.split(".")[-2] for key in before if not before[key].equal(after[key])}
    assert adapted in changed and left_out not in changed
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("No adapters")]
    assert left_out in line and adapted not in line


def test_mxfp4_weights_are_unpacked_and_train(short, tmp_path):
    base = save("gpt_oss", tmp_path / "base")
    packed, plain = saved_weights(base), saved_weights(base)
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs))
        plain[key] = (torch.tensor(FP4_VALUES)[codes] / 32).transpose(1, 2).contiguous()
        packed[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().view(experts, outputs, -1, 16)
        packed[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 5, dtype=torch.uint8)
    rewrite_weights(base, plain)
    expected = hf.AutoModelForCausalLM.from_pretrained(base)(**padded_batch(EVAL_ROWS)).loss.item()
    rewrite_weights(base, packed)
    (base / "config.json").write_text(
        json.dumps(read_config(base) | {"quantization_config": {"quant_method": "mxfp4"}})
    )

    out = run("train_lisa", **short, save_steps=1)
    assert summary(out)["eval_loss_before"] == pytest.approx(expected, abs=1e-5)
    assert saved_weights(out).keys() == plain.keys() and "quantization_config" not in read_config(out)
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": out / "checkpoint-1"}
    assert_same_weights(out, run("train_lisa", **short | again))


@pytest.mark.parametrize(("name", "precision"), [("clip", "no"), ("clip", "bf16"), ("siglip", "no")])
def test_only_clips_logit_scale_is_capped(name, precision, vision_flags, tmp_path, monkeypatch):
    import train_vlm_layerdecay as script

    flags = vision_flags(name) | {"model_name_or_path": tmp_path / "base", "max_steps": 3, "learning_rate": 0.05}
    base = shutil.copytree(vision_flags(name)["model_name_or_path"], tmp_path / "base")
    weights = saved_weights(base)
    rewrite_weights(base, weights | {"logit_scale": torch.full_like(weights["logit_scale"], math.log(100))})
    monkeypatch.setattr(script, "contrastive_loss", lambda model, *_: -model.logit_scale.float().sum())
    out = run("train_vlm_layerdecay", **flags, mixed_precision=precision, output_dir=tmp_path / "out")
    scale = saved_weights(out)["logit_scale"].double().exp().item()
    assert 98 < scale <= 100 if name == "clip" else scale > 105


def force_the_gradient_probe():
    from common.model import loss, probes

    loss.sees_ahead = lambda model, row: probes._gradient_reaches_ahead(model, row, 4)


def test_the_probe_of_gradients_leaves_a_sharded_run_as_it_was(flags, model_folder, tmp_path):
    flags = flags | {"model_name_or_path": model_folder("mixture"), "max_steps": 2}
    sharded = run_ranks("train_lisa", prepare=force_the_gradient_probe, **flags, fsdp=True, output_dir=tmp_path / "two")
    whole = run("train_lisa", **flags | {"per_device_train_batch_size": 8}, output_dir=tmp_path / "one")
    assert_same_weights(whole, sharded, tolerance=1e-4)
