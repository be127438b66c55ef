"""For chat and for retrieval: what is stored of an example, and how stored rows become a batch."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image

from common.args.flags import VisionArguments
from common.args.parsing import refuse_unused
from common.data.read.formats import Caption, Conversation, Example, PlainText
from common.data.read.rows import BadRow
from common.data.text.chat import Rendered
from common.data.text.text_data import Counts, mark_targets
from common.data.text.tokens import character_limit

from .image_chat import chat_encoder

_CAPTION_PROMPT = "Describe the image."


class _Record(NamedTuple):
    identity: int  # equal for an evaluation row and a training row that gives it away
    text: Any  # in the task's own form
    images: list[str | bytes | int]  # paths, contents, or how many records back the same content is stored


class CheckedImage(NamedTuple):
    """An image that decodes."""

    source: str | bytes
    size: tuple[int, int]
    digest: int


@dataclass
class Tally(Counts):
    place: str = ""  # of the row in hand
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def drop(self, reason: str) -> None:
        self.dropped, self.first_dropped = self.dropped + 1, self.first_dropped or f"{self.place}: {reason}."


class ChatTask:
    def __init__(self, args: VisionArguments, processor: Any) -> None:
        self.processor = processor
        self.encoder, self.report = chat_encoder(args, processor)

    def records(self, example: Example, images: list[CheckedImage], counts: Tally) -> list[_Record]:
        if isinstance(example, PlainText):
            raise BadRow("the row is plain text. Give it an image, or name --prompt_column and --response_column")
        if isinstance(example, Caption):
            counts.notes[f"Captions are learnt as answers to {_CAPTION_PROMPT!r}"] = None
        records = []
        for conversation in _described(example) if isinstance(example, Caption) else [example]:
            if not conversation.answers:
                counts.drop("it has no answer to learn")
                continue
            for rendered, count in self.encoder.render(conversation):
                if self._has_targets(rendered, images[:count], counts):
                    digests = [image.digest for image in images[:count]]
                    identity = content_digest(f"[{rendered.identity()}, {digests}]".encode())
                    sources = [image.source for image in images[:count]]
                    records.append(_Record(identity, dataclasses.astuple(rendered), list(sources)))
        counts.notes |= dict.fromkeys(self.encoder.notes())
        return records

    def _has_targets(self, rendered: Rendered, images: list[CheckedImage], counts: Tally) -> bool:
        if self.encoder.surely_fits(rendered, [image.size for image in images]):
            return True
        processed = self.encoder.process([rendered], [[Image.new("RGB", image.size) for image in images]])
        if self.encoder.cut(processed)[0] is None:
            counts.drop(f"its prompt fills --max_length {self.encoder.max_length}")
            return False
        counts.truncated += len(processed.rows[0].ids) > self.encoder.max_length
        return True

    def batch(self, texts: list[Any], images: list[list[Image.Image]]) -> dict[str, Any]:
        return self.encoder.batch([Rendered(*text) for text in texts], images)

    def example(self, texts: list[Any], images: list[list[Image.Image]]) -> str:
        (row,) = self.encoder.cut(self.encoder.process([Rendered(*texts[0])], images))
        assert row is not None
        return f"Example, with targets in ⟦ ⟧: {mark_targets(self.processor.tokenizer, row)}"


def _described(example: Caption) -> Iterator[Conversation]:
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _CAPTION_PROMPT}]}
    for caption in example.captions:
        answer = {"role": "assistant", "content": [{"type": "text", "text": caption}]}
        yield Conversation([question, answer], [1], images=[example.image])


class RetrievalTask:
    def __init__(self, args: VisionArguments, processor: Any) -> None:
        flags = ["chat_template", "train_on_prompt", "eval_generate", "prompt_column", "response_column"]
        refuse_unused(args, flags, "in retrieval")
        self.processor = processor
        self.report: list[str] = []
        self._max_length = min(args.max_length or 0, processor.tokenizer.model_max_length)
        # SigLIP reads the last position, and was trained to attend to the padding before it.
        self._attends_to_padding = type(processor).__name__.startswith("Siglip")

    def records(self, example: Example, images: list[CheckedImage], counts: Tally) -> list[_Record]:
        if not isinstance(example, Caption):
            raise BadRow("retrieval needs an image and a caption. Name the caption's column with --text_column")
        (image,), tokenizer = images, self.processor.tokenizer
        records = []
        for caption in map(str.strip, example.captions):
            text = caption[: character_limit(self._max_length)]
            ids = tokenizer(text, truncation=True, max_length=self._max_length)["input_ids"]  # keeps the EOS
            # This call comes last, because a tokenizer is saved with the truncation of its last call.
            counts.truncated += len(tokenizer(text, verbose=False)["input_ids"]) > len(ids)
            records.append(_Record(image.digest, (ids, image.digest, content_digest(caption.encode())), [image.source]))
        return records

    def batch(self, texts: list[Any], images: list[list[Image.Image]]) -> dict[str, Any]:
        ids, image_ids, caption_ids = map(list, zip(*texts, strict=True))
        inputs = self.processor.tokenizer.pad(
            {"input_ids": ids},
            padding="max_length" if self._attends_to_padding else "longest",
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
        )
        if self._attends_to_padding:
            inputs["attention_mask"].fill_(1)
        pixels = self.processor.image_processor([image for (image,) in images], return_tensors="pt")
        return {**inputs, **pixels, "image_id": torch.tensor(image_ids), "caption_id": torch.tensor(caption_ids)}

    def example(self, texts: list[Any], images: list[list[Image.Image]]) -> str:
        return f"Example caption: {self.processor.tokenizer.decode(texts[0][0])!r}"


def content_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big") >> 1
