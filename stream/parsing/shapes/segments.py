"""One plain text in stretches, each of which says whether it is trained."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from stream.errors import BadRecord
from stream.model.records import Completion
from stream.parsing import spellings
from stream.parsing.chat.exchange import lacking
from stream.parsing.fields import unused, wrong_type
from stream.parsing.ignored_fields import Ignored, present
from stream.parsing.nested_json import unpacked
from stream.parsing.shapes.fine_tuning import Found
from stream.parsing.shapes.reader import ModelFacts
from stream.parsing.shapes.string_pairs import keys_for_chats, rendered_already
from stream.parsing.switches import read_switch, take_switches
from stream.settings import Settings


def read_segments(
    found: Found, settings: Settings, ignored: Ignored, model: Callable[[], ModelFacts]
) -> str | Completion:
    parsed = _joined(found.record[spellings.SEGMENTS_KEY], ignored, trains_all=settings.train_on == "all")
    text = parsed if isinstance(parsed, str) else parsed.text
    if settings.parse_special is None and model().special.holders([text]):
        raise rendered_already("the segments are")
    texts = (*spellings.SYSTEM_KEYS, *spellings.CONTEXT_KEYS, *spellings.REASONING_KEYS)
    for key in (*keys_for_chats(found.beside), *lacking(found.beside, texts, text)):
        raise unused(key, "has no place beside segments")
    return parsed


def _joined(stored: Any, ignored: Ignored, *, trains_all: bool) -> str | Completion:
    listed = unpacked(stored, repr(spellings.SEGMENTS_KEY))
    stretches = [stretch for each in listed if (stretch := _segment(each, ignored, trains_all))[0]]
    runs = [(state, "".join(text for text, _ in run)) for state, run in groupby(stretches, lambda each: each[1])]
    texts = [text for _, text in runs]
    if all(state for state, _ in runs):
        return "".join(texts)
    if len(runs) == 1:
        raise BadRecord("switched-off", "no segment is to be trained", fault=False)
    prompt, completion, *rest = ["", *texts] if runs[0][0] else texts
    return Completion(prompt, completion, tuple(rest))


def _segment(stored: Any, ignored: Ignored, trains_all: bool) -> tuple[str, bool]:
    if not (isinstance(stored, dict) and isinstance(stored.get("text"), str)):
        raise wrong_type("a segment", "an object with a 'text'", stored)
    segment = present(stored, ignored.keys)
    switches = [read_switch(key, segment.pop(key)) for key in spellings.RATING_KEYS if key in segment]
    off = [switch.key for switch in switches + take_switches(segment) if not switch.is_on]
    if off and trains_all:
        raise unused(off[0], "keeps a segment out of the loss, and --train-on all trains every token", "bad-switch")
    return stored["text"], not off
