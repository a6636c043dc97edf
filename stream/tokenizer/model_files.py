"""Finds a tokenizer's definition and the config files beside it."""

import codecs
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stream.errors import SettingsError
from stream.tokenizer.other_formats import conversion_for


@dataclass(frozen=True)
class ModelFiles:
    """A tokenizer as stored. `definition` is the text of its tokenizer.json."""

    name: str
    definition: bytes
    folder: Path | None = None
    # What tokenizer_config.json holds, or the same facts from a transformers tokenizer.
    config: dict[str, Any] = field(default_factory=dict)
    # The template files that the run has read. One may be a pipe, or be edited before workers start.
    template_texts: dict[Path, str] = field(default_factory=dict, compare=False)

    def read_json(self, name: str) -> dict[str, Any]:
        """A config file of the model's folder; empty where there is none."""
        return _read_json(self.folder / name) if self.folder else {}

    def special_tokens_config(self) -> dict[str, Any]:
        """The config, with all that transformers merges into it about special tokens."""
        config = dict(self.config)
        if "added_tokens_decoder" not in config:
            config |= self.read_json("special_tokens_map.json")
        if isinstance(extra := config.get("extra_special_tokens"), dict):
            config |= extra
        return config

    def named_tokens(self) -> dict[str, str]:
        """The special tokens by role, such as `eos_token`."""
        named = {role: token for role, token in self.special_tokens_config().items() if role.endswith("_token")}
        texts = {role: token.get("content") if isinstance(token, dict) else token for role, token in named.items()}
        return {role: text for role, text in texts.items() if isinstance(text, str)}


def find_model_files(tokenizer: Any) -> ModelFiles:
    """Resolve the `tokenizer` option."""
    if isinstance(tokenizer, ModelFiles):  # Another process has resolved it.
        return tokenizer
    if not isinstance(tokenizer, str):
        return _from_object(tokenizer)
    if tokenizer == "bytes":
        return ModelFiles("bytes", _bytes_definition(), config={"eos_token": "<|endoftext|>"})
    path = Path(os.path.expanduser(tokenizer))
    if not os.path.exists(path):
        if tokenizer.startswith((".", "/", "~")) or tokenizer.endswith(".json"):
            raise SettingsError(f"--tokenizer {tokenizer}: no such file or folder")
        from stream.tokenizer.hub import hub_folder

        path = hub_folder(tokenizer)
    file = path / "tokenizer.json" if path.is_dir() else path
    names = [] if path.is_dir() and file.exists() else os.listdir(path) if path.is_dir() else [path.name]
    if conversion := conversion_for(names, str(file.parent)):
        beside = file.with_name("tokenizer.json").exists() and "name the folder, which has a tokenizer.json"
        raise SettingsError(f"--tokenizer {tokenizer}: {beside or conversion}")
    try:
        definition = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise SettingsError(f"--tokenizer {tokenizer}: cannot read it as a tokenizer.json: {error}") from error
    if b"\r" in definition:  # A tokenizer's fingerprint does not depend on its line endings.
        definition = definition.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return ModelFiles(tokenizer, definition, file.parent, _read_json(file.parent / "tokenizer_config.json"))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"{path}: cannot read it as a JSON object: {error}") from error


def _from_object(tokenizer: Any) -> ModelFiles:
    """Copy a `tokenizers` or transformers tokenizer by serializing it, which leaves the caller's unchanged."""
    name = type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if name == "CompiledTokenizer":
        return ModelFiles(name, tokenizer.__reduce__()[1][0])
    if not hasattr(backend, "to_str"):
        raise SettingsError(f"--tokenizer: expected a name, a path, or a tokenizers or transformers object, not {name}")
    config = dict(getattr(tokenizer, "special_tokens_map", {}), chat_template=getattr(tokenizer, "chat_template", None))
    return ModelFiles(getattr(tokenizer, "name_or_path", "") or name, backend.to_str().encode(), config=config)


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def _bytes_definition() -> bytes:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {char: byte for byte, char in enumerate(byte_alphabet())}, "merges": []},
    }
    return json.dumps(definition).encode()
