"""Model-written chat templates, one for each way in which real ones treat turns, tool calls and thoughts."""

from typing import NamedTuple

from tiny_tokenizers import tiny_tokenizer

SPECIAL = ["<|u|>", "<|a|>", "<|s|>", "<|t|>", "<|end|>", "<|open|>", "<|reply|>", "<|/reply|>", "<|go|>", "<|done|>"]
ADDED = ["<think>", "</think>", "<call>", "</call>"]

_TOOLS = "{% if tools %}<|s|>{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_LAST_QUESTION = (
    "{% set ns = namespace(q=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.q = loop.index0 %}{% endif %}{% endfor %}"
)


class Style(NamedTuple):
    template: str
    answer_end: str
    call_end: str
    earlier_end: str | None = None  # of an answer that is not the last, if it differs

    def tokenizer(self):
        tokenizer = tiny_tokenizer(self.template)
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
        tokenizer.add_tokens(ADDED)
        return tokenizer


def _template(assistant, prompt, tool="<|t|>{{ m.content }}<|end|>", user="<|u|>{{ m.content }}<|end|>", start=_TOOLS):
    return (
        _LAST_QUESTION + start + "{% for m in messages %}"
        "{% if m.role == 'system' %}<|s|>{{ m.content }}"
        "{% elif m.role == 'user' %}" + user + "{% elif m.role == 'tool' %}" + tool + "{% else %}" + assistant
    ) + ("{% endif %}{% endfor %}" + prompt)


def _asked(prompt):
    return "{% if add_generation_prompt %}" + prompt + "{% endif %}"


_AFTER_THOUGHT = "{{ m.content.split('</think>')[-1] | trim }}"
STYLES = {
    "copies": Style(_template("<|a|>{{ m.content }}" + _CALLS + "<|end|>", _asked("<|a|>")), "<|end|>", "<|end|>"),
    "thoughts since the last question": Style(
        _template(
            "<|a|>{% if loop.index0 > ns.q %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"
            f"{_AFTER_THOUGHT}{_CALLS}<|end|>",
            _asked("<|a|>"),
        ),
        "<|end|>",
        "<|end|>",
    ),
    "prompt opens a thought that history lacks": Style(
        _template(f"<|a|>{_AFTER_THOUGHT}{_CALLS}</s>", _asked("<|a|><think>{{ '\n' }}"), user="<|u|>{{ m.content }}"),
        "</s>",
        "</s>",
    ),
    "prompt closes a thought": Style(
        _template(f"<|a|></think>{_AFTER_THOUGHT}{_CALLS}<|end|>", _asked("<|a|><think></think>")), "<|end|>", "<|end|>"
    ),
    "ended by the next role": Style(
        _template(
            "<|a|>{% if m.reasoning_content and loop.index0 > ns.q %}<think>{{ m.reasoning_content }}{% endif %}"
            f"</think>{_AFTER_THOUGHT}{_CALLS}",
            _asked("<|a|><think>"),
            tool="{% if loop.previtem.role != 'tool' %}<|t|>{% endif %}[{{ m.content }}]",
            user="<|u|>{{ m.content }}",
        ),
        "<|u|>",
        "<|t|>",
    ),
    "results inside the turn": Style(
        _template(
            "{% if loop.previtem.role != 'tool' %}<|a|>{% endif %}{% if m.tool_calls %}" + _CALLS + "<|t|>"
            "{% else %}{{ m.content | trim }}<|end|>{% endif %}",
            "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|a|>{% endif %}",
            tool="{% if loop.previtem.role == 'tool' %}<|t|>{% endif %}{{ m.content }}<|go|>",
        ),
        "<|end|>",
        "<|t|>",
    ),
    "wrapped answers, and always a prompt": Style(
        _template(
            "<|open|><|a|>{% if m.tool_calls %}" + _CALLS + "{% else %}<|reply|>{{ m.content }}<|/reply|>{% endif %}"
            "<|end|>",
            "<|open|><|a|>",
            tool="<|open|><|t|>{{ m.content | tojson }}<|end|>",
            user="<|open|><|u|>{{ m.content }}<|end|>",
        ),
        "<|end|>",
        "<|end|>",
    ),
    "always a prompt, which history lacks": Style(
        _template(
            "<|open|><|a|><|reply|>{{ m.content }}" + _CALLS + "<|/reply|><|end|>", "<|open|><|a|><think></think>"
        ),
        "<|end|>",
        "<|end|>",
    ),
    "channels": Style(
        _template(
            "{% if m.thinking and loop.last %}<|open|>assistant<|reply|>aside<|s|>{{ m.thinking }}<|end|>{% endif %}"
            "<|open|>assistant{% if m.tool_calls %} uses " + _CALLS + "<|go|>{% else %}<|reply|>main<|s|>"
            "{{ m.content }}{{ '<|done|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}",
            _asked("<|open|>assistant"),
        ),
        "<|done|>",
        "<|go|>",
        earlier_end="<|end|>",
    ),
    "a turn of several messages": Style(
        _template(
            "{% if m.thinking %}<|a|><|open|>{{ m.thinking }}<|end|>{% endif %}"
            "{% if m.content %}<|a|><|reply|>{{ m.content }}<|end|>{% endif %}"
            "{% for c in m.tool_calls or [] %}<|a|><call>{{ c.function | tojson }}<|end|>{% endfor %}<|done|>",
            _asked("<|a|>"),
        ),
        "<|done|>",
        "<|done|>",
    ),
    "no prompt, and calls need ids": Style(
        _template(
            "{% for c in m.tool_calls or [] %}{% if (c.id or '') | length != 9 %}{{ raise_exception('id') }}{% endif %}"
            "{% endfor %}{% if m.tool_calls %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}</s>",
            "",
            tool="<|t|>{{ m.content }} for {{ m.tool_call_id }}<|go|>",
            user="[INST]{{ m.content }}[/INST]",
        ),
        "</s>",
        "</s>",
    ),
    "arguments as text, and no tools": Style(
        _template(
            "<|a|>{{ m.content }}{% for c in m.tool_calls or [] %}"
            "<call>{{ c.function.name + ' ' + c.function.arguments }}</call>{% endfor %}<|/reply|></s>",
            _asked("<|a|>"),
            start="",
        ),
        "</s>",
        "</s>",
    ),
    "default": Style("default", "</s>", "</s>"),
}
