"""Finds a model's files, in a folder or at one commit on the Hub."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub.errors import EntryNotFoundError, OfflineModeIsEnabled
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .errors import UsageError
from .files import files_in, read_record, write_atomically

_TEKKEN = "MistralCommonBackend"  # what transformers makes of a tekken.json, once mistral-common is installed
PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
LICENCE_FILE = re.compile(
    r"[\w-]*(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)[\w.-]*(?<!\.py)(?<!\.json)(?<!\.jsonl)(?<!\.csv)"
    r"|(?i:licen[cs]e|notice)(\.md|\.txt)?"
)
# transformers takes one of these that fails to download for one that the model does not have.
_SMALL_FILE = re.compile(
    r"((generation_|adapter_|tokenizer_|\w*processor_)?config|special_tokens_map|added_tokens|tekken|tokenizer)\.json"
    r"|(vocab|merges|chat_template)\.\w+|additional_chat_templates/.+|[^/]+\.(model|tiktoken)|README\.md"
    rf"|{LICENCE_FILE.pattern}"
)
_CARD_HEADER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_USUAL_FILES = ["config.json", "tokenizer_config.json", "adapter_config.json", "tokenizer.json"]
_MISSING_PACKAGE = re.compile(r"(?:requires the (?=\w+ library)|optional dependencies: |`pip install (?=\w+`))(\w+)")


@dataclass(frozen=True)
class Source:
    """The folder or Hub repository that --`flag` names. A file that it lists is read, or else that is an error."""

    flag: str
    name: str
    revision: str | None
    cache_dir: str | None
    trust_remote_code: bool
    modified: float  # so that a cache tells a folder from what it held before

    def load(self, auto_class: Any) -> Any:
        for name in self.listing:
            if _SMALL_FILE.fullmatch(name):
                self.file(name)
        options = {"cache_dir": self.cache_dir, "revision": self.commit(), "trust_remote_code": self.trust_remote_code}
        try:
            loaded = auto_class.from_pretrained(self.name, **options)
            if type(loaded).__name__ == _TEKKEN:
                return self._tekken_as_usual(options)
            if type(getattr(loaded, "tokenizer", None)).__name__ == _TEKKEN:
                loaded.tokenizer = self._tekken_as_usual(options)
                loaded.chat_template = loaded.chat_template or loaded.tokenizer.chat_template
            return loaded
        except Exception as error:  # the libraries have no common base for theirs
            raise self.not_loaded(error) from error

    def _tekken_as_usual(self, options: dict[str, Any]) -> Any:
        """The same tokens from an ordinary tokenizer. That of mistral-common has no offsets and no Jinja template."""
        from transformers import AutoTokenizer
        from transformers.integrations.mistral import convert_tekken_tokenizer

        tekken = str(self.file("tekken.json"))
        if self.file("tokenizer.json"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, mistral_format=False, **options)
            tokenizer.chat_template = tokenizer.chat_template or convert_tekken_tokenizer(tekken).chat_template
        else:
            tokenizer = convert_tekken_tokenizer(tekken)
            tokenizer.add_bos_token, tokenizer.name_or_path = True, self.name
        return tokenizer

    def remote_class(self, reference: str) -> Any:
        """The class that an entry of a config's `auto_map` names, from this commit's code."""
        try:
            return get_class_from_dynamic_module(reference, self.name, cache_dir=self.cache_dir, revision=self.commit())
        except Exception as error:
            raise self.not_loaded(error) from error

    @cached_property
    def listing(self) -> list[str]:
        """The names of its files. Those of a commit are asked for once, and then kept in the cache."""
        if os.path.exists(self.name):
            return sorted(path.name for path in self._folder.glob("*") if path.is_file())
        kept = self._folder.parents[1] / f"files-{self._folder.name}.json"
        if names := read_record(kept).get("files"):
            return names
        try:
            names = huggingface_hub.HfApi().list_repo_files(self.name, revision=self._folder.name)
        except OfflineModeIsEnabled:
            return [path.relative_to(self._folder).as_posix() for path in files_in(self._folder)]
        except Exception as error:
            raise UsageError(
                f"The Hub did not list the files of {self}: {briefly(error)}\n"
                "Try again. If the cache holds the whole model, set HF_HUB_OFFLINE=1."
            ) from error
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            write_atomically(kept, json.dumps({"files": names}))
        return names

    def file(self, name: str, download: bool = True) -> Path | None:
        """None if it has no such file."""
        if (path := self._folder / name).is_file():
            return path
        if not download or name not in self.listing:
            return None
        try:
            return self._download(name, self._folder.name)
        except Exception as error:
            raise UsageError(f"{name} of {self} did not arrive from the Hub: {briefly(error)}\nTry again.") from error

    def json(self, name: str, download: bool = True) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        return read_record(path) if (path := self.file(name, download)) else {}

    def has_processor(self) -> bool:
        return any(map(self.file, PROCESSOR_FILES))

    def commit(self) -> str | None:
        """The commit that `revision` names now, or None for a folder."""
        if os.path.exists(self.name):
            if self.revision:
                raise UsageError(f"--model_revision has no effect on {self.name}, which is not on the Hub. Remove it.")
            return None
        return self._folder.name

    def licence(self) -> dict[str, Any]:
        """What its card's header says of the licence."""
        card = self.file("README.md")
        with contextlib.suppress(TypeError, ValueError, yaml.YAMLError):
            header = _CARD_HEADER.match(card.read_text("utf-8-sig", "replace")) if card else None
            values = dict(yaml.safe_load(header[1])) if header else {}
            return {key: value for key, value in values.items() if str(key).startswith("license")}
        return {}

    @cached_property
    def _folder(self) -> Path:
        """The cache has one for each commit, and also knows a branch's commit when the Hub cannot be reached."""
        if os.path.exists(self.name):
            return Path(self.name)
        absent = []
        for name in _USUAL_FILES:
            try:
                return self._download(name, self.revision).parent
            except EntryNotFoundError as error:
                absent.append(error)
            except Exception as error:
                raise self.not_loaded(error) from error
        raise self.not_loaded(absent[0])

    def _download(self, name: str, revision: str | None) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.name, name, revision=revision, cache_dir=self.cache_dir))

    def not_loaded(self, error: Exception) -> UsageError:
        if "trust_remote_code" in str(error):
            return UsageError(f"{self} comes with its own code. If you trust it, pass --trust_remote_code.")
        if package := _MISSING_PACKAGE.search(" ".join(str(error).split())):
            return UsageError(f"{self} needs {package[1].lower()}. Run `pip install {package[1].lower()}`.")
        where = "cannot be loaded" if Path(self.name).is_dir() else "is not a folder, and cannot be loaded from the Hub"
        reason = briefly(error)
        if "gated repo" in reason:
            reason += "\nOnce you have access, run `hf auth login`, or set HF_TOKEN."
        return UsageError(f"{self} {where}: {reason}")

    def __str__(self) -> str:
        return f"--{self.flag} {self.name}"


def briefly(error: Exception) -> str:
    """Cut short, since some of transformers' errors go on to list every model type."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
