import re
from pathlib import Path

import pytest
import torch
import transformers as tf
import yaml
from tiny_vlms import LANGUAGE_BLOCKS, RETRIEVAL, TINY_VLMS, VISION_BLOCKS
from torch import nn

from common.base import UsageError
from common.optim.towers import Place, block_names, locate_parameters, placement_notes
from train_vlm_layerdecay import Arguments, lr_scale

ROOT = Path(__file__).parents[2]
INTERNVL_G_RULES = yaml.safe_load((ROOT / "configs/internvl_g_rules.yaml").read_text())["layer_rules"]
NEITHER = Place(None, 0, 0)
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def with_names(shapes):
    """A plain module that has nothing but these parameters."""
    model = nn.Module()
    for name, ndim in shapes.items():
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros([2] * ndim)))
    return model


def place_of(places, part):
    (place,) = {place for name, place in places.items() if part in name}
    return place


@pytest.mark.parametrize("name", TINY_VLMS)
def test_each_architecture_is_placed(name):
    with torch.device("meta"):
        model = TINY_VLMS[name]()
    places = locate_parameters(model, None)
    assert list(places) == [key for key, _ in model.named_parameters()]
    for key, place in places.items():
        if re.search(r"projector|connector|merger|^visual_projection|^text_projection|^logit_", key):
            assert place == NEITHER, key
            continue
        tower, blocks = ("vision", VISION_BLOCKS) if re.search("vision|visual", key) else ("language", LANGUAGE_BLOCKS)
        block = re.search(r"\.(?:layers?|blocks)\.(\d+)\.", key)
        depth = int(block[1]) + 1 if block else 0 if re.search("embed|pre_layrnorm", key) else blocks + 1
        assert place == Place(tower, depth, blocks), key
    assert NEITHER in places.values() and not placement_notes(model)
    names = {parameter: key for key, parameter in model.named_parameters()}
    for tower in ("vision", "language"):
        blocks = [model.get_submodule(name) for name in block_names(model, [tower])]
        found = [{places[names[parameter]] for parameter in block.parameters()} for block in blocks]
        count = VISION_BLOCKS if tower == "vision" else LANGUAGE_BLOCKS
        assert found == [{Place(tower, index + 1, count)} for index in range(count)]


@pytest.mark.parametrize("name", ["llava", "smolvlm", "gemma3", "paligemma", *RETRIEVAL])
def test_depth_grows_in_the_order_the_modules_run(name):
    model = TINY_VLMS[name]()
    places = locate_parameters(model, None)
    depths = {"vision": [], "language": [], None: []}
    for path, module in model.named_modules():
        if place := places.get(f"{path}.weight"):
            module.register_forward_hook(lambda *_, place=place: depths[place.tower].append(place.depth))
    pixels = torch.rand(1, 3, 32, 32)
    if name in RETRIEVAL:
        model(input_ids=torch.tensor([[1, 20, 3]]), pixel_values=pixels)
    else:
        model.get_image_features(pixels[None] if name == "smolvlm" else pixels)
        model(input_ids=torch.tensor([[1, 20, 3]]))
    for tower in ("vision", "language"):
        assert depths[tower][0] == 0
        assert depths[tower] == sorted(depths[tower])


def blip2(text_config):
    config = tf.Blip2Config(vision_config=dict(SMALL), qformer_config=dict(SMALL), text_config=text_config)
    with torch.device("meta"):
        return tf.Blip2ForConditionalGeneration(config)


def test_blip2_with_opt():
    places = locate_parameters(blip2({"model_type": "opt", "num_hidden_layers": 3, "word_embed_proj_dim": 8}), None)
    for part in ("qformer", "query_tokens", "language_projection"):
        assert place_of(places, part) == NEITHER
    for part in ("embed_tokens", "embed_positions", "project_in"):
        assert place_of(places, part) == Place("language", 0, 3)
    for part in ("decoder.final_layer_norm", "project_out"):
        assert place_of(places, part) == Place("language", 4, 3)


def test_t5s_two_stacks_count_as_one():
    model = blip2({"model_type": "t5", "num_layers": 2, "num_decoder_layers": 3})
    places = locate_parameters(model, None)
    expected = {"shared": 0, "encoder.block.1": 2, "encoder.final": 2, "decoder.block.0": 3, "decoder.final": 6}
    for part, depth in expected.items():
        assert place_of(places, f"language_model.{part}") == Place("language", depth, 5)
    assert len(block_names(model, ["language"])) == 5


def stack(count):
    return nn.ModuleList(nn.ModuleDict({"mlp": nn.Linear(2, 2)}) for _ in range(count))


