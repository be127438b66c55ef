"""The flags that the scripts share. Each script adds its own in a subclass."""

import os
from dataclasses import FrozenInstanceError, dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, cast

from common.base import UsageError
from common.base.files import MODEL_SETTING, checkpoint_folders, saved_flags, saved_manifest
from common.base.gpu import best_precision
from common.base.hub import Source

from .parsing import as_values, flag, refuse_unused

# A resumed run compares the data and a local model by content, so the flags that locate them may change.
_model = partial(flag, group="Model", may_change=True)
_data = partial(flag, group="Data", may_change=True)
_length = partial(flag, group="Length", may_change=True)
_optimizer = partial(flag, group="Optimizer")
_memory = partial(flag, group="Memory", may_change=True)
_replay = partial(flag, group="Replay")
_ema = partial(flag, group="EMA")
_output = partial(flag, group="Output", may_change=True)

# Refused when nothing is evaluated. The batch size is not: recipes set it to fit a GPU, whatever the data.
EVALUATION_FLAGS = ["eval_steps", "eval_generate", "max_eval_samples", "eval_only"]
_NO_INPUTS = ["output_dir", "cache_dir", "resume_from_checkpoint", "hub_model_id", "add_tokens"]


def _launcher_precision() -> str:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in ("no", "bf16", "fp16"):
        raise UsageError(f"The launcher's mixed precision, {precision}, is not supported. Pass --bf16.")
    return precision


