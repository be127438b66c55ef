"""Chat with a model in the terminal. One without a chat template continues each line that you type.

python -m common.chat outputs/mine
"""

import argparse
import contextlib
import functools
from typing import Any

from transformers import pipeline

from common.base.console import say


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="folder or Hub id")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--trust_remote_code", action="store_true")
    args = parser.parse_args(argv)
    try:
        # What does not fit on the GPU stays in RAM.
        loaded = pipeline("text-generation", args.model, device_map="auto", trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        parser.error(f"{args.model} cannot be loaded: {error}")
    write = functools.partial(loaded, do_sample=False, max_new_tokens=args.max_new_tokens)
    messages: list[dict[str, Any]] = []
    say("The model sees the whole conversation, and an empty line starts a new one. Ctrl-C ends the chat.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            text = input("> ")
            if not text:
                messages = []
                continue
            if loaded.tokenizer.chat_template:
                messages = write([*messages, {"role": "user", "content": text}])[0]["generated_text"]
                reply = messages[-1]["content"]
            else:  # training ends such a prompt with a line break
                reply = write(f"{text}\n", return_full_text=False)[0]["generated_text"]
            for line in reply.split("\n"):
                say(line)


if __name__ == "__main__":
    main()
