"""An export's config, tokenizer, processor and licence files: the base's own, with only what the run has changed.

`save_pretrained` would write them in this version's format, which older versions and converters misread. So it only
serves to find the changes: what differs between saving the run's objects and saving freshly loaded ones.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

from common.base.files import files_in
from common.base.hub import LICENCE_FILE, PROCESSOR_FILES, Source

_Json = dict[str, Any]
_TOKENIZER = ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER += ["tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "chat_template.json"]
_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_NO_CHANGE = {"_name_or_path", "transformers_version", "_from_model_config", "dtype"}  # see `with_dtype`
_NO_CHANGE |= {"truncation", "padding"}  # a tokenizer keeps those of its last call


def config_files(model: Any, class_name: str, source: Source) -> dict[str, bytes]:
    files = _read(source, ["config.json", "generation_config.json"])
    before, after = (json.loads(one.to_json_string(use_diff=False)) for one in (source.load(AutoConfig), model.config))
    _apply(files, "config.json", before, after | {"architectures": [class_name]})
    if model.can_generate():
        try:
            before = GenerationConfig.from_dict(json.loads(files["generation_config.json"])).to_diff_dict()
        except (KeyError, ValueError):  # transformers has derived it from the config
            files["generation_config.json"], before = b"{}", {}
        _apply(files, "generation_config.json", before, before | model.generation_config.to_diff_dict())
    return _without_paths(files)


def licence_files(source: Source) -> dict[str, bytes]:
    return _read(source, filter(LICENCE_FILE.fullmatch, source.listing))


def processor_files(processor: Any, model: Source, source: Source) -> dict[str, bytes]:
    """`source` is the tokenizer's. A run on text alone has no more, so a multimodal base's other files are copied."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer.name_or_path != source.name:  # a fork has made its own
        return _without_paths(_saved(processor))
    owner = source if processor is not tokenizer and source.has_processor() else model
    fresh = source.load(AutoTokenizer) if processor is tokenizer else owner.load(AutoProcessor)
    if processor is not tokenizer and owner != source:
        fresh.tokenizer, fresh.chat_template = source.load(AutoTokenizer), None
    before, after = _saved(fresh), _saved(processor)
    files = _read(source, {*_TOKENIZER, *tokenizer.vocab_files_names.values(), *before} - {*PROCESSOR_FILES})
    files |= _read(owner, PROCESSOR_FILES)

    if processor.chat_template != fresh.chat_template:  # the old one may be in any of these
        files = {name: content for name, content in files.items() if "chat_template" not in name}
        files |= {name: content for name, content in after.items() if "chat_template" in name}
        for name in ("tokenizer_config.json", "processor_config.json"):
            _apply(files, name, {"chat_template": None}, {})
    for name in [name for name in after if after[name] != before.get(name) and "chat_template" not in name]:
        if name == "processor_config.json":
            _apply_to_processor(files, json.loads(before[name]), json.loads(after[name]))
        elif name.endswith(".json") and name in files and name in before:
            _apply(files, name, json.loads(before[name]), json.loads(after[name]))
        elif name != "tokenizer.json" or len(tokenizer) != len(getattr(fresh, "tokenizer", fresh)):
            files[name] = after[name]
    _list_added_tokens(files, getattr(fresh, "tokenizer", fresh), tokenizer)
    return _without_paths(files)


def with_dtype(config: bytes, dtype: str) -> bytes:
    """Under the keys that the config has: version 4 of transformers wrote `torch_dtype`."""
    pattern = rb'("(?:torch_)?dtype"\s*:\s*)"b?float\d+"'
    files = {"config": re.sub(pattern, rb'\1"' + dtype.encode() + b'"', config)}
    stated = json.loads(files["config"])
    _apply(files, "config", {"torch_dtype": stated.get("dtype") or "float32"}, {"torch_dtype": dtype})
    return files["config"]


def _apply_to_processor(files: dict[str, bytes], before: _Json, after: _Json) -> None:
    """Version 4 keeps the settings for images and videos in files of their own."""
    own = json.loads(files.get("processor_config.json", b"{}"))
    for part, name in _PARTS.items():
        if name in files and part in after:
            _apply(files, name, before[part], after[part])
            if part not in own:
                del before[part], after[part]
    _apply(files, "processor_config.json", before, after)


def _list_added_tokens(files: dict[str, bytes], before: Any, after: Any) -> None:
    """Slow tokenizers and GGUF's converter look for them outside tokenizer.json."""
    old, new = (
        {str(id_): token.__getstate__() for id_, token in one.added_tokens_decoder.items()} for one in (before, after)
    )
    if "added_tokens.json" in files:
        _apply(files, "added_tokens.json", before.get_added_vocab(), after.get_added_vocab())
    if new != old:  # with this key, transformers no longer reads special_tokens_map.json
        own = json.loads(files.get("tokenizer_config.json", b"{}"))
        special = json.loads(files.get("special_tokens_map.json", b"{}")) | after.special_tokens_map
        lacking = {key: token for key, token in special.items() if key not in own and "added_tokens_decoder" not in own}
        _apply(files, "tokenizer_config.json", {}, lacking | {"added_tokens_decoder": new})


def _apply(files: dict[str, bytes], name: str, before: _Json, after: _Json) -> None:
    """Make in a file the changes from `before` to `after`. Without any, it stays as it is, byte for byte."""
    own = json.loads(files.get(name, b"{}"))
    if (changed := _changed(own, before, after)) != own:
        files[name] = _dumped(changed)


def _changed(own: _Json, before: _Json, after: _Json) -> _Json:
    result = {key: value for key, value in own.items() if key in after or key not in before or key in _NO_CHANGE}
    for key, value in after.items():
        if key in _NO_CHANGE or (key in before and before[key] == value):
            continue
        if not (key.endswith(("_config", "_processor")) and isinstance(value, dict) and before.get(key)):
            result[key] = value
        elif own.get(key):
            result[key] = _changed(own[key], before[key], value)
        else:  # an older format has this part's settings at the top
            result = _changed(result, before[key], value)
    return result


def _without_paths(files: dict[str, bytes]) -> dict[str, bytes]:
    """Version 4 recorded where it had loaded each file from."""

    def is_path(key: str, value: Any) -> bool:
        is_place = key.endswith(("name_or_path", "_file", "cache_dir")) and isinstance(value, str)
        return is_place and (os.path.exists(value) or not re.fullmatch(r"(\w[\w.-]*(/[\w.-]+)?)?", value))

    for name in [name for name in files if name.endswith("config.json")]:
        clean = json.loads(files[name], object_pairs_hook=lambda pairs: dict(p for p in pairs if not is_path(*p)))
        if clean != json.loads(files[name]):
            files[name] = _dumped(clean)
    return files


def _read(source: Source, names: Any) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in sorted(names) if (path := source.file(name))}


def _saved(processor: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files_in(Path(folder))}


def _dumped(content: _Json) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
