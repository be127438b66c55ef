"""What the planner knows of a run, and the largest micro-batch that the run can meet."""

import copy
import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch

from common.args import VisionArguments
from common.base import UsageError
from common.data import Splits, count_steps
from common.data.batches import Batch, global_batch, typical_rows
from common.data.lengths import block_length
from common.data.vision.processors import side_in_pixels
from common.freezing.layers import embedding_names, parameter_aliases
from common.freezing.policy import StoragePolicy
from common.model import load_config
from common.run.optimizer_checks import planned_state_bytes
from common.run.outline import Outline, forecast

from .replayed import Replayed

PLACEMENT_FLAGS = ("gpu_blocks", "ram_blocks")  # they change where weights are, and nothing else
# These bear on nothing that an `Outline` or a `Workload` holds.
QUICK_FLAGS: tuple[str, ...] = (
    *PLACEMENT_FLAGS,
    "per_device_eval_batch_size",
    "sampling_batch_size",
    "max_batch_tokens",
)
QUICK_FLAGS += ("max_chunk_tokens", "offload_activations", "checkpointed_blocks", "offload_active", "gradient_device")
_FLEXIBLE_SIDE = 448  # pixels, for towers whose config states no size


@dataclass
class Workload:
    outline: Outline
    args: Any
    ranks: int
    data: Splits | str  # see `read_data`
    steps: int | None = None

    def __post_init__(self) -> None:
        args, self.model, self.blocks = self.args, self.outline.model, self.outline.blocks
        self.splits = self.data if isinstance(self.data, Splits) else None
        self.on_gpu, self.step_rows = args.dry_run_device == "gpu", global_batch(args, 1)  # of one rank
        self.steps = self.steps or args.max_steps
        self.length = block_length(args, self.model.config)  # of the longest sequence
        self.evaluates = args.eval_dataset_size != 0
        if self.splits:
            self.steps = self.steps or count_steps(args, max(1, len(self.splits.train)), self.ranks)
            self.length = min(self.splits.longest_row or self.length, args.max_length or self.splits.longest_row)
            self.evaluates = self.splits.eval is not None
        self.row_tokens = self.length * self.outline.sequences_per_row
        # A run checks this on values. Linear attention convolves over the tokens, so joined rows would leak.
        in_blocks = (module for block in self.blocks for module in self.model.get_submodule(block).modules())
        self.joins_rows = not (args.stock_forward or any(isinstance(one, torch.nn.Conv1d) for one in in_blocks))

        # What takes long to work out, and is the same under all flags that leave the result as it is.
        method = repr([getattr(args, flag.name) for flag in fields(args) if not flag.metadata.get("may_change")])
        known = self.outline.traces.setdefault((method, self.steps, self.ranks, self.step_rows), {})
        if "replayed" not in known:
            tokens = self.step_rows * self.row_tokens
            known["replayed"] = Replayed.of(self.model, args, self.splits, self.ranks, tokens, self.steps)
        self.replayed: Replayed = known["replayed"]

        self.file_dtype = load_config(args).dtype or torch.float32
        self.policy = StoragePolicy(args)
        self.packable = self.policy.packable(self.outline.linear_layers)
        self.offloaded = self.policy.offloaded(self.model, self.outline.linear_layers)
        self.places = self.policy.places(self.model, self.blocks, self.outline.linear_layers)
        self.shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        self.sizes = {name: shape.numel() for name, shape in self.shapes.items()}
        # Each parameter's block, or an empty name outside the blocks.
        self.block_of = {name: next((b for b in self.blocks if name.startswith(f"{b}.")), "") for name in self.shapes}
        self.shards = self.ranks if args.fsdp else 1
        self.own = {name: _largest_shard(shape, self.shards) for name, shape in self.shapes.items()}
        self.sparse_gradient_sizes = self._sparse_gradient_sizes()
        # Of some embeddings only a few rows train, and have a master, a gradient, state and an average.
        rows = {name: len(rows) * self.shapes[name][1:].numel() for name, rows in self.outline.trained_rows.items()}
        self.trained_sizes, self.own_trained = self.sizes | rows, self.own | rows
        self.gradient_sizes = self.own | self.sparse_gradient_sizes | rows
        whole = planned_state_bytes(self.outline.optimizer, self.model).items()
        self.state_bytes = Counter({name: size * self.trained_sizes[name] // self.sizes[name] for name, size in whole})
        rotation = self.outline.rotation
        self.trainable = set(rotation.parameters_of(rotation.modules))
        if "draws" not in known:
            known["draws"] = self._draws()
        self.active_sets, self.active_shares, self._heaviest = known["draws"]
        self.trained = set(self.active_shares)

    @property
    def heaviest_periods(self) -> list[set[str]]:
        return self._heaviest[:1] if self.policy.offloads_active else self._heaviest

    def changed(self, flags: dict[str, Any]) -> "Workload":
        """A copy with other `QUICK_FLAGS`."""
        work = copy.copy(self)
        work.args = copy.copy(self.args)
        vars(work.args).update(flags)
        work.policy = StoragePolicy(work.args)
        work.places = work.policy.places(self.model, self.blocks, self.outline.linear_layers)
        return work

    @functools.cached_property
    def block_kinds(self) -> dict[str, Any]:
        """Equal for blocks that do the same work: those with the same shapes and the same kind of attention."""
        shapes = defaultdict[str, list](list)
        for name, block in self.block_of.items():
            shapes[block].append((name.removeprefix(block), self.shapes[name]))
        layer_types = getattr(self.model.config.get_text_config(), "layer_types", None) or []
        attention = {str(number): kind for number, kind in enumerate(layer_types)}  # by the number in a block's name
        return {block: (*shapes[block], attention.get(block.rpartition(".")[2])) for block in self.blocks}

    def elements(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def trained_elements(self, names: Iterable[str], own: bool = True) -> int:
        """Those that can train: on the first rank, or on all."""
        return sum((self.own_trained if own else self.trained_sizes)[name] for name in names)

    def own_elements(self, names: Iterable[str]) -> int:
        """Those that the first rank holds."""
        return sum(self.own[name] for name in names)

    @property
    def micro_batch_rows(self) -> float:
        """The most tokens in a micro-batch, in longest rows. Replayed rows come on top of --max_batch_tokens."""
        replayed = math.ceil(self.replayed.rows / self.micro_batches) * self.replayed.length / self.row_tokens
        return self.data_rows + replayed if self.joins_rows else max(self.data_rows, replayed)

    @property
    def passes(self) -> int:
        """Over the weights, in a mean step. Replayed rows that cannot be joined run in micro-batches of their own."""
        return self.micro_batches + (0 if self.joins_rows else min(self.replayed.rows, self.micro_batches))

    @property
    def micro_batches(self) -> int:
        """In a mean step."""
        if not self.args.max_batch_tokens:
            return self.args.gradient_accumulation_steps
        return min(math.ceil(self.step_tokens / self.args.max_batch_tokens), self.step_rows)

    @property
    def sums_gradients(self) -> bool:
        """Whether a micro-batch can find the gradients of an earlier one."""
        return self.data_rows < self.step_rows or self.passes > self.micro_batches

    @property
    def data_rows(self) -> float:
        """`micro_batch_rows` without the replayed ones."""
        if not self.args.max_batch_tokens:
            return self.args.per_device_train_batch_size
        return min(max(1, self.args.max_batch_tokens / self.row_tokens), self.step_rows)

    @property
    def image_side(self) -> int:
        """0 for a run on text alone."""
        if not isinstance(self.args, VisionArguments):
            return 0
        vision = getattr(self.model.config, "vision_config", None)
        return self.args.image_size or side_in_pixels(getattr(vision, "image_size", 0)) or _FLEXIBLE_SIDE

    @functools.cached_property
    def step_tokens(self) -> int:
        """Of one rank, on average."""
        if not self.splits:
            return self.step_rows * self.row_tokens
        rows = self.splits.train
        sample = typical_rows(rows)
        tokens = sum(Batch(rows.batch([index]), [index]).tokens for index in sample)
        return round(min(self.step_rows, len(rows) / self.ranks) * tokens / len(sample))

    def longest_batch(self, model: Any, rows: float) -> dict[str, Any]:
        """Inputs for that many of the longest rows. A fraction of a row becomes a shorter one.

        Text is made up, and all of it is targets. Images are the data's own, or else one a row, for which `model` runs.
        """
        if self.image_side and self.splits and self.splits.longest:
            source, index = self.splits.longest
            return source.batch([index] * math.ceil(rows))
        sequences = rows * self.outline.sequences_per_row
        ids = torch.full((math.ceil(sequences), self.length), model.config.get_text_config().vocab_size // 2)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
        if end := round(sequences % 1 * self.length):
            inputs["attention_mask"][-1, end:], inputs["labels"][-1, end:] = 0, -100
        if not self.image_side:
            return inputs
        images = _images(model, self.image_side, len(ids))
        if self.args.task == "retrieval":
            return {"input_ids": ids, "attention_mask": inputs["attention_mask"], **images}

        with torch.no_grad():
            features = model.get_image_features(**_images(model, self.image_side, 1), return_dict=True).pooler_output[0]
        tokens = features.numel() // features.shape[-1]
        if tokens + 2 > self.length:
            raise UsageError(f"--max_length {self.length} leaves no room beside an image's {tokens} tokens. Raise it.")
        ids[:, 1 : tokens + 1], inputs["labels"][:, 1 : tokens + 1] = model.config.image_token_id, -100
        for name in {"token_type_ids", "mm_token_type_ids"} & inspect.signature(model.forward).parameters.keys():
            inputs[name] = (ids == model.config.image_token_id).long()
        return inputs | images

    def _sparse_gradient_sizes(self) -> dict[str, int]:
        """For each embedding whose gradient is sparse, the most elements that a step's tokens can give it."""
        tokens = self.ranks * (self.step_rows * self.row_tokens + self.replayed.rows * self.replayed.length)
        aliases = parameter_aliases(self.model)
        untied = [name for name in embedding_names(self.model) if len(aliases[name]) == 1]
        sparse = [name for name in untied if self.policy.lean_embeddings or name in self.outline.trained_rows]
        return {name: min(tokens * self.shapes[name][1], self.sizes[name]) for name in sparse}

    def _draws(self) -> tuple[list[list[str]], dict[str, float], list[set[str]]]:
        """What trains in each period; the share of the steps in which each parameter does; and the heaviest periods."""
        rotation = self.outline.rotation
        active_sets = [rotation.parameters_of(drawn) for drawn in forecast(rotation, self.steps)]
        turns = Counter(name for names in active_sets for name in names)
        shares = {name: count / len(active_sets) for name, count in turns.items()}
        return active_sets, shares, [] if self.args.eval_only else self._heaviest_periods(active_sets)

    def _heaviest_periods(self, active_sets: list[list[str]]) -> list[set[str]]:
        """The period that trains most, as late in the model as possible, and the one whose backward pass goes furthest.

        In the first, gradients arrive while most activations are still held. In the second, most activations are kept.
        """
        # A dual encoder may list its text tower first, though its vision tower runs first and holds more.
        first_tower = next(iter(self.blocks), "").partition(".")[0]
        names = sorted(self.sizes, key=lambda name: not name.startswith(first_tower))
        position = {name: index for index, name in enumerate(names)}

        def positions(active: list[str]) -> list[int]:
            return sorted(position[name] for name in active)

        largest = max(active_sets, key=lambda active: (self.elements(active), positions(active)))
        earliest = min(active_sets, key=positions)
        if positions(largest)[0] == positions(earliest)[0]:
            return [set(largest)]
        return [set(largest), set(earliest)]


def _largest_shard(shape: torch.Size, shards: int) -> int:
    """Elements of the first rank's rows."""
    return math.ceil(shape[0] / shards) * shape[1:].numel() if shape else 1


def _images(model: Any, side: int, count: int) -> dict[str, torch.Tensor]:
    vision = model.config.vision_config
    if "image_grid_thw" in inspect.signature(model.forward).parameters:  # Qwen-VL takes a list of patches
        cells, width = side // vision.patch_size, 3 * vision.temporal_patch_size * vision.patch_size**2
        return {
            "pixel_values": torch.ones(count * cells**2, width),
            "image_grid_thw": torch.tensor([[1, cells, cells]] * count),
        }
    if model.config.model_type in ("idefics2", "idefics3", "smolvlm"):
        # Real pixels, since these models drop blank images.
        return {"pixel_values": torch.ones(()).repeat(count, 1, 3, side, side)}
    return {"pixel_values": torch.ones(count, 3, side, side)}
