"""How many of its base's right answers to general questions a chat model keeps. The questions are model-written.

    python -m benchmarks.general_answers HuggingFaceTB/SmolLM2-135M-Instruct outputs/demo

An answer is greedy, and right if its first 48 tokens hold the expected word.
"""

import argparse
import re
from typing import Any

import transformers

QUESTIONS = {
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "Which city is the capital of Germany?": "Berlin",
    "What is the largest planet in the solar system?": "Jupiter",
    "Which planet is known as the Red Planet?": "Mars",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Leonardo|Vinci",
    "Who was the first president of the United States?": "Washington",
    "Who developed the theory of relativity?": "Einstein",
    "What is the chemical formula of water?": "H2O",
    "What is the chemical symbol for gold?": "Au",
    "What gas do plants take in for photosynthesis?": "carbon dioxide|CO2",
    "What is the largest ocean on Earth?": "Pacific",
    "What is the highest mountain in the world?": "Everest",
    "What is the longest river in Africa?": "Nile",
    "What is the currency of Japan?": "yen",
    "What language is spoken in Brazil?": "Portuguese",
    "In which country is the Eiffel Tower?": "France",
    "On which continent is Kenya?": "Africa",
    "In which year did the Second World War end?": "1945",
    "How many days are there in a week?": "7|seven",
    "How many months are in a year?": "12|twelve",
    "How many sides does a triangle have?": "3|three",
    "What is 2 + 2?": "4|four",
    "What colour is the sky on a clear day?": "blue",
    "What is the opposite of hot?": "cold",
    "Which organ pumps blood through the body?": "heart",
    "What do bees make?": "honey",
    "Translate 'thank you' into French.": "merci",
    "Write a Python function that adds two numbers.": "def",
    "Name the star at the centre of our solar system.": "sun",
    "Hello!": "help|assist|hello|hi",
}


def answers(name: str) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    rows = model.generate(**inputs, do_sample=False, max_new_tokens=48)[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(rows, skip_special_tokens=True)


def is_right(answer: str, expected: str) -> bool:
    return bool(re.search(rf"\b({expected})\b", answer, re.IGNORECASE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    known = list(map(is_right, answers(args.base), QUESTIONS.values()))
    for name in args.models:
        kept = 0
        for (question, expected), was_right, answer in zip(QUESTIONS.items(), known, answers(name), strict=True):
            if was_right:
                kept += is_right(answer, expected)
                print(f"{'kept' if is_right(answer, expected) else 'LOST'}  {question}  {answer[:80]!r}")
        print(f"{name} keeps {kept} of the {sum(known)} that its base answers rightly, of {len(known)}")


if __name__ == "__main__":
    main()
