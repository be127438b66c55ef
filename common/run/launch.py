"""How a process starts and ends: checks of what the launcher set up, and messages and exit codes."""

import atexit
import contextlib
import datetime
import errno
import io
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from accelerate.utils import ProjectConfiguration, parse_flag_from_env

from common.args import TrainingArguments
from common.base import console
from common.base.console import quoted, say
from common.base.devices import named_device
from common.base.errors import RunError, UsageError, is_out_of_memory
from common.base.files import RUN_CONFIG
from common.base.gpu import gpu_module, install_torch_command, limit_allocator, unused_gpu_notice, use_precision
from common.base.memory import configure_allocator, private_memory_watched
from common.base.progress import terminal

from .threads import use_cores

_USE_FSDP2 = "Use --fsdp, or an Accelerate config with `fsdp_version: 2`."
_REFUSED = {
    "ACCELERATE_USE_DEEPSPEED": f"DeepSpeed is not supported: it fixes the trained parameters at start. {_USE_FSDP2}",
    "ACCELERATE_USE_MEGATRON_LM": f"Megatron-LM is not supported. {_USE_FSDP2}",
    "ACCELERATE_USE_PARALLELISM_CONFIG": f"Tensor and context parallelism are not supported. {_USE_FSDP2}",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params is not supported. Use --secondary_device cpu.",
}
_OUT_OF_MEMORY = (
    "Out of memory. Pass --max_memory with the GPU's size, as in 12GB, or a little less if you already did. "
    "It may change on resume. --dry_run shows what takes the memory."
)


