"""Tiny random language models, built from configs, and rows to train them on."""

import json
import random

import torch
import transformers as hf
from tiny_tokenizers import tiny_tokenizer

IDS = {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
SIZES = {
    **IDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    # Large enough for 8-bit state, with a tied head and dropout.
    "wide": lambda: hf.LlamaConfig(
        **SIZES | {"hidden_size": 64, "intermediate_size": 96}, tie_word_embeddings=True, attention_dropout=0.1
    ),
    "gpt2": lambda: hf.GPT2Config(
        **IDS, n_embd=32, n_layer=4, n_head=4, n_positions=128, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
    "soft_capped": lambda: hf.Gemma2Config(
        **SIZES, head_dim=8, sliding_window=6, final_logit_softcapping=2.0, attn_logit_softcapping=1.0
    ),
    "windowed": lambda: hf.MistralConfig(**SIZES, sliding_window=11),
    "scaled": lambda: hf.GraniteConfig(**SIZES, logits_scaling=3.0),
    "mixture": lambda: hf.MixtralConfig(**SIZES, **EXPERTS),
    "balanced_mixture": lambda: hf.MixtralConfig(
        **SIZES, **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5
    ),
    "convolutional": lambda: hf.Lfm2Config(
        **SIZES, layer_types=["conv", "full_attention"] * 2, block_auto_adjust_ff_dim=False
    ),
    "alibi": lambda: hf.BloomConfig(**IDS, hidden_size=32, n_layer=4, n_head=4),
    "own_logits": lambda: hf.RecurrentGemmaConfig(**SIZES, lru_width=32, logits_soft_cap=2.0),
}


def tiny_model(name):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name]())


def save_tiny_model(name, folder):
    tiny_model(name).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def arithmetic_rows(count, seed):
    """Of unequal lengths, so that a mean of means differs from a mean over tokens."""
    rng = random.Random(seed)
    terms = [[rng.randrange(100) for _ in range(rng.randint(2, 5))] for _ in range(count)]
    return [
        {"question": "+".join(map(str, row)), "answer": "so " * rng.randrange(4) + f"#### {sum(row)}"} for row in terms
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def padded_batch(rows):
    """The documented rule for prompt and response rows, written out independently."""
    tokenizer = tiny_tokenizer()
    prompts = [tokenizer(row["question"] + "\n").input_ids for row in rows]
    answers = [[*tokenizer(row["answer"], add_special_tokens=False).input_ids, 1] for row in rows]

    def pad(lists, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), batch_first=True, padding_value=value)

    pairs = list(zip(prompts, answers, strict=True))
    return {
        "input_ids": pad([prompt + answer for prompt, answer in pairs], 1),
        "attention_mask": pad([[1] * len(prompt + answer) for prompt, answer in pairs], 0),
        "labels": pad([[-100] * len(prompt) + answer for prompt, answer in pairs], -100),
    }
