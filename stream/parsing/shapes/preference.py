"""Finds the preferred answer of a preference record, and the prompt that it answers."""

import re
from collections.abc import Callable

from stream.errors import BadRecord
from stream.model.records import Message
from stream.parsing import spellings
from stream.parsing.chat.exchange import Exchange, Side, as_turns, at_last_question
from stream.parsing.fields import Record, first_key

# How Anthropic's preference data, which has no field for the prompt, writes a dialogue as one string.
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"


def is_preference(beside: Record) -> bool:
    """A `chosen` that is a truth value or a number only rates the record's own answer."""
    if key := first_key(beside, spellings.CHOSEN_KEYS):
        return isinstance(beside[key], str | list | dict)
    return first_key(beside, spellings.REJECTED_KEYS) is not None


def repeat_prompt(prompt: Side | None, answers: list[object]) -> bool:
    """One answer may begin with the words of its prompt by chance. Where all do, they are whole texts."""
    return bool(prompt) and all(
        isinstance(answer, str) and isinstance(prompt, str) and answer.startswith(prompt) for answer in answers
    )


def with_chosen(prompt: Side | None, chosen: Side, *, as_chat: Callable[[], bool]) -> Exchange:
    """`prompt` is what the record has beside `chosen`, which may itself repeat it or hold the whole conversation."""
    if isinstance(chosen, str):
        if isinstance(prompt, list):
            return Exchange(prompt, chosen)
        if not (prompt or chosen).startswith(_HUMAN) or _ASSISTANT not in (prompt or chosen):
            if prompt is None:
                advice = "name it with --prompt-field, or split it off into a field of its own"
                raise BadRecord("missing-field", f"the chosen answer has no 'prompt' beside it; {advice}")
            return Exchange(prompt, chosen)
        return _dialogue((prompt or "") + chosen.removeprefix(prompt or ""), as_chat())
    earlier = prompt if isinstance(prompt, list) else []
    questions = [turn for turn in chosen if turn["role"] == "user"]
    if not questions or (earlier and chosen[0]["role"] == "assistant" and chosen[0] != earlier[0]):
        return Exchange(prompt or [], chosen)
    # It may repeat the prompt, or all but its system turn.
    if questions[0] in earlier or earlier == chosen[: len(earlier)]:
        earlier = [turn for turn in earlier[:1] if turn["role"] == "system" != chosen[0]["role"]]
    return at_last_question(earlier + chosen)


def before_answer(turns: list[Message], chosen: Side) -> list[Message]:
    """A record's own conversation, less any answer at its end for which `chosen` stands."""
    theirs = as_turns(chosen, "assistant")
    if not turns or turns[-1]["role"] != "assistant" or any(turn["role"] == "user" for turn in theirs):
        return turns
    return turns[:-1] if len(theirs) == 1 else as_turns(at_last_question(turns).prompt, "user")


def _dialogue(text: str, as_chat: bool) -> Exchange:
    if not as_chat:
        dialogue, marker, answer = text.rpartition(_ASSISTANT)
        return Exchange(dialogue + marker, answer)
    _, *pieces = re.split(f"({_HUMAN}|{_ASSISTANT})", text)
    turns = [
        {"role": "user" if marker == _HUMAN else "assistant", "content": said.strip()}
        for marker, said in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return Exchange(turns[:-1], turns[-1:])
