"""Fine-tuning records to ids and loss masks. Each result depends on its own record and the settings alone."""

import datetime
from typing import Any

from stream.chat.control import ControlTokens
from stream.chat.positions import TokenMasker
from stream.chat.renderer import Renderer, Rendering
from stream.chat.template import Template
from stream.chat.template_files import DEFAULT, TOOL_USE, find_templates
from stream.errors import BadRecord, SettingsError
from stream.records import ID_BYTES, Chat, Completion, Tokens
from stream.settings import Settings
from stream.tokenizing.tokenizer import Tokenizer

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class ChatEncoder:
    """Renders conversations with the chat template, and encodes each rendering whole."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._parse_special = settings.parse_special
        self._renderers = _load_renderers(tokenizer, settings)
        self._control = ControlTokens(tokenizer)
        self._masker = TokenMasker(tokenizer)

    def special_holders(self, records: list[Chat]) -> list[int]:
        """The indices of the records that spell a special token."""
        return self._control.holders(records)

    def encode(self, chats: list[Chat]) -> list[Tokens | BadRecord]:
        rendered = [self._render(chat) for chat in chats]
        renderings = [each for each in rendered if isinstance(each, Rendering)]
        holders = set() if self._parse_special else set(self._control.holders([each.chat for each in renderings]))
        texts = ["" if i in holders else each.text for i, each in enumerate(renderings)]
        encoded = self._tokenizer.encode(texts, parse_special=True)
        finished = (self._finish(each, encoded[i], i in holders) for i, each in enumerate(renderings))
        return [each if isinstance(each, BadRecord) else next(finished) for each in rendered]

    def _renderer(self, chat: Chat) -> Renderer:
        renderer = self._renderers[bool(chat.tools)]
        if isinstance(renderer, BadRecord):
            raise BadRecord(renderer.reason, renderer.detail, fault=False)
        return renderer

    def _render(self, chat: Chat) -> Rendering | BadRecord:
        try:
            return self._renderer(chat).render(chat)
        except BadRecord as error:
            return error.with_traceback(None)

    def _finish(self, rendering: Rendering, ids: bytes | BadRecord, holds_special: bool) -> Tokens | BadRecord:
        if isinstance(ids, BadRecord):
            return ids
        chat, text, bounds = rendering
        try:
            if holds_special or (not self._parse_special and self._control.may_be_forged(text, ids)):
                ids = self._control.encode_guarded(chat, text, self._renderer(chat).text)
            return Tokens(ids, None if bounds is None else self._masker.mask(text, bounds, ids, True))
        except BadRecord as error:
            return error.with_traceback(None)


class CompletionEncoder:
    """Encodes a prompt and its completion as one text, with the tokenizer's own tokens around it."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._parse_special = settings.parse_special
        self._ending = tokenizer.ending
        self._control = ControlTokens(tokenizer)
        self._masker = None if settings.train_on == "all" else TokenMasker(tokenizer)

    def special_holders(self, records: list[Completion]) -> list[int]:
        """The indices of the records that spell a special token."""
        return self._tokenizer.special.holders(record.prompt + record.completion for record in records)

    def encode(self, records: list[Completion]) -> list[Tokens | BadRecord]:
        texts = [record.prompt + record.completion for record in records]
        encoded = self._tokenizer.encode(texts, self._parse_special)
        return [self._finish(texts[i], len(record.prompt), encoded[i]) for i, record in enumerate(records)]

    def _finish(self, text: str, start: int, ids: bytes | BadRecord) -> Tokens | BadRecord:
        if isinstance(ids, BadRecord):
            return ids
        prefix, ending = self._tokenizer.prefix, self._ending
        try:
            if not self._parse_special:
                self._control.check_none_in(ids)
            mask = None
            if self._masker:
                inner = self._masker.mask(text, [start, len(text)], ids, self._parse_special)
                mask = bytes(len(prefix) // ID_BYTES) + inner + b"\1" * (len(ending) // ID_BYTES)
            return Tokens(b"".join((prefix, ids, ending)), mask)
        except BadRecord as error:
            return error.with_traceback(None)


def _load_renderers(tokenizer: Tokenizer, settings: Settings) -> tuple[Renderer | BadRecord, Renderer | BadRecord]:
    """What renders records without tools and records with them, or why such records are dropped."""
    sources = find_templates(tokenizer, settings)
    if not sources:
        raise SettingsError(f"{tokenizer.files.name} has no chat template; name one with --chat-template")
    variables = _template_variables(tokenizer, settings)
    date = datetime.date.fromisoformat(str(settings.template_date or datetime.date.today()))
    renderers: dict[str, Renderer | BadRecord] = {}
    for name, source in sources.items():
        try:
            renderers[name] = Renderer(Template(source, variables, date), settings.train_on, name == TOOL_USE)
        except BadRecord as error:
            if not renderers:
                advice = "put {% generation %} tags around the assistant's turns, or pass --train-on all"
                advice = f"; {advice}" if error.reason == "mask-unclear" else ""
                raise SettingsError(f"cannot mask a plain conversation: {error.detail}{advice}") from None
            renderers[name] = error
    default = renderers.get(DEFAULT, BadRecord("template-error", "the model's only chat template is for tool use"))
    return default, renderers.get(TOOL_USE, default)


def _template_variables(tokenizer: Tokenizer, settings: Settings) -> dict[str, Any]:
    given = settings.template_vars or {}
    assert not isinstance(given, str)
    for name in _RESERVED_VARIABLES:
        if name in given:
            raise SettingsError(f"--template-vars may not set {name!r}")
    files = tokenizer.files
    ids = {"eos_token": tokenizer.vocabulary.eos_id}
    named = files.named_tokens()
    # Some models name it only by id. One whose tokenizer config says null has none.
    if "bos_token" not in named and "bos_token" not in files.config:
        ids["bos_token"] = files.read_json("config.json").get("bos_token_id")
    for role, token_id in ids.items():
        if isinstance(token_id, int) and 0 <= token_id < tokenizer.vocabulary.size:
            named[role] = tokenizer.reference.native.id_to_token(token_id)
    return {**named, **given}
