"""Ties each result of a tool to the call that it answers."""

import re
from collections.abc import Iterator
from itertools import count, groupby

from stream.errors import BadRecord, excerpt
from stream.model.records import Message
from stream.parsing.spellings import CALL_ID_KEYS, RESULT_ID

# Nine letters and digits, as Mistral's templates demand.
_MADE_ID = re.compile("Call[0-9a-f]{5}")


def tie_results(messages: list[Message], *, by_id: bool) -> list[Message]:
    """Give each call an id, and each result the id, the name and the place of its call.

    A result belongs to its call by id, else by name, else by order.
    """
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if not calls:
        return messages
    fresh_ids = _fresh_ids(calls)
    tied: list[Message] = []
    ties = _Ties(by_id and any("id" in call for call in calls))
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            tied += ties.in_order(list(group))
            continue
        for message in group:
            ties.see(message, fresh_ids)
            tied.append(message)
    return tied


def as_stored(call: Message) -> Message:
    """A call without the id that was made for it."""
    is_made = _MADE_ID.fullmatch(str(call.get("id")))
    return {key: value for key, value in call.items() if key != "id"} if is_made else call


def _fresh_ids(calls: list[Message]) -> Iterator[str]:
    taken = {str(call.get("id")) for call in calls}
    return (made for number in count(1) if (made := f"Call{number:05x}") not in taken)


class _Ties:
    """Follows one conversation. Calls are known by their places in it."""

    def __init__(self, by_id: bool) -> None:
        self._by_id = by_id
        self._calls: list[Message] = []
        self._stored_ids: list[str | None] = []
        self._latest_by_id: dict[str, int] = {}
        # The calls of the last turn that made any, those of them with no result yet, and whether a turn has followed.
        self._latest = range(0)
        self._waiting: list[int] = []
        self._is_past = True

    def see(self, message: Message, fresh_ids: Iterator[str]) -> None:
        calls = message.get("tool_calls", ())
        self._is_past = not calls
        if not calls:
            return
        self._latest = range(len(self._calls), len(self._calls) + len(calls))
        self._waiting = list(self._latest)
        for place, call in zip(self._latest, calls, strict=True):
            stored = str(call["id"]) if "id" in call else None
            # Some converters give every call of a turn one id, by which a template would find only one of them.
            if stored is None or self._latest_by_id.get(stored, -1) in self._latest:
                call["id"] = next(fresh_ids)
            else:
                self._latest_by_id[stored] = place
            self._calls.append(call)
            self._stored_ids.append(stored)

    def in_order(self, results: list[Message]) -> list[Message]:
        places: dict[int, int | None] = {}
        # A weaker sign must not take a call that a later result names outright.
        for find in (self._with_id, self._with_name, self._next):
            for number, result in enumerate(results):
                if places.get(number) is None:
                    places[number] = place = find(result)
                    if place in self._waiting:
                        self._waiting.remove(place)
        order = sorted(places, key=lambda number: len(self._calls) if places[number] is None else places[number] or 0)
        return [self._tied(results[number], places[number]) for number in order]

    def _with_id(self, result: Message) -> int | None:
        given = {key: str(result[key]) for key in CALL_ID_KEYS if result.get(key) not in (None, "")}
        if not (self._by_id and given):
            return None
        key, wanted = next(iter(given.items()))
        waiting = (place for place in self._waiting if self._stored_ids[place] == wanted)
        place = next(waiting, self._latest_by_id.get(wanted))
        # A bare `id` may be the message's own.
        if place is None and key != "id" and all(self._stored_ids[each] is not None for each in self._latest):
            detail = f"a tool's result has the id {excerpt(wanted)}, which no call before it has"
            advice = f"to tie results to calls by name and order, pass --ignore-fields {RESULT_ID}"
            raise BadRecord("unmatched-result", f"{detail}; {advice}")
        return place

    def _with_name(self, result: Message) -> int | None:
        places = [*self._waiting, *(() if self._is_past else reversed(self._latest))] if "name" in result else []
        return next((place for place in places if self._calls[place]["function"]["name"] == result["name"]), None)

    def _next(self, result: Message) -> int | None:
        """A call may have several results."""
        return self._waiting[0] if self._waiting else None if self._is_past else self._latest[-1]

    def _tied(self, result: Message, place: int | None) -> Message:
        if place is None:
            return result
        return result | {"name": self._calls[place]["function"]["name"], RESULT_ID: self._calls[place]["id"]}