def remote_model(nested):
    """No getters, and names that transformers does not use."""
    eyes = nn.ModuleDict({"stem": nn.Conv2d(3, 2, 1), "pos": nn.Embedding(2, 2), "h": stack(2), "ln": nn.LayerNorm(2)})
    bridge = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))
    words = nn.ModuleDict({"wte": nn.Embedding(2, 2), "h": stack(3), "ln_f": nn.LayerNorm(2)})
    model = nn.ModuleDict({"lm_head": nn.Linear(2, 2), "llm": words})
    (words if nested else model).update({"vpm": eyes, "mm_projector" if nested else "mlp1": bridge})
    return model


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_with_unknown_names(nested):
    places = locate_parameters(remote_model(nested), None)
    vision = [place_of(places, f"vpm.{part}") for part in ("stem", "h.0", "h.1", "ln")]
    assert vision == [Place("vision", depth, 2) for depth in range(4)]
    language = [place_of(places, part) for part in ("wte", "llm.h.2", "ln_f", "lm_head")]
    assert language == [Place("language", depth, 3) for depth in (0, 3, 4, 4)]
    assert place_of(places, "mm_projector" if nested else "mlp1") == NEITHER


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (tf.IdeficsConfig, "counted end to end: model.layers, model.gated_cross_attn_layers"),
        (tf.T5Gemma2Config, "count as the projector: model.encoder.text_model.layers"),
    ],
)
def test_blocks_of_uncertain_place_are_named(config, named):
    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(config())
    (note,) = placement_notes(model)
    assert named in note


def test_a_tied_head_is_the_embedding_even_if_named_first():
    model = remote_model(False)
    model.lm_head.weight = model.llm.wte.weight
    assert locate_parameters(model, None)["lm_head.weight"] == Place("language", 0, 3)


def test_missing_towers_are_an_error():
    with pytest.raises(UsageError, match=r"vision tower were not found.*layer_rules"):
        locate_parameters(tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, vocab_size=8)), None)
    with pytest.raises(UsageError, match=r"language tower were not found.*layer_rules"):
        locate_parameters(with_names({"vision_model.layers.0.mlp.weight": 2, "words.weight": 2}), None)


def test_rules_override_the_structure_only_where_they_match():
    model = TINY_VLMS["clip"]()
    rules = [
        {"match": "visual_projection", "tower": "vision", "position": "after"},
        {"match": "text_pro*", "tower": "language", "position": 1},
        {"match": "pre_layrnorm.bias", "tower": "projector"},
    ]
    assert locate_parameters(model, rules) == locate_parameters(model, None) | {
        "visual_projection.weight": Place("vision", VISION_BLOCKS + 1, VISION_BLOCKS),
        "text_projection.weight": Place("language", 2, LANGUAGE_BLOCKS),
        "vision_model.pre_layrnorm.bias": NEITHER,
    }


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("logit_scale", "needs `match`"),
        ({"match": "logit_scale", "tower": "text", "position": 0}, "needs `tower`"),
        ({"match": "logit_scale", "tower": "vision", "depth": 0}, "unknown key depth"),
        ({"match": "logit_scale", "tower": "vision"}, "needs either"),
        ({"match": "layers.{block}", "tower": "vision", "position": 0}, "needs either"),
        ({"match": "logit_scale", "tower": "vision", "position": -1}, "block's number"),
        ({"match": "logit_scale", "tower": "vision", "position": 2}, "blocks 0 to 1"),
        ({"match": "logit_scale", "tower": "projector", "position": 0}, "projector has none"),
        ({"match": "logit", "tower": "projector"}, "matches no parameter"),
        ({"match": "text_projection.weight", "tower": "projector"}, "earlier rules"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(UsageError, match=f"Rule 2 of --layer_rules.*{message}"):
        locate_parameters(TINY_VLMS["clip"](), [{"match": "text_projection", "tower": "projector"}, rule])


# InternVL's scales for 3 vision blocks at 0.9 and 4 language blocks at 0.8, before its language scale and its cap of 1.
INTERNVL_VISION = {f"vision_model.encoder.layers.{block}.ls1": 0.9 ** (3 - block) for block in range(3)}
INTERNVL_VISION |= {"vision_model.embeddings.class_embedding": 0.9**4, "clip_projector.cross_attn.q_bias": 1 / 0.9}
INTERNVL_LANGUAGE = {f"qllama.model.layers.{block}.mlp.up_proj.weight": 0.8 ** (4 - block) for block in range(4)}
INTERNVL_LANGUAGE |= dict.fromkeys(["query_tokens", "logit_scale", "qllama.model.embed_tokens.weight"], 0.8**5)
INTERNVL_LANGUAGE |= dict.fromkeys(["qllama.model.norm.weight", "qllama.lm_head.weight", "text_projection"], 1 / 0.8)
INTERNVL_LANGUAGE |= dict.fromkeys(["clip_projector2.cross_attn.q_bias", "itm_head.bias"], 1 / 0.8)


@pytest.mark.parametrize("prefix", ["", "internvl."])
@pytest.mark.parametrize("language_scale", [0.5, 2, 10])
def test_internvl_g_rules_give_internvls_rates(prefix, language_scale):
    scales = INTERNVL_VISION | {name: scale * language_scale for name, scale in INTERNVL_LANGUAGE.items()}
    expected = {prefix + name: min(scale, 1) for name, scale in scales.items()}
    rates = {"vision_layer_decay": 0.9, "language_layer_decay": 0.8, "language_lr_scale": language_scale}
    args = Arguments(model_name_or_path="any", dry_run=True, **rates)
    places = locate_parameters(with_names(dict.fromkeys(expected, 1)), INTERNVL_G_RULES)
    assert {name: lr_scale(place, args) for name, place in places.items()} == pytest.approx(expected)
