"""A prompt and an answer that are both strings. They become plain text unless they go through a chat template."""

import re
from collections.abc import Callable

from stream.errors import BadRecord
from stream.model.records import Completion, content_text
from stream.parsing import spellings
from stream.parsing.chat.chat_maker import ChatMaker
from stream.parsing.chat.exchange import lacking
from stream.parsing.fields import Record, is_within, unused
from stream.parsing.ignored_fields import Ignored
from stream.parsing.shapes.loose_names import may_name_reasoning
from stream.parsing.shapes.reader import ModelFacts
from stream.parsing.token_finder import TokenFinder
from stream.settings import Settings

# All that a generation prompt has after its last marker.
_HEADER = re.compile(r"\s*(assistant|model)?\s*", re.IGNORECASE)
_ONLY_FOR_CHATS = (spellings.HISTORY_KEY, *spellings.TOOL_KEYS, spellings.VARIABLES_KEY, *spellings.VARIABLE_KEYS)


class StringPairs:
    def __init__(self, settings: Settings, model: Callable[[], ModelFacts], ignored: Ignored, chats: ChatMaker) -> None:
        self._settings = settings
        self._model = model
        self._ignored = ignored
        self._chats = chats

    def as_chat(self) -> bool:
        """Whether they go through the template. This may wait for the tokenizer."""
        if self._settings.as_chat is not None:
            return self._settings.as_chat
        return self._settings.chat_template is not None or self._model().has_template

    def check_nothing_else_is_meant(self, record: Record, prompt: str, answer: str) -> None:
        self._check_text(record, prompt, answer)
        self._check_reasoning(record, prompt, answer)

    def plain(self, beside: Record, parts: list[str], answer: str, *, leads_in: bool) -> str | Completion | None:
        """A prompt, given in `parts`, and its answer as one text. None where they make a conversation.

        A prompt that `leads_in` is written to run straight into its completion. A question or a passage is not.
        """
        settings = self._settings
        # An `instructions` field is held against the prompt alone here, and in a conversation against all its turns.
        turn = self._chats.system(beside, [{"role": "user", "content": "".join(parts)}]) if beside else None
        system = content_text(turn) if turn else ""
        if not (any(parts) or system or settings.as_chat or _only_for_chats(beside, answer)):
            return answer
        rendered = settings.parse_special is not False and _is_rendered(parts[0], answer, self._model().special)
        if rendered and settings.parse_special is None:
            raise rendered_already("the prompt is")
        if settings.as_chat or (not rendered and self.as_chat()):
            return None
        for key in _only_for_chats(beside, *parts, answer):
            advice = "to make the record a conversation, start anew with --as-chat"
            raise unused(key, f"has no place in plain text; {advice}")
        if rendered:
            for key in lacking(beside, spellings.SYSTEM_KEYS + spellings.CONTEXT_KEYS, parts[0]):
                raise unused(key, "is not in the prompt, which is rendered already")
            return Completion(parts[0], answer)
        if leads_in and len(parts) == 1:
            opening = f"{system}\n\n" if system and not parts[0].startswith(system) else ""
            return Completion(opening + parts[0], answer)
        return Completion("".join(f"{part}\n\n" for part in (system, *parts) if part), answer)

    def _check_text(self, record: Record, prompt: str, answer: str) -> None:
        """A `text` beside a pair is usually made of it. Any other may be what is meant."""
        text = record.get("text")
        if not isinstance(text, str) or not text.strip() or self._settings.given_shape or "text" in self._ignored.keys:
            return
        if not is_within([prompt, answer], [text]):
            shape = "alpaca" if "instruction" in record and "prompt" not in record else "completion"
            advice = f"pass --shape text to pack that, or --shape {shape} to pack those"
            raise BadRecord("ambiguous-fields", f"its 'text' is not made of its prompt and its answer; {advice}")

    def _check_reasoning(self, record: Record, prompt: str, answer: str) -> None:
        """Words in a field with such a name are more than a label. Only the user knows whose reasoning they are."""
        if self._settings.reasoning_field or spellings.REASONING in self._ignored.keys:
            return
        for key in (key for key in filter(may_name_reasoning, record) if key not in self._ignored.keys):
            text = record[key]
            if isinstance(text, str) and len(text.split(None, 3)) > 3 and not is_within(text, [prompt, answer]):
                raise unused(key, f"may be the answer's reasoning; to train it, pass --reasoning-field {key!r}")


def rendered_already(what: str) -> BadRecord:
    advice = "pass --parse-special to make those into their ids, or --no-parse-special to keep them as text"
    return BadRecord("already-rendered", f"{what} rendered already, with the model's special tokens; {advice}")


def keys_for_chats(beside: Record) -> list[str]:
    """The fields that hold something which only a conversation can."""
    return [key for key in _ONLY_FOR_CHATS if key in beside and beside[key] not in ("", "[]", "{}", "null", [], {})]


def _only_for_chats(beside: Record, *texts: str) -> list[str]:
    """Those fields, and any reasoning that the `texts` lack."""
    return [*keys_for_chats(beside), *lacking(beside, spellings.REASONING_KEYS, *texts)] if beside else []


def _is_rendered(prompt: str, answer: str, special: TokenFinder) -> bool:
    """Whether a template has been applied: the prompt begins with a marker, or ends in the header of an answer."""
    spans = list(special.spans(prompt)) if special.telltale in prompt else []
    if not spans:
        return False
    # One marker at the end may be what the prompt asks about.
    is_framed = len(spans) > 1 or any(special.spans(answer))
    return not prompt[: spans[0][0]].strip() or (is_framed and bool(_HEADER.fullmatch(prompt, spans[-1][1])))
