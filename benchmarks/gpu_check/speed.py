"""Parts 2 to 4: the recommended recipe, Trainer and int8 products, timed on the same random weights and rows."""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks.flops import Workload, find_blocks
from benchmarks.rows import read_jsonl, tokenize
from common.base.devices import flush_allocator
from common.base.errors import is_out_of_memory
from common.base.memory import keep_heap
from common.freezing.policy import FLOAT_DTYPES
from common.run import Checkpoints

from .inputs import RECIPE_FLAGS, STEPS, TOY, Setup, run_script

_SCRIPT = "train_random_linear"
LORA_RANK = 16
PEERS = {"LoRA": ("peft",), "QLoRA": ("peft", "bitsandbytes"), "LISA": ()}  # with the packages that each needs
# Rows in a micro-batch, and whether activations are recomputed. Fastest first.
_TRAINER_LAYOUTS = ((2, False), (1, False), (2, True), (1, True))


def plan_recipe(setup: Setup, memory: int) -> dict[str, Any]:
    kind = "cpu" if setup.machine.device == "cpu" else "gpu"
    folder = run_script(_SCRIPT, _recipe_flags(setup, memory) | {"dry_run": True, "dry_run_device": kind})
    return json.loads((folder / "plan.json").read_text())


def time_recipe(setup: Setup, memory: int, chosen: dict[str, Any], script: str = _SCRIPT) -> dict[str, Any]:
    """`chosen` is what the plan chose, so that the run need not search again."""
    with patch.object(Checkpoints, "export"):  # writing the model would take longer than the steps
        folder = run_script(script, _recipe_flags(setup, memory) | chosen)
    return _measure(setup, folder)


def time_int8(setup: Setup, chosen: dict[str, Any]) -> dict[str, Any]:
    """With all free memory. A toy is not compiled, which would take longer than all else."""
    with torch.compiler.set_stance("force_eager" if setup.scale.shape_name == TOY.shape_name else "default"):
        return time_recipe(setup, setup.machine.free_bytes, chosen, script="examples.int8_matmul")


def time_trainer(setup: Setup, method: str) -> dict[str, Any]:
    """In the fastest layout that fits. Empty if none does."""
    weight_bytes = sum(path.stat().st_size for path in setup.model("shape").glob("*.safetensors"))
    can_load = method == "QLoRA" or weight_bytes < setup.machine.free_bytes
    for rows, recomputes in _TRAINER_LAYOUTS if can_load else ():
        try:
            folder = _run_trainer(setup, method, rows, recomputes)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            print(f"Out of memory with {rows} row(s) at once: {error}")
        else:
            layout = {"per_device_train_batch_size": rows, "gradient_checkpointing": recomputes}
            return _measure(setup, folder, lora_rank=0 if method == "LISA" else LORA_RANK) | {"chosen": layout}
    return {}


def _recipe_flags(setup: Setup, memory: int) -> dict[str, Any]:
    return RECIPE_FLAGS | {
        "model_name_or_path": setup.model("shape"),
        "dataset": setup.rows("shape"),
        "output_dir": tempfile.mkdtemp(dir=setup.work),
        "max_memory": f"{memory // 10**6}MB",
        "mixed_precision": setup.machine.timed_precision,
        "max_length": setup.scale.length,
        "per_device_train_batch_size": setup.scale.rows,
        "max_steps": STEPS,
        "learning_rate": 1e-5,  # measuring one would add to the few steps that are timed
        "log_layer_norms": False,
    }


def _run_trainer(setup: Setup, method: str, rows: int, recomputes: bool) -> Path:
    from benchmarks.meter import Meter
    from benchmarks.peer import LisaCallback

    device, precision = torch.device(setup.machine.device), setup.machine.timed_precision
    flush_allocator(device)  # of an attempt that did not fit
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the scripts
    transformers.set_seed(0)
    model = _peer_model(setup, method)
    if device.type == "cpu":
        keep_heap()  # as in the scripts
    blocks = find_blocks(model) if method == "LISA" else {}
    meter = Meter(blocks)
    callbacks = [meter, LisaCallback(list(blocks.values()), n_layers=2, interval=STEPS)] if blocks else [meter]
    folder = Path(tempfile.mkdtemp(dir=setup.work))
    settings = transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=setup.scale.rows // rows,
        gradient_checkpointing=recomputes,
        optim="adamw_torch_fused",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokens = _tokens(setup)
    transformers.Trainer(model, settings, train_dataset=tokens, callbacks=callbacks).train()
    meter.write(folder, sum(len(row["input_ids"]) for row in tokens))
    return folder


def _peer_model(setup: Setup, method: str) -> Any:
    dtype = FLOAT_DTYPES[setup.machine.timed_precision]
    options: dict[str, Any] = {"dtype": dtype, "device_map": setup.machine.device, "use_cache": False}
    options["use_kernels"] = False  # they come from the Hub, and the check is offline
    if method == "LISA" and dtype == torch.float16:
        options["dtype"] = torch.float32  # the loss scaler refuses fp16 gradients
    if method == "QLoRA":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(setup.model("shape"), **options)
    if method == "LISA":
        return model
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(model, lora)


def _tokens(setup: Setup) -> list[dict[str, list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model("shape"))
    return [tokenize(row, tokenizer) for row in read_jsonl(setup.rows("shape"))]


def _measure(setup: Setup, folder: Path, lora_rank: int = 0) -> dict[str, Any]:
    """Leaves out the first step, in which kernels load and the allocator grows."""
    summary, rows = json.loads((folder / "summary.json").read_text()), _tokens(setup)
    step_tokens = setup.scale.rows * setup.scale.length
    if summary["train_tokens"] != STEPS * step_tokens:
        raise RuntimeError(f"The run saw {summary['train_tokens']} tokens, and not {STEPS * step_tokens}.")
    first, *timed = [line for line in read_jsonl(folder / "metrics.jsonl") if "train_seconds" in line]
    seconds = timed[-1]["train_seconds"] - first["train_seconds"]
    step = Workload.of(setup.scale.shape, rows[: setup.scale.rows])
    flops = sum(step.useful_flops(line["active"] or None, not lora_rank, lora_rank) for line in timed)
    return {
        "step_seconds": seconds / len(timed),
        "tokens_per_second": len(timed) * step_tokens / seconds,
        "share": flops / seconds / setup.machine.flops_per_second,
        "peak_memory_bytes": summary["peak_memory_bytes"],
        "loss": timed[-1]["loss"],
        "grad_norm": first.get("grad_norm"),
    }
