"""Keeps a row's text from turning into control tokens, such as the `</s>` of HTML into EOS.

A filler goes into each control token of the row before the template adds its own. The tokenizer then fails to
recognise the token, and a copy of it removes the filler before it splits the text.
"""

import copy
import functools
import re
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, normalizers

THOUGHT_START = r"<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|START_THINKING\|>"
THOUGHT_END = r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|END_THINKING\|>"
FILLER = "zq7filler7qz"  # letters and digits pass unchanged through a template's filters
_AS_TEXT = "hold control tokens, which are read as plain text (--split_special_tokens false keeps them as tokens)"
AS_TOKENS = "hold control tokens, which are kept as tokens (--split_special_tokens reads them as plain text)"
# Words in the name of a token that may mark a turn, a document or a medium, even if this template does not use it.
_STRUCTURAL = re.compile(
    r"\bim_|turn|header|message|channel|inst|sys|user|human|assistant|bot|model|developer|tool|call|observation|python"
    r"|text|sentence|[be]o[adimstv](?![a-z])|^\W*(s|start|begin|end|return)\W*$|pad|reserved|unused|special"
    r"|image|img|vision|video|audio|patch|tile|row_\d|media",
    re.IGNORECASE,
)
_STRUCK_OUT = re.compile(r"<s>[^\n\[<]*</s>")  # HTML


def any_of(texts: Collection[str]) -> str:
    """A pattern that matches the longest of `texts`, apart from an empty one."""
    return "|".join(re.escape(text) for text in sorted(texts, key=lambda text: (-len(text), text)) if text) or "(?!)"


class ControlTokens:
    """The special tokens but those `spared`, and `turn_tokens`, which open or end the template's turns."""

    def __init__(self, tokenizer: Any, turn_tokens: Collection[str] = (), spared: Collection[str] = ()) -> None:
        special = _special_tokens(tokenizer).difference(spared)
        tokens = {token for token in special.union(turn_tokens) if len(token.strip()) > 1}
        tokens -= set(tokenizer.init_kwargs.get("kept_in_rows", ())) - set(turn_tokens)  # those of --add_tokens
        thought_tags = set(filter(re.compile(f"{THOUGHT_START}|{THOUGHT_END}").fullmatch, tokens))
        self._in_answers = re.compile(any_of(tokens - thought_tags))
        self.pattern = re.compile(any_of(tokens - (thought_tags - special)))

    def is_rendered(self, text: str, is_document: bool) -> bool:
        """Whether a control token opens or ends the text, or has a document's line to itself, as programs put them."""
        text = text.strip()
        text = text if _STRUCK_OUT.fullmatch(text) else _STRUCK_OUT.sub("text", text)
        token = f"(?:{self._in_answers.pattern})"
        own_line = f"|^{token}$" * is_document  # in an answer, that is more likely code
        return re.search(rf"\A(?!</s> ){token}|{token}\Z{own_line}", text, re.MULTILINE) is not None

    def opens_answer(self, prompt: str) -> bool:
        """Whether a prompt is rendered up to its answer: it ends in a control token, or in one and a role."""
        token = f"(?:{self._in_answers.pattern})"
        return bool(re.match(token, prompt) and re.search(rf"(?<=.){token}(\w+\s)?\s*\Z", prompt[-200:], re.DOTALL))

    def escaped(self, value: Any, splits: bool, in_answer: bool = False) -> tuple[Any, list[str]]:
        """Messages, tools or texts, with the filler in each control token if it `splits` them; and any warning."""
        if (as_text := self._as_text(value, in_answer)) == value:
            return value, []
        return (as_text, [_AS_TEXT]) if splits else (value, [AS_TOKENS])

    def _as_text(self, value: Any, in_answer: bool = False) -> Any:
        if isinstance(value, str):
            pattern = self._in_answers if in_answer else self.pattern
            return pattern.sub(lambda token: token[0][0] + FILLER + token[0][1:], value)
        if isinstance(value, dict):
            in_answer = in_answer or value.get("role") == "assistant"
            return {self._as_text(key): self._as_text(item, in_answer) for key, item in value.items()}
        return [self._as_text(item, in_answer) for item in value] if isinstance(value, list) else value


def content_tokens(owner: Any) -> set[str]:
    """The special tokens of a tokenizer or processor that mark no turn and no image, such as those around a box."""
    tokenizer = getattr(owner, "tokenizer", owner)
    named = [*tokenizer.special_tokens_map.values(), *vars(owner).values()]
    in_use = " ".join([str(getattr(owner, "chat_template", "")), *(one for one in named if isinstance(one, str))])
    marks = re.compile(f"{_STRUCTURAL.pattern}|{THOUGHT_START}|{THOUGHT_END}", re.IGNORECASE)
    return {token for token in _special_tokens(tokenizer) if not marks.search(token) and token not in in_use}


def _special_tokens(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


def tokenizer_for(tokenizer: Any, texts: list[str]) -> Any:
    """A fast tokenizer that can read `texts`, which may hold the filler."""
    return _removing_filler(tokenizer, len(tokenizer)) if any(FILLER in text for text in texts) else tokenizer


@functools.lru_cache(maxsize=1)
def _removing_filler(tokenizer: Any, size: int) -> Any:
    tokenizer = copy.deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized and (token.special or token.content[0] in "<["):
            # Tokens that are looked for in the normalised text would be recognised once the filler is gone.
            options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            backend.add_tokens([AddedToken(token.content, normalized=False, **options)])
    steps = [normalizers.Replace(FILLER, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer
