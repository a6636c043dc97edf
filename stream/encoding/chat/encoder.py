"""Conversations to ids and loss masks. Each result depends on its own record and the settings alone."""

import logging
from functools import lru_cache
from typing import Any

import msgspec

from stream.encoding.chat.renderer import Renderer, Rendering
from stream.encoding.chat.template import Template
from stream.errors import BadRecord, SettingsError, worded
from stream.model.encoded import Encoded
from stream.model.notices import Remark
from stream.model.records import ID_BYTES, Chat, Message, Tokens
from stream.parsing.finder import TokenFinder
from stream.settings import Settings
from stream.tokenizer.control import ControlTokens
from stream.tokenizer.ends import config_remarks, with_bos_as_asked
from stream.tokenizer.masks import TokenMasker
from stream.tokenizer.template_files import DEFAULT, TOOL_USE, find_templates
from stream.tokenizer.tokenizer import Tokenizer

log = logging.getLogger("stream")

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_CACHED_RENDERERS = 32


class ChatEncoder:
    """Renders conversations with the chat template, and encodes each rendering whole."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._added = TokenFinder(token.content for token in tokenizer.added_tokens)
        variables = _template_variables(tokenizer, settings)
        self._eos = str(variables.get("eos_token") or "")
        self._templates = _load_templates(tokenizer, settings, variables)
        self._cached_renderer = lru_cache(_CACHED_RENDERERS)(self._new_renderer)
        if isinstance(error := self._cached_renderer(next(iter(self._templates)), b"null"), BadRecord):
            advice = "put {% generation %} tags around the assistant's turns, or pass --train-on all"
            advice = f"; {advice}" if error.reason == "mask-unclear" else ""
            raise SettingsError(f"cannot mask a plain conversation: {error.detail}{advice}")
        self._control = ControlTokens(tokenizer)
        self._masker = TokenMasker(tokenizer)

    def encode(self, chats: list[Chat]) -> Encoded:
        results: list[Any] = [self._render(chat) for chat in chats]
        renderings = {place: each for place, each in enumerate(results) if isinstance(each, Rendering)}
        places, holders = list(renderings), set()
        if not self._settings.parse_special:
            holders = {places[i] for i in self._control.holders([each.chat for each in renderings.values()])}
        texts = ["" if place in holders else each.text for place, each in renderings.items()]
        remarks: list[tuple[int | None, Remark]] = []
        ends = None
        for place, ids in zip(places, self._tokenizer.encode(texts, parse_special=True), strict=True):
            rendering = renderings[place]
            results[place] = tokens = self._finish(rendering, ids, place in holders)
            if rendering.remarks:
                remarks += [(place, remark) for remark in rendering.remarks]
            if ends is None and isinstance(tokens, Tokens):
                ends = self._ends(rendering.text, tokens.ids)
                on_config = config_remarks(tokens.ids, self._tokenizer, self._settings)
                remarks += [(None, remark) for remark in on_config]
        return Encoded(results, sorted(holders), remarks, ends)

    def _renderer(self, chat: Chat) -> Renderer:
        name = TOOL_USE if chat.tools and TOOL_USE in self._templates else DEFAULT
        renderer = self._cached_renderer(name, msgspec.json.encode(chat.variables) if chat.variables else b"null")
        if isinstance(renderer, BadRecord):
            raise BadRecord(renderer.reason, renderer.detail, fault=False)
        return renderer

    def _new_renderer(self, name: str, variables: bytes) -> Renderer | BadRecord:
        """A record's variables may change how the template frames a turn, so each set of them has a renderer."""
        if name not in self._templates:
            return BadRecord("template-error", "the model's only chat template is for tool use")
        template, train_on = self._templates[name], self._settings.train_on
        try:
            decoded = msgspec.json.decode(variables)
            return Renderer(template, decoded, train_on, self._added.removed_from, needs_tools=name == TOOL_USE)
        except BadRecord as error:
            return BadRecord(error.reason, error.detail)

    def _render(self, chat: Chat) -> Rendering | BadRecord:
        try:
            rendering = self._renderer(chat).render(chat)
            if self._settings.parse_special and self._eos and self._eos * 2 in rendering.text:
                messages = [_without_ending(message, self._eos) for message in chat.messages]
                return self._renderer(chat).render(msgspec.structs.replace(chat, messages=messages))
            return rendering
        except BadRecord as error:
            return error.with_traceback(None)

    def _finish(self, rendering: Rendering, ids: bytes | BadRecord, holds_special: bool) -> Tokens | BadRecord:
        if isinstance(ids, BadRecord):
            return ids
        chat, text, bounds, holes, _ = rendering
        try:
            if holds_special or (not self._settings.parse_special and self._control.may_be_forged(text, ids)):
                ids = self._control.encode_guarded(chat, text, self._renderer(chat).text)
            mask = None if bounds is None else self._masker.mask(text, bounds, ids, True, holes)
        except BadRecord as error:
            return error.with_traceback(None)
        # Under `no_bos` the template's `bos_token` is empty. A BOS that it spells out is a role marker too, and stays.
        if not self._settings.bos:
            return Tokens(ids, mask)
        opened = with_bos_as_asked(ids, self._tokenizer, self._settings)
        return Tokens(opened, mask and bytes((len(opened) - len(ids)) // ID_BYTES) + mask)

    def _ends(self, text: str, ids: bytes) -> tuple[str, str]:
        first = ids[:ID_BYTES]
        has_bos = bool(first) and memoryview(first).cast("i")[0] == self._tokenizer.bos_id
        tail = text.rstrip()
        eos = next((tail[start:] for start, end in self._added.spans(tail) if end == len(tail)), "")
        return self._tokenizer.spell(first) if has_bos else "", eos


def _without_ending(message: Message, eos: str) -> Message:
    content = message.get("content")
    is_ended = isinstance(content, str) and content.rstrip().endswith(eos)
    return message | {"content": str(content).rstrip().removesuffix(eos)} if is_ended else message


def _load_templates(tokenizer: Tokenizer, settings: Settings, variables: dict[str, Any]) -> dict[str, Template]:
    sources = find_templates(tokenizer, settings)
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