def launch_options(args: TrainingArguments) -> dict[str, Any]:
    """Keyword arguments for `Accelerator`. Refuses launcher settings that the scripts would not honour."""
    for variable, message in _REFUSED.items():
        if parse_flag_from_env(variable):
            raise UsageError(message)
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        if os.environ.get("FSDP_VERSION") != "2":
            raise UsageError(f"FSDP1 is not supported: it cannot change which parameters train. {_USE_FSDP2}")
        del os.environ["ACCELERATE_USE_FSDP"]  # Accelerate's plugin would upcast the weights; see sharding.py
    # Taken out, or `prepare_model` would compile the whole model, and again at every switch.
    if os.environ.pop("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no" and not args.torch_compile:
        raise UsageError("The launcher's dynamo backend is not used. Remove it, or pass --torch_compile.")
    accumulation = os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")  # or the loss is divided twice
    if accumulation not in ("1", str(args.gradient_accumulation_steps)):
        raise UsageError(f"Give --gradient_accumulation_steps {accumulation} to the script, not to the launcher.")

    trackers = [] if args.report_to == "none" else [name.strip() for name in args.report_to.split(",")]
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in trackers:
        if name not in installed:
            raise UsageError(f"--report_to {name} is unknown or not installed. Choose from {[*installed, 'none']}.")
    return {
        "log_with": trackers or None,
        "project_config": ProjectConfiguration(logging_dir=str(Path(args.output_dir, "runs"))),
        # The others wait while one rank prepares data or writes a large model.
        "kwargs_handlers": [InitProcessGroupKwargs(timeout=datetime.timedelta(hours=2))],
    }


@contextlib.contextmanager
def launched(accelerator: Accelerator, args: TrainingArguments) -> Iterator[None]:
    """Check that the ranks form one group, and set the process up; afterwards, let this process run `main` again."""
    try:
        console.verbose = args.verbose and accelerator.is_main_process
        is_on_cpu = accelerator.device.type == "cpu"
        if is_on_cpu and accelerator.is_main_process and not args.dry_run and (notice := unused_gpu_notice()):
            say(notice)
        expected = int(os.environ.get("WORLD_SIZE", "1"))
        if expected != accelerator.num_processes:
            raise UsageError(
                f"{expected} ranks were started, but they did not join one group, so each would train alone. "
                "Check that the GPUs are visible; for ranks on a CPU, set ACCELERATE_USE_CPU=true."
            )
        if args.fsdp and expected == 1 and not args.dry_run:
            raise UsageError("--fsdp needs several ranks. Use `accelerate launch --num_processes N`, or remove it.")
        if re.match(r"(cuda|xpu):", args.secondary_device or "") and (args.dry_run_processes or expected) > 1:
            raise UsageError(
                f"--secondary_device {args.secondary_device} is one GPU, and each rank would put its copy there. "
                "Use --secondary_device cpu, or --fsdp, or one rank."
            )
        for flag in () if args.dry_run else ("secondary_device", "ema_device"):
            named_device(getattr(args, flag), flag, accelerator.device)
        if args.mixed_precision == "fp16" and accelerator.scaler is None:
            use_precision(accelerator, "fp16")
        use_cores()
        if not args.dry_run:
            configure_allocator(accelerator.device)
        # On Hopper and later, cuDNN's attention would build a new plan for each new row length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not accelerator.is_main_process:
            transformers.logging.set_verbosity_error()
        if not (accelerator.is_main_process and terminal()):
            transformers.logging.disable_progress_bar()
        maps_weights = is_on_cpu and (args.frozen_device or args.max_memory)
        with private_memory_watched() if maps_weights and sys.platform == "linux" else contextlib.nullcontext():
            yield
    finally:
        console.verbose = False
        for tracker in accelerator.trackers:
            with contextlib.suppress(OSError):  # on a full disk, this must not hide the first error
                tracker.finish()
        if accelerator.device.type != "cpu" and gpu_module():
            with contextlib.suppress(RuntimeError):  # nor must a GPU that has failed
                limit_allocator(math.inf)
        AcceleratorState._reset_state(reset_partial_state=True)


@atexit.register
def _leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def resume_command(args: TrainingArguments, accelerator: Accelerator) -> str:
    ranks = accelerator.num_processes
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    launcher = "accelerate launch -q --num_processes 1" if ranks == 1 else f"torchrun --nproc_per_node {local}"
    if ranks > local:
        launcher += f" --nnodes {ranks // local} --node_rank $NODE_RANK"
        launcher += f" --master_addr {quoted(os.environ['MASTER_ADDR'])} --master_port {os.environ['MASTER_PORT']}"
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        launcher = f"{launcher} --cpu" if ranks == 1 else f"ACCELERATE_USE_CPU=true {launcher}"
    config = os.path.join(os.curdir, args.output_dir, RUN_CONFIG)  # or a folder named -x would be read as a flag
    flags, module = ["--config", config, "--resume_from_checkpoint", "auto"], sys.modules.get(type(args).__module__)
    if not (file := getattr(module, "__file__", None)):  # code that was pasted into a notebook
        return f"main({flags})"
    spec = getattr(module, "__spec__", None)
    script = ["-m", spec.name] if spec and "." in spec.name else [file]
    return f"{launcher} {quoted(*script, *flags)}"


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Turn the failures that a user can act on into a message and an exit code."""
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))  # None if closed
    # Redirected output on Windows would be in a narrow code page. Elsewhere, only a narrow locale makes it so.
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with patch.object(threading, "excepthook", _report_thread_failure):
            yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except SystemExit as stop:
        if stop.code:
            raise
    except Exception as error:
        _exit_with(error)
    finally:
        for stream in (sys.stdout, sys.stderr):
            say("", stream, end="")  # flushes it now, so that a closed pipe does not change the exit code


def _report_thread_failure(failure: threading.ExceptHookArgs) -> None:
    # TensorBoard's writer raises its error again in the main thread, where it is explained.
    if not (isinstance(failure.exc_value, OSError) and "tensorboard" in type(failure.thread).__module__):
        threading.__excepthook__(failure)


def _exit_with(error: Exception) -> NoReturn:
    cause, code = _explain(error), 2 if isinstance(error, UsageError) else 1
    if cause is not None and os.environ.get("RANK", "0") != "0":
        time.sleep(3)  # if rank 0 has the same to say, the launcher ends this one meanwhile
    if hasattr(error, "last_checkpoint"):
        say(error.last_checkpoint, sys.stderr)
    if cause is not None or torch.distributed.is_initialized():
        say(traceback.format_exc() if cause is None else f"error: {cause}", sys.stderr)
    if torch.distributed.is_initialized():
        say("", end="")
        os._exit(code)  # an orderly shutdown would wait for ranks that are waiting for this one
    raise error if cause is None else SystemExit(code)


def _explain(error: Exception) -> str | None:
    if isinstance(error, UsageError | RunError):
        return str(error)
    if is_out_of_memory(error):
        return f"{_OUT_OF_MEMORY}\n{str(error)[:200]}".strip()
    if "no kernel image is available" in str(error):
        return f"This torch has no kernels for this GPU. For a GTX 10 or older:\n{install_torch_command('cu126')}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space, or lower --save_total_limit."
    if isinstance(error, OSError) and error.errno and error.filename:
        return f"{error.filename} cannot be read or written: {error.strerror}."
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return f"{str(error).strip()}\nIf memory or /dev/shm ran short, lower --dataloader_num_workers."
    if isinstance(error, RuntimeError) and re.search("(closed|reset) by peer|remote process exited", str(error)):
        return "Another rank ended. Its output gives the cause."
    return None
