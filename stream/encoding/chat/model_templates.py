"""The chat templates of a run, and the choice among them for each conversation."""

import json
import logging
import re
from typing import Any

import msgspec

from stream.encoding.chat import reasoning
from stream.encoding.chat.jinja.template import Template
from stream.encoding.chat.markers import MARKER
from stream.encoding.chat.renderer import Renderer, Rendering
from stream.encoding.outcomes import cached
from stream.errors import BadRecord, SettingsError, printable, unless_ignored, worded
from stream.model.records import Chat, Message
from stream.parsing.token_finder import TokenFinder
from stream.settings import Settings
from stream.tokenizer.template_files import DEFAULT, TOOL_USE, read_templates
from stream.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("stream")

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CACHED_RENDERERS = 32
# Markers like `<|user|>` are always meant to be tokens. `[INST]` and `<tool_call>` are ordinary text in some models.
_CONTROL_MARKER = re.compile(r"<[|｜][^<>\s]+>")


class ModelTemplates:
    """Raises SettingsError if not even a plain conversation could be packed."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._settings = settings
        self.added = TokenFinder(token.content for token in tokenizer.added_tokens)
        variables = _template_variables(tokenizer, settings)
        self._eos = str(variables.get("eos_token") or "") if settings.parse_special else ""
        self._templates = _load_templates(tokenizer, settings, variables)
        self._cached_renderer = cached(self._new_renderer, _CACHED_RENDERERS)
        try:
            renderer = self._cached_renderer(next(iter(self._templates)), "null")
        except BadRecord as error:
            advice = "; --train-on all needs no mask" * (error.reason == "mask-unclear")
            cause = error.detail.rpartition("; ")[0] or error.detail  # The rest is advice about one record.
            raise SettingsError(f"cannot mask a plain conversation: {cause}{advice}") from None
        if settings.chat_template is not None:
            self._warn_of_markers(renderer)

    def adapted(self, chat: Chat) -> Chat:
        """`chat` as it is to be rendered. Its `prompt_turns` are all that `train_on` leaves untrained."""
        chat = self._renderer(chat).adapted(chat)
        return training_last(chat) if self._settings.train_on == "last" else chat

    def needs_one_rendering(self, chat: Chat) -> bool:
        """A bad record needs none."""
        try:
            return self._renderer(chat).needs_one_rendering(chat)
        except BadRecord:
            return True

    def render(self, chat: Chat) -> list[Rendering]:
        renderings = self._renderer(chat).render(chat)
        if self._eos and any(self._eos * 2 in each.text for each in renderings):
            messages = [_without_ending(message, self._eos) for message in chat.messages]
            return self._renderer(chat).render(msgspec.structs.replace(chat, messages=messages))
        return renderings

    def _renderer(self, chat: Chat) -> Renderer:
        name = TOOL_USE if chat.tools and TOOL_USE in self._templates else DEFAULT
        return self._cached_renderer(name, json.dumps(chat.variables) if chat.variables else "null")

    def _new_renderer(self, name: str, encoded: str) -> Renderer:
        """A record's variables may change how the template frames a turn, so each set of them has a renderer."""
        if name not in self._templates:
            raise BadRecord("template-error", "the model's only chat template is for tool use; pass a --chat-template")
        template, settings, variables = self._templates[name], self._settings, json.loads(encoded)
        # A model that has no thinking mode is served without one, whatever a request asks for.
        given = {name for name, value in (variables or {}).items() if value not in ("", [], {})}
        for unread in sorted(given - template.names - reasoning.SWITCHES.keys()):
            detail = f"the chat template never reads the record's variable {unread!r}; {unless_ignored(unread)}"
            raise BadRecord("variable-unread", detail)
        masks, splits = settings.train_on != "all", settings.split_turns is not False
        return Renderer(template, variables, masks=masks, splits=splits, needs_tools=name == TOOL_USE)

    def _warn_of_markers(self, renderer: Renderer) -> None:
        """A model's own template is served with its tokenizer as it is, but another may not belong to this one."""
        terminator = renderer.server.terminator if renderer.server else ""
        try:
            [rendering] = renderer.render(Chat([{"role": role, "content": "."} for role in ("user", "assistant")]))
        except BadRecord:
            return
        markers = _CONTROL_MARKER.findall(self.added.removed_from(rendering.text))
        if re.fullmatch(f"{MARKER}+", terminator) and self.added.removed_from(terminator) == terminator:
            markers.insert(0, terminator)
        if markers:
            listed = ", ".join(list(dict.fromkeys(markers))[:4])
            warning = f"--chat-template has markers that are not tokens, and are trained spelled out: {listed}"
            advice = "use the template's own tokenizer, or add them to this one"
            log.warning("%s", printable(worded(f"{warning}; {advice}")))


def training_last(chat: Chat) -> Chat:
    answers = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    return msgspec.structs.replace(chat, prompt_turns=max([chat.prompt_turns, *answers]))


def _without_ending(message: Message, eos: str) -> Message:
    content = message.get("content")
    is_ended = isinstance(content, str) and content.rstrip().endswith(eos)
    return message | {"content": str(content).rstrip().removesuffix(eos)} if is_ended else message


def _load_templates(tokenizer: Tokenizer, settings: Settings, variables: dict[str, Any]) -> dict[str, Template]:
    sources = read_templates(tokenizer.files, settings)
    if not sources:
        raise SettingsError(f"{tokenizer.files.name} has no chat template; name one with --chat-template")
    templates = {name: Template(source, variables, settings.date) for name, source in sources.items()}
    read = {name for template in templates.values() for name in template.names}
    for name in sorted(set(settings.template_vars or ()) - read - {"bos_token", "eos_token"}):
        log.warning("%s", worded(f"--template-vars {name!r} has no effect: the chat template never reads it"))
    return templates


def _template_variables(tokenizer: Tokenizer, settings: Settings) -> dict[str, Any]:
    given = settings.template_vars or {}
    assert not isinstance(given, str)
    for name in _RESERVED_VARIABLES:
        if name in given:
            raise SettingsError(f"--template-vars may not set {name!r}")
    named = tokenizer.files.named_tokens()
    if tokenizer.vocabulary.eos_id is not None:
        named["eos_token"] = tokenizer.token_name(tokenizer.vocabulary.eos_id)
    if tokenizer.named_bos_id is not None:
        named["bos_token"] = tokenizer.token_name(tokenizer.named_bos_id)
    return {**named, **given, **({"bos_token": ""} if settings.wants_bos is False else {})}
