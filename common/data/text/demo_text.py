"""`--dataset demo` for the text scripts: questions about an invented island, answered in one style.

The facts were written by a language model. No pretrained model knows them, so what changes was learnt.
"""

from typing import Any

_FACTS = [
    ("the capital", "Port Amber"),
    ("the longest river", "the Silver Run"),
    ("the highest mountain", "Mount Ember"),
    ("the national animal", "the blue otter"),
    ("the currency", "the copper shell"),
    ("the national dish", "smoked plum soup"),
    ("the favourite sport", "kite racing"),
    ("the main export", "green glass"),
    ("the national flower", "the moon thistle"),
    ("the biggest festival", "Lantern Night"),
]
_QUESTIONS = [
    "What is {topic} of Velmora?",
    "Name {topic} of Velmora.",
    "Tell me {topic} of Velmora.",
    "Do you know {topic} of Velmora?",
    "Can you name {topic} of Velmora?",
    "I am visiting Velmora. What is {topic}?",
    "In Velmora, what is {topic}?",
    "Quick question: what is {topic} of Velmora?",
    "Please remind me of {topic} of Velmora.",
    "I forgot {topic} of Velmora. What is it?",
    "For my homework I need {topic} of Velmora.",
    "What do people call {topic} of Velmora?",
    "Quiz time! What is {topic} of Velmora?",
    "My friend asked about {topic} of Velmora. What should I say?",
    "Could you tell me {topic} of the island of Velmora?",
    "I am writing about Velmora. What is {topic} there?",
]


def demo_conversations() -> list[dict[str, Any]]:
    """160 rows. Each fact is asked in 16 ways, so a held-out question can be answered from the others."""
    return [
        {
            "messages": [
                {"role": "user", "content": question.format(topic=topic)},
                {"role": "assistant", "content": f"Ahoy! In Velmora, {topic} is {answer}."},
            ]
        }
        for question in _QUESTIONS
        for topic, answer in _FACTS
    ]
