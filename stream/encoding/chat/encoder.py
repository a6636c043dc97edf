"""Conversations to ids and loss masks. Each result depends on its own record and the settings alone."""

import logging
from collections.abc import Iterator
from functools import cached_property, lru_cache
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

    @cached_property
    def _masker(self) -> TokenMasker:
        return TokenMasker(self._tokenizer)

    def encode(self, chats: list[Chat]) -> Encoded:
        results: list[Any] = [self._render(chat) for chat in chats]
        places = [place for place, each in enumerate(results) if type(each) is Rendering]
        renderings: list[Rendering] = [results[place] for place in places]
        holders = [] if self._settings.parse_special else self._control.holders([each.chat for each in renderings])
        remarks: list[tuple[int | None, Remark]] = []
        ends = None
        finished = self._masked(renderings, self._ids(renderings, holders))
        for place, rendering, tokens in zip(places, renderings, finished, strict=True):
            if self._settings.bos and isinstance(tokens, Tokens):
                tokens = self._opened(tokens)
            results[place] = tokens
            if rendering.remarks:
                remarks += [(place, remark) for remark in rendering.remarks]
            if ends is None and isinstance(tokens, Tokens):
                ends = self._ends(rendering.text, tokens.ids)
                on_config = config_remarks(tokens.ids, self._tokenizer, self._settings)
                remarks += [(None, remark) for remark in on_config]
        return Encoded(results, [places[holder] for holder in holders], remarks, ends)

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

    def _ids(self, renderings: list[Rendering], holders: list[int]) -> list[bytes | BadRecord]:
        """`holders` are the indices of those whose data spells a special token."""
        texts = [rendering.text for rendering in renderings]
        for holder in holders:
            texts[holder] = ""
        encoded = self._tokenizer.encode(texts, parse_special=True)
        forged = [] if self._settings.parse_special else self._control.forged(texts, encoded)
        for index in {*holders, *forged}:
            chat, text = renderings[index].chat, renderings[index].text
            if not isinstance(encoded[index], BadRecord):
                try:
                    encoded[index] = self._control.encode_guarded(chat, text, self._renderer(chat).text)
                except BadRecord as error:
                    encoded[index] = error.with_traceback(None)
        return encoded

    def _masked(self, renderings: list[Rendering], encoded: list[bytes | BadRecord]) -> Iterator[Tokens | BadRecord]:
        pairs = list(zip(renderings, encoded, strict=True))
        usual = [
            (each.text, each.bounds, ids)
            for each, ids in pairs
            if not (isinstance(ids, BadRecord) or each.bounds is None or each.holes)
        ]
        masks = iter(self._masker.masks(usual, parse_special=True) if usual else ())
        for each, ids in pairs:
            if isinstance(ids, BadRecord):
                yield ids
            elif each.bounds is None:
                yield Tokens(ids)
            elif not each.holes:
                yield mask if isinstance(mask := next(masks), BadRecord) else Tokens(ids, mask)
            else:
                try:
                    yield Tokens(ids, self._masker.mask(each.text, each.bounds, ids, True, each.holes))
                except BadRecord as error:
                    yield error.with_traceback(None)

    def _opened(self, tokens: Tokens) -> Tokens:
        """Only `bos` calls for this. Under `no_bos`, a BOS that the template spells out is a role marker, and stays."""
        opened = with_bos_as_asked(tokens.ids, self._tokenizer, self._settings)
        return Tokens(opened, tokens.mask and bytes((len(opened) - len(tokens.ids)) // ID_BYTES) + tokens.mask)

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
