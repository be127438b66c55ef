"""Lets a language model write text of its own, on which to watch how far training moves it."""

import math
import random
import zlib
from typing import Any

import torch


def continue_prompts(model: Any, prompts: list[list[int]], new_tokens: int, seeds: list[str]) -> list[list[int]]:
    """The `new_tokens` that the model draws after each prompt. They depend on its seed, not on the rows beside it.

    Nothing is padded, which some models would read. The shortest prompt's length is read at once, and the rest of the
    longer ones token by token.
    """
    device, shortest = model.device, min(map(len, prompts))
    generators = [torch.Generator(device).manual_seed(zlib.crc32(seed.encode())) for seed in seeds]

    def choose(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Changes the logits so that the largest one is the prompt's next token, or else a sample."""
        position = ids.shape[1]
        for row, prompt, generator in zip(logits, prompts, generators, strict=True):
            if position < len(prompt):
                row[prompt[position]] = math.inf
            else:  # the Gumbel-max trick, which rounding rarely upsets
                row -= torch.rand(len(row), generator=generator, device=device).log_().neg_().log_()
        return logits

    config = model.config.get_text_config()
    start = torch.tensor([prompt[:shortest] for prompt in prompts], device=device)
    rows = greedy_generate(
        model,
        input_ids=start,
        attention_mask=torch.ones_like(start),
        logits_processor=[choose],
        max_new_tokens=max(map(len, prompts)) - shortest + new_tokens,
        eos_token_id=config.vocab_size,  # never drawn, as a chat's prompt holds the real one
        pad_token_id=config.vocab_size,
    ).sequences.tolist()
    return [row[len(prompt) :][:new_tokens] for row, prompt in zip(rows, prompts, strict=True)]


def free_samples(model: Any, count: int, length: int) -> list[list[int]]:
    """Rows that begin with a random token. From its start token alone, a chat model would recite its system prompt."""
    config, draw = model.config.get_text_config(), random.Random(0)
    start = [config.bos_token_id] if getattr(config, "bos_token_id", None) in range(config.vocab_size) else []
    prompts = [[*start, draw.randrange(config.vocab_size // 32, config.vocab_size // 4)] for _ in range(count)]
    rests = continue_prompts(model, prompts, length - len(prompts[0]), list(map(str, range(count))))
    return [prompt + rest for prompt, rest in zip(prompts, rests, strict=True)]


def greedy_generate(model: Any, **options: Any) -> Any:
    """`model.generate`, taking the likeliest token whatever the model's generation config says."""
    plain = {
        "max_length": None,
        "min_length": 0,  # it would count the padding
        "do_sample": False,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "use_cache": True,
        "disable_compile": True,
        "return_dict_in_generate": True,
    }
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        plain["output_router_logits"] = False
    # The head gets a slice of each prompt. To multiply that by a frozen weight, torch may copy the weight for each row.
    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(lambda _, inputs: tuple(one.contiguous() for one in inputs)):
        return model.generate(**plain, **options)
