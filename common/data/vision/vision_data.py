"""The data of the vision-language script, and the rows of retrieval."""

import functools
from typing import Any

import torch

from common.args.flags import VisionArguments
from common.args.parsing import refuse_unused
from common.data.demo import demo_image_rows
from common.data.lengths import LengthLimit, length_limit
from common.data.prepare import prepare_splits
from common.data.read.data_sets import open_data
from common.data.read.formats import Caption, Example
from common.data.read.rows import BadRow
from common.data.read.selection import Selection
from common.data.splits import Splits
from common.data.text.tokens import character_limit

from .encoder import DecodedRow, ImageEncoder, ImageRow
from .image_chat import ChatEncoder, PaliGemmaEncoder
from .image_check import CheckedImage
from .images import content_digest


def load_vision_data(args: VisionArguments, processor: Any, model: Any = None) -> Splits:
    """Call on every rank. Gives the processor the template in use, if it is --chat_template or the default.

    The `model`, which needs no weights, limits the length of a row.
    A retrieval batch also has `image_id` and `caption_id`: 63-bit hashes, equal where the content is.
    """
    chat = PaliGemmaEncoder if type(processor).__name__ == "PaliGemmaProcessor" else ChatEncoder
    limit = length_limit(args.max_length, getattr(model, "config", None))
    encoder = (_RetrievalEncoder if args.task == "retrieval" else chat)(args, processor, limit)
    demo = functools.partial(demo_image_rows, args.task or "chat")
    splits = prepare_splits(args, encoder, *open_data(args, demo, images=True))
    if not encoder.names_files:
        refuse_unused(args, ["image_folder"], "on data that names no image file")
    if not splits.image_bytes:
        splits.report.append("warning: no row has an image, so this run is on text alone. --image_column names images.")
    return splits


class _RetrievalEncoder(ImageEncoder):
    def __init__(self, args: VisionArguments, processor: Any, limit: LengthLimit) -> None:
        flags = ["chat_template", "train_on_prompt", "eval_generate", "prompt_column", "response_column"]
        refuse_unused(args, [*flags, "prompt_template", "response_template", "split_special_tokens"], "in retrieval")
        tokens = min(limit.tokens, processor.tokenizer.model_max_length)
        super().__init__(args, processor, LengthLimit(tokens, limit.is_given))
        # SigLIP reads the last position, and was trained to attend to the padding before it.
        self._attends_to_padding = type(processor).__name__.startswith("Siglip")

    def rows(self, example: Example, images: list[CheckedImage], selection: Selection, place: str) -> list[ImageRow]:
        if not isinstance(example, Caption):
            raise BadRow("retrieval needs an image and a caption. Name the caption's column with --text_column")
        (image,), tokenizer = images, self.tokenizer
        rows = []
        for caption in map(str.strip, example.captions):
            text = caption[: character_limit(self.limit.tokens)]
            ids = tokenizer(text, truncation=True, max_length=min(self.limit.tokens, 2**30))["input_ids"]  # with EOS
            # This call comes last, because a tokenizer is saved with the truncation of its last call.
            if len(tokenizer(text, verbose=False)["input_ids"]) > len(ids):
                if selection.skips_long_row(place, self.limit):
                    continue
                selection.truncated += 1
            content = ids, image.digest, content_digest(caption.encode())
            rows.append(ImageRow(image.digest, content, images, len(ids)))
        return rows

    def batch(self, rows: list[DecodedRow]) -> dict[str, Any]:
        ids, image_ids, caption_ids = map(list, zip(*(text for text, _ in rows), strict=True))
        inputs = self.tokenizer.pad(
            {"input_ids": ids},
            padding="max_length" if self._attends_to_padding else "longest",
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
        )
        if self._attends_to_padding:
            inputs["attention_mask"].fill_(1)
        pixels = self.processor.image_processor([image for _, (image,) in rows], return_tensors="pt")
        return {**inputs, **pixels, "image_id": torch.tensor(image_ids), "caption_id": torch.tensor(caption_ids)}

    def example(self, row: DecodedRow) -> str:
        return f"Example caption: {self.tokenizer.decode(row[0][0])!r}"
