"""What a server process does once, so that each run that it forks starts in a fraction of a second."""

import importlib

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from common.base.kernels import bitsandbytes

MODULES = ["train_lisa", "train_random_linear", "train_vlm_layerdecay", "datasets", "pytest"]
MODULES += ["torch.distributed.checkpoint", "torch.utils.tensorboard"]

if not torch.version.cuda:  # these would start CUDA, which a forked process cannot use
    bitsandbytes()
    MODULES += ["peft", "peft.tuners.lora.bnb", "transformers.trainer"]
for module in MODULES:
    importlib.import_module(module)
get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand patterns
