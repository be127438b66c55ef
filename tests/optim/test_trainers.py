"""LeanOptimizer under transformers' Trainer and TRL's, on a CPU and on the emulated GPU."""

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from datasets import Dataset
from emulator import on_emulator
from runs import TRAIN_ROWS, assert_same_weights, saved_weights
from tiny_models import padded_batch
from tiny_tokenizers import tiny_tokenizer

from common.optim import LeanOptimizer

ROWS = TRAIN_ROWS[:2]  # one step, in two micro-batches


def fit(library, folder, out, dtype, frozen_device, resume=None, **changes):
    """Returns the logged losses and gradient norms."""
    options = {"output_dir": out, "max_steps": 4, "save_steps": 2, "logging_steps": 1, "report_to": "none"}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    options |= {"use_cpu": not torch.cuda.is_available(), "bf16": dtype == torch.bfloat16, "disable_tqdm": True}
    options |= {"dataloader_pin_memory": False} | changes
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    offloading = {"disk": {"offload_dir": out}, "cpu": {"gpu_blocks": 1}, None: {}}[frozen_device]
    optimizers = LeanOptimizer(model, 1e-2, frozen_device=frozen_device, **offloading), None
    rows = Dataset.from_list([{key: value[0] for key, value in padded_batch([row]).items()} for row in ROWS])
    if library == "trl":
        trl = pytest.importorskip("trl")
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig(**options), None, rows, None, tiny_tokenizer(), optimizers=optimizers
        )
    else:
        trainer = hf.Trainer(model, hf.TrainingArguments(**options), train_dataset=rows, optimizers=optimizers)
    trainer.train(resume and str(resume))
    trainer.save_model()
    AcceleratorState._reset_state(True)
    return [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]


def plain_loop(folder):
    model, logs = hf.AutoModelForCausalLM.from_pretrained(folder), []
    optimizer = LeanOptimizer(model, 1e-2, max_grad_norm=0.5)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, 4)
    for _ in range(4):
        (loss := model(**padded_batch(ROWS)).loss).backward()
        optimizer.step()
        schedule.step()
        logs.append((loss.item(), optimizer.grad_norm))
    AcceleratorState._reset_state(True)
    return model.state_dict(), logs


@pytest.mark.parametrize(
    ("library", "dtype", "frozen_device", "emulated"),
    [
        ("transformers", torch.float32, None, False),
        ("transformers", torch.bfloat16, "disk", False),
        ("trl", torch.float32, "disk", False),
        ("trl", torch.bfloat16, None, False),
        ("transformers", torch.float32, "cpu", True),
        ("transformers", torch.bfloat16, None, True),
        ("trl", torch.bfloat16, "cpu", True),
    ],
    ids=str,
)
def test_it_trains_clips_saves_and_resumes_exactly(model_folder, tmp_path, library, dtype, frozen_device, emulated):
    def start(name, resume=None):
        arguments = library, model_folder("llama"), tmp_path / name, dtype, frozen_device, resume
        return on_emulator(fit, *arguments) if emulated else fit(*arguments)

    logs = start("whole")
    assert start("resumed", tmp_path / "whole/checkpoint-2") == logs
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    expected, expected_logs = plain_loop(model_folder("llama"))
    torch.testing.assert_close(logs, expected_logs, rtol=1e-3 if dtype == torch.float32 else 0.05, atol=0)
    assert logs[-1][0] < logs[0][0] - 0.5 and min(norm for _, norm in logs) > 0.5
    if dtype == torch.float32:
        torch.testing.assert_close(saved_weights(tmp_path / "whole"), expected, rtol=0, atol=2e-4)


def test_fp16s_loss_scale_works_on_offloaded_gradients(model_folder, tmp_path):
    logs = on_emulator(fit, "transformers", model_folder("llama"), tmp_path, torch.float32, "cpu", fp16=True, card="T4")
    torch.testing.assert_close(logs, plain_loop(model_folder("llama"))[1], rtol=0.02, atol=0)
