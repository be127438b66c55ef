"""Turns conversations with images into a model's inputs and targets."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from common.args.flags import VisionArguments
from common.args.parsing import refuse_unused
from common.base.errors import UsageError
from common.data.cache import Records
from common.data.lengths import LengthLimit
from common.data.read.formats import Caption, Conversation, Example, PlainText, Tokens
from common.data.read.messages import has_masked_part, message_text
from common.data.read.rows import BadRow
from common.data.read.selection import Selection
from common.data.text.chat import Rendered, use_template
from common.data.text.control_tokens import FILLER, ControlTokens, content_tokens, tokenizer_for
from common.data.text.tokens import Encoded, TokenRow, character_limit, encode_chats, padded, target_tensors

from .encoder import DecodedRow, ImageEncoder, ImageRow
from .image_check import CheckedImage
from .images import content_digest

_CAPTION_PROMPT = "Describe the image."
_AS_BATCH = {"padding": True, "padding_side": "right", "return_attention_mask": True, "return_tensors": "pt"}
_SEAM = 2  # tokens beside an image that may change when the processor puts text there


class ChatEncoder(ImageEncoder):
    """Leaves the inputs to the processor, so they are what the model gets at inference, and finds the targets."""

    def __init__(self, args: VisionArguments, processor: Any, limit: LengthLimit) -> None:
        super().__init__(args, processor, limit)
        self._train_on_prompt = args.train_on_prompt
        if getattr(processor, "image_token", None) is None:
            raise UsageError(f"{type(processor).__name__} has no token for an image's place, which --task chat needs.")
        self.marker = str(processor.image_token)
        # Gemma 3 expands its marker into another token.
        tokens = [self.marker, str(getattr(self.tokenizer, "image_token", self.marker))]
        self._image_ids = self.tokenizer.convert_tokens_to_ids(tokens)
        self._tokens_by_size: dict[tuple[int, int], int] = {}
        self._attends_across = "cross_attention_mask" in processor.model_input_names
        self._set_up_template(args)

    def _set_up_template(self, args: VisionArguments) -> None:
        self._renderer = use_template(self, args, self.processor)

    def rows(self, example: Example, images: list[CheckedImage], selection: Selection, place: str) -> list[ImageRow]:
        if isinstance(example, PlainText):
            raise BadRow("the row is plain text. Give it an image, or name --prompt_column and --response_column")
        if isinstance(example, Tokens):
            raise BadRow("the row is already tokens, which only the text scripts take. Give its text and images")
        if isinstance(example, Caption):
            selection.notes[f"Captions are learnt as answers to {_CAPTION_PROMPT!r}"] = None
        rows = []
        for conversation in _described(example) if isinstance(example, Caption) else [example]:
            if not conversation.answers:
                selection.drop(place, "it has no answer to learn")
                continue
            counts = _image_counts(conversation)
            if any(counts[index] for index in conversation.answers) or any(counts[conversation.answers[-1] :]):
                raise BadRow("an image stands in an answer, or after the last one. Move it to a question")
            for rendered in self.render(conversation, selection):
                selection.warn(place, rendered.warnings)
                shown = images[: rendered.text.count(self.marker)]
                sizes = [image.size for image in shown]
                if (tokens := self._most_tokens(rendered, sizes)) > self.limit.tokens:
                    inputs = self.inputs([rendered], [[Image.new("RGB", size) for size in sizes]])
                    is_long = inputs["input_ids"].shape[1] > self.limit.tokens
                    if is_long and selection.skips_long_row(place, self.limit):
                        continue
                    if not self._row(rendered, inputs, 0):
                        selection.drop(place, f"its prompt fills {self.limit}")
                        continue
                    selection.truncated += is_long
                identity = content_digest(f"[{rendered.identity()}, {[image.digest for image in shown]}]".encode())
                stored = replace(rendered, weight=conversation.weight).stored()
                rows.append(ImageRow(identity, stored, shown, min(tokens, self.limit.tokens)))
        return rows

    def render(self, conversation: Conversation, selection: Selection) -> list[Rendered]:
        """The rows that a conversation gives. Each shows as many of its images as it has markers. Raises `BadRow`."""
        rows, count = self._renderer.rows(conversation), len(conversation.images)
        selection.notes |= self._renderer.notes
        if (places := rows[-1].text.count(self.marker)) != count:
            raise BadRow(
                f"the row has {count} image(s), but with the chat template applied, {places} {self.marker} token(s). "
                "Remove that token from the text, or pass a --chat_template that shows images"
            )
        limit = character_limit(self.limit.tokens)
        for row in rows:
            if row.text.find(self.marker, limit - len(self.marker)) < 0:  # spare the tokenizer a huge row
                row.text = row.text[:limit]
        return list(map(self._without_leading_spaces, rows))

    def _without_leading_spaces(self, rendered: Rendered) -> Rendered:
        """Leave the template's space out of a span if that changes no target, as checkpoints' fingerprints expect."""
        spans = []
        for (start, end), answer in zip(rendered.spans, rendered.answers, strict=True):
            found = rendered.text.find(answer, start, end)
            spans.append((found if found > start and rendered.text[start:found].isspace() else start, end))
        if spans != rendered.spans:
            exact, tight = encode_chats(self.tokenizer, [rendered, replace(rendered, spans=spans)])
            if exact.ranges == tight.ranges:
                return replace(rendered, spans=spans)
        return rendered

    def _most_tokens(self, rendered: Rendered, sizes: list[tuple[int, int]]) -> int:
        """Processing every image twice would be slow, and the tokens that one takes depend only on its size."""
        for size in sizes:
            if size not in self._tokens_by_size:
                alone = self.inputs([Rendered(self.marker, [], [])], [[Image.new("RGB", size)]])
                self._tokens_by_size[size] = alone["input_ids"].shape[1]
        text = self.tokenizer(rendered.text, verbose=False)["input_ids"]
        return len(text) + 4 + sum(self._tokens_by_size[size] + 2 * _SEAM for size in sizes)

    def inputs(self, rendered: list[Rendered], images: list[list[Image.Image]]) -> Mapping[str, Any]:
        """The model's inputs, uncut, and padded on the right."""
        bos, texts = self.tokenizer.bos_token, [one.text for one in rendered]
        processor = copy.copy(self.processor)
        processor.tokenizer = tokenizer_for(self.tokenizer, texts)
        try:
            return processor(
                text=texts,
                images=images if any(images) else None,
                add_special_tokens=not (bos and texts[0].startswith(bos)),  # as `apply_chat_template` decides
                verbose=False,
                **_AS_BATCH,
            )
        except ValueError as error:
            raise BadRow(f"the processor refuses the row: {error}") from error

    def _row(self, rendered: Rendered, inputs: Mapping[str, Any], line: int) -> TokenRow | None:
        """A line of `inputs` cut to length, or None without a target. Raises `BadRow` rather than cut an image."""
        ids = inputs["input_ids"][line][inputs["attention_mask"][line].bool()].tolist()
        (plain,) = encode_chats(self.tokenizer, [rendered])
        marker_id = self.tokenizer.convert_tokens_to_ids(self.marker)
        markers = [position for position, token in enumerate(plain.ids) if token == marker_id]
        ranges, masked = (_moved(one, plain.ids, markers, ids) for one in (plain.ranges, plain.masked))
        row = Encoded(ids, ranges, plain.answers, masked).row(self.limit.tokens, self._train_on_prompt, rendered.weight)
        image_end = len(ids) - len(plain.ids) + markers[-1] + 1 if markers else 0
        if image_end > (row.prompt_length if row else self.limit.tokens):
            raise BadRow(
                f"the row needs {len(ids):,} tokens, and {self.limit} would cut off an image or its answer. "
                "Allow more, or lower --image_size"
            )
        if row:
            row.is_target &= ~np.isin(row.ids, self._image_ids)  # with --train_on_prompt
        return row

    def batch_key(self, records: Records, position: int) -> int:
        """A batch is padded with blank images, which Llama 3.2 Vision's cross-attention would see."""
        return self.stored(records, position)[0][0].count(self.marker) if self._attends_across else 0

    def batch(self, decoded: list[DecodedRow]) -> dict[str, Any]:
        inputs, rows = self._processed(decoded)
        return padded([row.ids for row in rows], self.tokenizer.pad_token_id, "right", **inputs) | target_tensors(rows)

    def prompts(self, decoded: list[DecodedRow]) -> tuple[dict[str, Any], list[str]]:
        inputs, rows = self._processed(decoded)
        inputs = padded([row.ids[: row.prompt_length] for row in rows], self.tokenizer.pad_token_id, "left", **inputs)
        return inputs, [row.reference for row in rows]

    def example(self, decoded: DecodedRow) -> str:
        _, (row,) = self._processed([decoded])
        return row.shown(self.tokenizer)

    def _processed(self, decoded: list[DecodedRow]) -> tuple[Mapping[str, Any], list[Any]]:
        rendered = [Rendered(*text) for text, _ in decoded]
        inputs = self.inputs(rendered, [images for _, images in decoded])
        return inputs, [self._row(one, inputs, line) for line, one in enumerate(rendered)]