@dataclass
class TrainingArguments:
    """Flags of all three scripts.

    They are resolved in three steps: parsing, `load_config` with the model's config, and `fit_memory`. Then they are
    frozen, so everything that follows sees the same values.
    """

    given = frozenset[str]()  # no flag: the names of those that the user set, as `parse_args` found them
    chosen = cast(dict[str, Any] | None, None)  # no flag: those that `fit_memory` set, once it has run
    probes_precision = False  # no flag: whether `fit_memory` is yet to try the 16-bit type that `auto` chose
    is_frozen = False
    run_version = 3  # no flag: of the rules for rows and rates. Raise it with a release; a checkpoint records it.

    seed: int = flag(42, "seeds the data order, the draws and dropout", group="Config", at_least=0, below=2**32)
    dry_run: bool = flag(False, "plan the run's memory, time and disk, and stop", group="Config", may_change=True)
    dry_run_processes: int | None = flag(
        None, "ranks (processes) to plan for (default: those launched)", group="Config", at_least=1, may_change=True
    )
    dry_run_device: Literal["gpu", "cpu"] = flag("gpu", "kind of device to plan for", group="Config", may_change=True)

    model_name_or_path: str = _model("", "Hub id or folder of the model to train (required)", replaces="model_revision")
    model_revision: str | None = _model(
        None, "branch, tag or commit of a Hub model (default: a resumed run's, or main)"
    )
    tokenizer: str | None = _model(None, "Hub id or folder of the tokenizer or processor (default: the model's)")
    add_tokens: list[str] | None = _model(
        None, "text only: new tokens, whose embeddings train under every method", words=True, may_change=False
    )
    stock_forward: bool = _model(False, "the model's own forward pass, with none of our short cuts; takes more memory")
    trust_remote_code: bool = _model(False, "run the code that comes with the model")
    cache_dir: str | None = _model(None, "folder for downloads and prepared data (default: Hugging Face's)")
    attn_implementation: str | None = _model(None, "sdpa, eager, flash_attention_2, … (default: the model's)")

    dataset: str | list[str] = _data(
        "",
        "file, folder, glob, Hub id, or `demo` (required); repeat it to mix data sets",
        aliases=["dataset_path"],
        replaces="dataset_config",
    )
    dataset_weights: list[float] | None = _data(
        None, "each --dataset's share of the rows, such as 3 1 (default: every row once an epoch)", above=0, words=True
    )
    dataset_config: str | list[str] | None = _data(None, "configuration of a Hub data set")
    dataset_split: str | list[str] | None = _data(None, "split of --dataset to train on (default: train)")
    eval_dataset: str | list[str] | None = _data(None, "held-out data, given like --dataset")
    eval_dataset_split: str | list[str] | None = _data(
        None, "split to evaluate on, of --eval_dataset or else of --dataset"
    )
    eval_dataset_size: float | None = _data(
        None, "rows, or below 1 a share, held out from --dataset; 0: none (default: 5%, at most 256 rows)", at_least=0
    )
    max_train_samples: int | None = _data(None, "train on the first N rows", at_least=1)
    max_eval_samples: int | None = _data(None, "evaluate on the first N rows", at_least=1)
    prompt_column: str | list[str] | None = _data(None, "column that holds the prompt (default: recognised by name)")
    response_column: str | list[str] | None = _data(
        None, "column that holds the response (default: recognised by name)"
    )
    text_column: str | list[str] | None = _data(
        None, "column that holds plain text or a caption (default: recognised by name)"
    )
    prompt_template: str | list[str] | None = _data(
        None, r"Jinja that makes the prompt from a row's columns, as in '{{ context }}\n{{ question }}'"
    )
    response_template: str | list[str] | None = _data(None, "the same for the response, as in '{{ answers.text[0] }}'")
    encoding: str | None = _data(None, "encoding of data files without a byte-order mark (default: recognised)")
    chat_template: str | None = _data(None, "Jinja template, as a file or a string (default: the tokenizer's)")
    max_length: int | None = _data(
        None,
        "most tokens in a row; longer rows are cut (default: rows stay whole, and plain text is in blocks of 2048)",
        aliases=["block_size"],
        at_least=2,
        may_change=False,
    )
    train_on_prompt: bool = _data(False, "make prompts targets too", aliases=["train_on_source"], may_change=False)
    split_special_tokens: bool | None = _data(
        None, "read control tokens in a row, such as </s>, as plain text (default: only inside a chat template)"
    )
    skip_bad_rows: bool = _data(False, "skip and count rows that cannot be read, instead of stopping")
    dataloader_num_workers: int = _data(0, "worker processes that prepare batches", at_least=0)

    num_train_epochs: float | None = _length(
        None, "epochs to train (default: 1)", aliases=["epochs"], at_least=1e-6, at_most=1e9, replaces="max_steps"
    )
    max_steps: int | None = _length(None, "optimizer updates; replaces --num_train_epochs", at_least=1)
    min_steps: int = _length(1, "if neither of those two is given, repeat a small data set to this length", at_least=1)
    per_device_train_batch_size: int = _length(8, "rows in one micro-batch of one GPU", at_least=1)
    per_device_eval_batch_size: int = _length(8, "the same, in evaluation", at_least=1)
    gradient_accumulation_steps: int = _length(1, "micro-batches in one step", at_least=1)
    max_batch_tokens: int | None = _length(
        None, "text only: split a step into micro-batches of this many tokens; a longer row goes alone", at_least=1
    )

    learning_rate: float | Literal["auto"] = _optimizer(
        5e-5, "peak learning rate, or `auto` to measure it on this model and data during the warm-up", at_least=0
    )
    lr_scheduler_type: str = _optimizer(
        "linear", "a transformers schedule: linear, cosine, constant_with_warmup, …", replaces="lr_scheduler_kwargs"
    )
    lr_scheduler_kwargs: dict[str, Any] | None = _optimizer(None, 'its options, such as {"min_lr_rate": 0.1}')
    warmup_steps: float = _optimizer(
        0.0, "steps of warm-up; below 1, a share of the run. --learning_rate auto takes 10 if this is 0", at_least=0
    )
    weight_decay: float = _optimizer(0.0, "decoupled weight decay; biases and norms get none", at_least=0)
    adam_beta1: float = _optimizer(0.9, "decay of Adam's first moment", at_least=0, below=1)
    adam_beta2: float = _optimizer(0.999, "decay of Adam's second moment", at_least=0, below=1)
    adam_epsilon: float = _optimizer(1e-8, "added to Adam's denominator", above=0)
    max_grad_norm: float = _optimizer(1.0, "clip the gradient to this norm; 0: never", at_least=0)
    optim: Literal["adamw", "adamw_8bit", "adafactor", "spectral"] = _optimizer(
        "adamw",
        "state takes 8 bytes a parameter, 2 in 8 bits, and almost none with adafactor or spectral, "
        "which is Adafactor with the largest directions of each update shrunk",
        shorthands={"adam8bit": "adamw_8bit"},
    )

    replay_weight: float = _replay(
        0.0, "how much the KL divergence from the base model, on its own samples, counts in the loss", at_least=0
    )
    replay_dataset: str | list[str] | None = _replay(
        None, "prompts or texts on which the model is to stay as it was, in place of sampled ones"
    )
    compare_with_base: bool = _replay(False, "end with the loss, the drift and a few answers, before and after")
    sampling_batch_size: int = _replay(64, "rows that the base model writes at once", at_least=1, may_change=True)

    mixed_precision: Literal["no", "bf16", "fp16", "auto"] | None = _memory(
        None,
        "of the forward pass; auto: the first of bf16, fp16 and no that the device has and the model computes rightly "
        "in (default: the launcher's bf16 or fp16, a resumed run's, or else auto on a GPU and no on a CPU)",
        shorthands={"bf16": "bf16", "fp16": "fp16"},
        otherwise=_launcher_precision,
        may_change=False,
    )
    max_memory: str | None = _memory(
        None,
        "how much GPU memory to use, as in 8GB, or RAM in a CPU run. The run chooses the other memory flags to fit. "
        "Only if this is given may it also train fewer layers at a time, or quantise (default: all that is free)",
    )
    max_host_memory: str | None = _memory(None, "the same for the RAM beside a GPU (default: what is free)")
    gradient_checkpointing: bool = _memory(
        False, "recompute activations instead of keeping them", aliases=["activation_checkpointing"]
    )
    checkpointed_blocks: int | None = _memory(None, "recompute only the first N blocks (default: all)", at_least=1)
    offload_activations: bool = _memory(False, "keep checkpointed activations in RAM, or in a CPU run on the disk")
    max_chunk_tokens: int | None = _memory(
        None, "each block runs a micro-batch in chunks of this many tokens, while the rest waits in RAM", at_least=1
    )
    frozen_dtype: Literal["fp32", "bf16", "fp16", "int8", "nf4"] | None = _memory(
        None,
        "storage of frozen linear weights (default: the mixed precision, the files' with --frozen_device, or fp32)",
        shorthands={"storage_fp16": "fp16"},
        may_change=False,
    )
    frozen_device: Literal["cpu", "disk"] | None = _memory(
        None, "where weights are offloaded while not in use; disk is --output_dir's (default: the compute device)"
    )
    gpu_blocks: int | None = _memory(None, "with --frozen_device, this many blocks stay on the GPU", at_least=1)
    ram_blocks: int | None = _memory(
        None, "with --frozen_device disk, this many more stay in RAM; the head counts as the first", at_least=1
    )
    offload_active: bool | None = _memory(
        None, "under Adafactor, offload the active weights and their gradients too (default: true)"
    )
    gradient_device: Literal["cpu", "disk"] | None = _memory(
        None, "where offloaded gradients and working copies of active weights are kept (default: cpu)"
    )
    secondary_device: str | None = _memory(None, "holds the fp32 masters and optimizer state: cpu, cuda:1, …")
    flush_allocator: bool = _memory(False, "return cached memory to the system at each switch")
    fsdp: bool = _memory(False, "shard weights, masters, optimizer state and EMA over the ranks (FSDP2)")
    torch_compile: bool = _memory(False, "compile the blocks' feed-forward parts and norms")

    ema_decay: float = _ema(0.0, "decay a step of the weights' moving average; 0: off", at_least=0, below=1)
    ema_device: str = _ema(
        "cpu", "where the average is kept: cpu, cuda:1, …; `cuda` is each rank's GPU", may_change=True
    )
    ema_warmup: bool = _ema(False, "limit the decay to (1 + step) / (10 + step)")

    output_dir: str = _output("", "folder for the model, checkpoints and logs (required)")
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = _output(None, "of the final model (default: as it trains)")
    export_worse_model: bool = _output(False, "export the model even if its loss is clearly higher than at the start")
    overwrite_output_dir: bool = _output(False, "replace the run that the folder holds; your own files are kept")
    resume_from_checkpoint: str | None = _output(None, "a checkpoint folder, or `auto`: the newest, if there is one")
    verbose: bool = _output(False, "also print internals, such as the search for a fit and the short cuts in use")
    logging_steps: int = _output(10, "steps between log lines", at_least=1)
    eval_steps: int = _output(0, "steps between evaluations; 0: before and after, or five to find the best", at_least=0)
    load_best_model_at_end: bool = _output(False, "export the model with the lowest held-out loss", may_change=False)
    early_stopping_patience: int | None = _output(
        None, "stop after this many evaluations in a row without a lower held-out loss", at_least=1
    )
    eval_only: bool = _output(False, "score --eval_dataset, write summary.json, and train nothing")
    eval_generate: bool = _output(False, "also generate greedy answers, save them, and score exact match")
    max_new_tokens: int = _output(256, "most tokens in a generated answer", at_least=1)
    save_steps: int = _output(
        500,
        "steps between checkpoints, plus one at the end; at the default, hourly too; "
        "0: only on a signal, and to keep the best model",
        at_least=0,
    )
    save_total_limit: int = _output(2, "checkpoints to keep; 0: all", aliases=["max_checkpoints"], at_least=0)
    report_to: str = _output(
        "tensorboard", "Accelerate's trackers, separated by commas or spaces, or `none`", words=True
    )
    push_to_hub: bool = _output(False, "upload the model and its card at the end; of a finished run, only upload")
    hub_model_id: str | None = _output(None, "repository to upload to (default: yours, named as --output_dir)")
    hub_private_repo: bool | None = _output(None, "keep that repository private (default: true)")

    def __post_init__(self) -> None:
        data = "eval_dataset" if self.eval_only and not self.dataset else "dataset"
        for name in ["model_name_or_path"] if self.dry_run else ["model_name_or_path", data, "output_dir"]:
            if not getattr(self, name):
                raise UsageError(f"--{name} is required. See --help.")
        self._fill_in_defaults()
        self._check_run()
        self._check_memory()

    def freeze(self) -> None:
        self.is_frozen = True

    def set_precision(self, precision: Any, small_dtype: Any) -> None:
        """In place of what `auto` chose. Under fp32, frozen weights are stored in `small_dtype`, if there is one."""
        self.mixed_precision, self.probes_precision = precision, precision != "no"
        if "frozen_dtype" not in self.given:
            stays_small = small_dtype and not (self.fsdp or self.torch_compile)
            self.frozen_dtype = precision if precision != "no" else small_dtype if stays_small else "fp32"
        self._check_memory()

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_frozen and name != "is_frozen":
            raise FrozenInstanceError(f"args.{name} is final after fit_memory. Set it in __post_init__, or on a copy.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"is_frozen": False}  # a copy is made in order to change it

    def _fill_in_defaults(self) -> None:
        """Those that come from the launcher, the machine, or the run that is resumed."""
        for name in ("model_name_or_path", "tokenizer", "cache_dir", "output_dir", "resume_from_checkpoint"):
            if getattr(self, name):
                setattr(self, name, os.path.expanduser(getattr(self, name)))  # no shell does it for a config file
        self.model_revision = self.model_revision or self._resumed_revision()
        self.max_length = self.max_length or self._resumed_setting("--max_length")
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            self.fsdp = True
            self.gradient_checkpointing |= os.environ.get("FSDP_ACTIVATION_CHECKPOINTING", "").lower() in ("true", "1")
        precision: Any = self.mixed_precision
        if precision is None and _launcher_precision() != "no":  # `accelerate launch` says "no" if it was told nothing
            precision = _launcher_precision()
        if precision in (None, "auto"):
            fastest = best_precision(self.dry_run_device if self.dry_run else None, on_cpu_too=precision == "auto")
            precision = self._resumed_setting("--mixed_precision") or fastest
            self.probes_precision = precision != "no" and not (self.resumed or self.dry_run)
        self.mixed_precision = precision
        if self.frozen_dtype is None:
            self.frozen_dtype = "fp32" if precision == "no" else precision
            # --frozen_device changes the default, yet a resumed run may add or drop it.
            saved = self._resumed_setting("--frozen_dtype")
            if self.frozen_dtype == "fp32" and saved in ("bf16", "fp16") and not (self.fsdp or self.torch_compile):
                self.frozen_dtype = saved

    def _check_run(self) -> None:
        for name in ("warmup_steps", "eval_dataset_size"):
            value = getattr(self, name)
            if value is not None and value > 1 and value % 1:
                raise UsageError(f"--{name} takes a whole number, or a share below 1, not {value}.")
        data_sets = len(as_values(self.dataset))
        if data_sets < 2:
            refuse_unused(self, ["dataset_weights"], "without several --dataset")
        elif self.dataset_weights is not None and len(self.dataset_weights) != data_sets:
            raise UsageError(
                f"--dataset_weights has {len(self.dataset_weights)} values for {data_sets} data sets. Give one each."
            )
        if self.eval_dataset or self.eval_dataset_split:
            refuse_unused(self, ["eval_dataset_size"], "when --eval_dataset or --eval_dataset_split names the rows")
        elif self.eval_dataset_size == 0:
            refuse_unused(self, EVALUATION_FLAGS, "with --eval_dataset_size 0")
        if not self.dry_run:
            refuse_unused(self, ["dry_run_processes", "dry_run_device"], "without --dry_run")
        if self.lr_scheduler_type.startswith("constant"):
            refuse_unused(self, ["lr_scheduler_kwargs"], "with a constant schedule")
        if self.lr_scheduler_type == "constant" and self.learning_rate != "auto":
            refuse_unused(self, ["warmup_steps"], "with the schedule `constant`, unlike `constant_with_warmup`")
        if self.factored:
            refuse_unused(self, ["adam_beta1", "adam_beta2", "adam_epsilon"], f"with --optim {self.optim}")
        if not self.ema_decay:
            refuse_unused(self, ["ema_device", "ema_warmup"], "without --ema_decay")
        if not self.replay_weight:
            refuse_unused(self, ["replay_dataset"], "without --replay_weight")
        if not (self.replay_weight or self.compare_with_base):
            refuse_unused(self, ["sampling_batch_size"], "without --replay_weight or --compare_with_base")
        if not self.eval_generate:
            refuse_unused(self, ["max_new_tokens"], "without --eval_generate")
        if not self.eval_steps:
            refuse_unused(self, ["early_stopping_patience"], "without --eval_steps")
        if self.eval_only:
            refuse_unused(self, ["resume_from_checkpoint", "dry_run", "push_to_hub"], "with --eval_only")
        if not self.push_to_hub:
            refuse_unused(
                self, ["hub_model_id"] + ["hub_private_repo"] * bool(self.hub_private_repo), "without --push_to_hub"
            )

    def _check_memory(self) -> None:
        if not self.gradient_checkpointing:
            refuse_unused(self, ["checkpointed_blocks", "offload_activations"], "without --gradient_checkpointing")
        if not self.offload_activations or self.checkpointed_blocks or self.fsdp:
            reason = "without --offload_activations, or with --checkpointed_blocks or --fsdp"
            refuse_unused(self, ["max_chunk_tokens"], reason)
        if not self.frozen_device or self.frozen_dtype in ("int8", "nf4"):
            refuse_unused(self, ["gpu_blocks"], "without --frozen_device, or with --frozen_dtype int8 or nf4")
        if self.frozen_device != "disk":
            refuse_unused(self, ["ram_blocks"], "without --frozen_device disk")
        if self.stock_forward:
            refuse_unused(self, ["max_chunk_tokens"], "with --stock_forward")
        if self.frozen_device != "disk" or self.offload_active is False:
            refuse_unused(self, ["gradient_device"], "without --frozen_device disk, or with --offload_active false")
        if not self.frozen_device or not self.factored or self.secondary_device:
            reason = "without --frozen_device and --optim spectral or adafactor, or with --secondary_device"
            refuse_unused(self, ["offload_active", "gradient_device"], reason)
        if "flash" in (self.attn_implementation or "") and self.mixed_precision == "no":
            raise UsageError(f"--attn_implementation {self.attn_implementation} needs --bf16 or --fp16.")
        if self.fsdp and self.frozen_device:
            raise UsageError("--fsdp cannot shard the weights on --frozen_device. Remove --fsdp: replicas share it.")
        if self.fsdp and self.frozen_dtype in ("int8", "nf4"):
            raise UsageError(f"--fsdp cannot shard --frozen_dtype {self.frozen_dtype}. Use bf16, or remove --fsdp.")
        if self.fsdp and self.frozen_dtype == "fp16" and self.mixed_precision != "fp16":
            raise UsageError("With --fsdp, --frozen_dtype fp16 needs the loss scaling of --fp16. Add it, or use bf16.")
        if self.torch_compile and self.frozen_device:
            raise UsageError("--torch_compile cannot trace the weights on --frozen_device. Remove one of the two.")
        if self.torch_compile and self.frozen_dtype not in ("fp32", self.mixed_precision):
            raise UsageError(
                f"--torch_compile cannot trace --frozen_dtype {self.frozen_dtype} under --mixed_precision "
                f"{self.mixed_precision}. Remove one of the two."
            )

    @property
    def factored(self) -> bool:
        """Whether the optimizer is Adafactor or builds on it, and so needs almost no state and no fp32 masters."""
        return self.optim in ("adafactor", "spectral")

    def source(self, name: str | None = None, flag: str = "model_name_or_path") -> Source:
        """Where the files of the model are, or those of `name`."""
        name = name or self.model_name_or_path
        revision = self.model_revision if name == self.model_name_or_path else None
        modified = max((path.lstat().st_mtime for path in Path(name).glob("[!.]*.*")), default=0)
        return Source(flag, name, revision, self.cache_dir, self.trust_remote_code, modified)

    def tokenizer_source(self) -> Source:
        return self.source(self.tokenizer, "tokenizer") if self.tokenizer else self.source()

    def inputs(self) -> list[tuple[str, str]]:
        """Each flag, a fork's too, with each of its texts that may name a file, a folder or a repository to read."""
        names = [field.name for field in fields(self) if field.name not in _NO_INPUTS]
        values = [(name, value) for name in names for value in as_values(getattr(self, name))]
        return [(name, value) for name, value in values if value and isinstance(value, str)]

    @cached_property
    def licence(self) -> dict[str, Any]:
        return self.source().licence()

    @cached_property
    def resumed(self) -> dict[str, Any]:
        """The manifest of the checkpoint to resume, or {} for a new run. `Checkpoints.choose` verifies it later."""
        wanted = self.resume_from_checkpoint
        if not wanted:
            return {}
        folders = checkpoint_folders(Path(self.output_dir)) if wanted == "auto" else [Path(wanted)]
        return next(filter(None, map(saved_manifest, reversed(folders))), {})

    def _resumed_setting(self, key: str) -> Any:
        return self.resumed.get("settings", {}).get(key)

    def _resumed_revision(self) -> str | None:
        model, revision = self._resumed_setting(MODEL_SETTING), self.resumed.get("model_revision")
        may_be_finished = self.resume_from_checkpoint == "auto" or (self.push_to_hub and not self.overwrite_output_dir)
        if may_be_finished and not self.resumed:  # a finished run need not have a checkpoint
            flags = saved_flags(Path(self.output_dir))
            model, revision = flags.get("model_name_or_path"), flags.get("model_revision")
        return revision if model == self.model_name_or_path else None

    def describe_method(self) -> str:
        """For the model card."""
        return ""


@dataclass
class RotationArguments(TrainingArguments):
    """Flags of the scripts that train a changing part of the model."""

    sampler: Literal["uniform", "shuffle"] = flag(
        "uniform", "uniform: independent draws; shuffle: every layer is drawn once before any is drawn again"
    )
    optimizer_state: Literal["reset", "keep", "offload"] = flag(
        "reset", "optimizer state of what freezes: freed, kept on its device, or offloaded to RAM"
    )
    log_layer_norms: bool = _output(True, "at each evaluation, log every layer's norm and distance from its start")

    @property
    def packs_only_frozen(self) -> bool:
        """Whether --frozen_dtype names a form that needs some layer to be frozen to have an effect."""
        if self.frozen_dtype in ("int8", "nf4"):
            return True
        plain = ("fp32", self.mixed_precision, self._resumed_setting("--frozen_dtype"))
        return self.frozen_dtype not in plain and not (self.fsdp or self.frozen_device)


@dataclass
class VisionArguments(RotationArguments):
    """Flags for data with images."""

    task: Literal["chat", "retrieval"] | None = flag(None, "chat or retrieval (default: from the model)")
    image_column: str | list[str] | None = _data(
        None, "column that holds a row's images; repeat it for several (default: recognised by name)"
    )
    image_folder: str | None = _data(None, "folder that image paths start from (default: the data file's)")
    image_size: int | None = _data(
        None, "side of the images in pixels (default: the processor's)", at_least=1, may_change=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_unused(self, ["max_batch_tokens", "max_chunk_tokens", "add_tokens"], "on data with images")
        refuse_unused(self, ["replay_weight", "compare_with_base"], "on data with images")
