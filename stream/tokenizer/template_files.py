"""Finds the chat templates of a run, wherever the model keeps them."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream.errors import SettingsError
from stream.settings import Settings
from stream.tokenizer.model_files import ModelFiles

if TYPE_CHECKING:
    from stream.tokenizer.tokenizer import Tokenizer

DEFAULT = "default"
TOOL_USE = "tool_use"


def read_templates(files: ModelFiles, settings: Settings) -> dict[str, str]:
    """The texts of the default template and of the one for records with tools, as far as they exist."""
    if settings.chat_template is not None:
        return {DEFAULT: _read(files, Path(settings.chat_template).expanduser(), "--chat-template ")}
    stored = _stored(files)
    return {name: stored[name] for name in (DEFAULT, TOOL_USE) if isinstance(stored.get(name), str)}


def template_fingerprint(tokenizer: "Tokenizer", settings: Settings) -> str | None:
    """A digest of the templates that the run would use, if it has any."""
    templates = read_templates(tokenizer.files, settings)
    return hashlib.sha256(json.dumps(templates).encode()).hexdigest() if templates else None


def _stored(files: ModelFiles) -> dict[str, Any]:
    if files.folder:
        extra = files.folder / "additional_chat_templates" / f"{TOOL_USE}.jinja"
        paths = {DEFAULT: files.folder / "chat_template.jinja", TOOL_USE: extra}
        if found := {name: _read(files, path) for name, path in paths.items() if path.exists()}:
            return found
    entry = files.config.get("chat_template") or files.read_json("chat_template.json").get("chat_template")
    if isinstance(entry, list):
        return {str(each.get("name")): each.get("template") for each in entry if isinstance(each, dict)}
    return entry if isinstance(entry, dict) else {DEFAULT: entry}


def _read(files: ModelFiles, path: Path, flag: str = "") -> str:
    if path in files.template_texts:
        return files.template_texts[path]
    try:
        return files.template_texts.setdefault(path, path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{flag}{path}: cannot read the template: {error}") from error