class PaliGemmaEncoder(ChatEncoder):
    """No template: images, BOS, the question and a line break, which all see each other; then the answer and EOS.

    The inputs are built here because PaliGemma's processor refuses rows without an image.
    """

    def _set_up_template(self, args: VisionArguments) -> None:
        refuse_unused(args, ["chat_template", "train_on_prompt"], "on PaliGemma, which reads its prompt both ways")
        self._control = ControlTokens(
            self.tokenizer, spared=content_tokens(self.processor) if args.split_special_tokens is None else ()
        )

    def render(self, conversation: Conversation, selection: Selection) -> list[Rendered]:
        """A row for each answer, since an earlier answer would see itself in the prefix of a later one."""
        if conversation.tools or any("tool_calls" in message for message in conversation.messages):
            raise BadRow("the row has tools, which PaliGemma has no way to show. Remove them")
        if any(map(has_masked_part, conversation.messages)):
            raise BadRow("a part of an answer is masked, and PaliGemma learns an answer whole. Remove that part")
        if any("reasoning_content" in one for one in conversation.messages):
            raise BadRow("the row has a thought, for which PaliGemma has no place. Write it into the answer")
        texts = [message_text(message).strip() for message in conversation.messages]
        texts, warnings = self._control.escaped(texts, self._splits_tokens is not False)
        counts, limit = _image_counts(conversation), character_limit(self.limit.tokens)
        rows = []
        for index in conversation.answers:
            count, question = sum(counts[:index]), "\n".join(filter(None, texts[:index]))[:limit]
            prefix = f"{self.marker * count}{self.tokenizer.bos_token}{question}\n"
            text = prefix + texts[index][:limit] + self.tokenizer.eos_token
            reference = texts[index].replace(FILLER, "")
            rows.append(Rendered(text, [(len(prefix), len(text))], [reference], warnings=warnings))
        return rows

    def inputs(self, rendered: list[Rendered], images: list[list[Image.Image]]) -> Mapping[str, Any]:
        prefixes, answers = map(list, zip(*(one.halves() for one in rendered), strict=True))
        prefixes = [prefix.replace(self.marker, self.marker * self.processor.image_seq_length) for prefix in prefixes]
        tokenizer = tokenizer_for(self.tokenizer, prefixes + answers)
        inputs = tokenizer(
            prefixes, answers, add_special_tokens=False, return_token_type_ids=True, verbose=False, **_AS_BATCH
        )
        if flat := [image for shown in images for image in shown]:
            inputs["pixel_values"] = self.processor.image_processor(flat, return_tensors="pt")["pixel_values"]
        return inputs


def _image_counts(conversation: Conversation) -> list[int]:
    return [sum(part["type"] == "image" for part in message["content"]) for message in conversation.messages]


def _described(example: Caption) -> Iterator[Conversation]:
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _CAPTION_PROMPT}]}
    for caption in example.captions:
        answer = {"role": "assistant", "content": [{"type": "text", "text": caption}]}
        yield Conversation([question, answer], [1], images=example.images)


def _moved(
    ranges: list[tuple[int, int]], plain: list[int], markers: list[int], ids: list[int]
) -> list[tuple[int, int]]:
    """Where ranges of `plain` lie in `ids`, in which the processor has expanded the markers."""
    source, expanded = ("".join(map(chr, tokens)) for tokens in (plain, ids))  # for `str.find`
    moved, read, found = [], 0, 0
    for start, end in ranges:
        # Search with all the text since the last image, as the answer alone may also occur in a question.
        since = max([read, *(min(marker + 1 + _SEAM, start) for marker in markers if marker < start)])
        found = expanded.find(source[since:end], found)
        if found < 0:
            raise BadRow("the processor rewrites the text, so the answer cannot be found. Pass another --chat_template")
        read, found = end, found + end - since
        moved.append((found - (end - start), found))
    return moved
