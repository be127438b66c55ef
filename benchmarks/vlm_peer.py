"""One run of transformers' Trainer on image/question/answer rows, for SmolVLM and Idefics3."""

from typing import Any

import torch
import transformers
from PIL import Image

from .meter import Meter, peer_parser, trainer_settings
from .rows import IGNORED, _Row, read_jsonl


class Collator:
    """Prepares a batch with the answers as targets, and counts its tokens."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokens = 0

    def __call__(self, rows: list[_Row]) -> Any:
        texts, answer_lengths = [], []
        for row in rows:
            turns = [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]},
                {"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]},
            ]
            prompt = self.processor.apply_chat_template(turns[:1], add_generation_prompt=True)
            texts.append(self.processor.apply_chat_template(turns).rstrip("\n"))  # ends with the end-of-turn token
            answer_lengths.append(len(self.processor.tokenizer.tokenize(texts[-1][len(prompt) :])))
        images = [[Image.open(row["image"]).convert("RGB")] for row in rows]
        batch = self.processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
        for index, (end, length) in enumerate(zip(batch["attention_mask"].sum(1), answer_lengths, strict=True)):
            batch["labels"][index, end - length : end] = batch["input_ids"][index, end - length : end]
        self.tokens += int(batch["attention_mask"].sum())
        return batch


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("--image_size", type=int, required=True)
    args = parser.parse_args()
    transformers.set_seed(args.seed)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        args.model_name_or_path, dtype=torch.float32, attn_implementation=args.attn_implementation
    )
    processor = transformers.AutoProcessor.from_pretrained(args.model_name_or_path)
    processor.tokenizer.padding_side = "right"
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": args.image_size}
    processor.image_seq_len = (
        args.image_size // model.config.vision_config.patch_size // model.config.scale_factor
    ) ** 2
    collator, meter = Collator(processor), Meter({})
    settings = transformers.TrainingArguments(**trainer_settings(args), remove_unused_columns=False)
    transformers.Trainer(model, settings, collator, read_jsonl(args.dataset), callbacks=[meter]).train()
    meter.write(args.output_dir, collator.tokens)


if __name__ == "__main__":
    main()
