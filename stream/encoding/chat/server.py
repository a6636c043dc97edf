"""Learns from stand-ins how a template prompts an answer, and where the model stops."""

from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stream.encoding.chat import reasoning
from stream.encoding.chat.forms import Form, in_first_form
from stream.encoding.chat.jinja.template import Template, Variables
from stream.encoding.chat.markers import LAST_MARKER, LEADING_MARKER, UNIT, markers_at, shared_start
from stream.encoding.chat.outline import Outline, Turn
from stream.encoding.chat.stand_ins import LABEL, StandIn, What, omitted
from stream.encoding.outcomes import cached
from stream.errors import BadRecord, mask_unclear
from stream.model.records import Chat, Message

_MOST_REMEMBERED = 4096


class OwnText(NamedTuple):
    """An answer lies in `text` from `start` up to `end`. All before it is its prompt."""

    text: str
    start: int
    end: int


class Serving(Struct, frozen=True):
    """How an answer's own text is made of a rendering in which it is the last turn.

    Under a template whose prompt opens a think block that it never prints, that is:

        <user>Hi<assistant>  <think>  reasoning</think>  Hello<end>  newline
        history              bridge   with `closer`      printed, ending in `stop` and `trailer`
    """

    mode: Variables
    # The prompt from the last text of the conversation on. It ends in the bridge.
    prompt_end: str
    bridge: str
    # None unless the reasoning must be written in.
    closer: str | None
    # The answer from its last text through its stop token, which is `added_stop` if the template does not print it.
    closing: str
    stop: str
    added_stop: str
    trailer: str
    # The rendering has the history as the prompt has it.
    keeps_history: bool
    # What the template has no place for.
    lost: What | None
    # The stand-in's answer, and how it was printed.
    answer: Message
    printed: str

    def own_text(self, history: str, printed: str, answer: Message) -> OwnText:
        if not printed.endswith(self.stop + self.trailer):
            raise mask_unclear("the chat template ends an answer according to its text")
        thought = "" if self.closer is None else reasoning.reasoning_of(answer).strip() + self.closer
        text = "".join((history, self.bridge, thought, printed, self.added_stop))
        return OwnText(text, len(history) + len(self.bridge), len(text) - len(self.trailer))


class Server:
    """For conversations that have `variables`. Raises BadRecord if it cannot serve even a plain one.

    Unless it `adapts`, it sets no thinking mode and writes no reasoning in.
    """

    def __init__(self, template: Template, variables: dict[str, Any] | None, *, tools: bool, adapts: bool) -> None:
        self._template = template
        self._variables = variables
        self._adapts = adapts
        self.serving = cached(self._serving, _MOST_REMEMBERED)
        self.stays = lru_cache(_MOST_REMEMBERED)(self._stays)
        self._thinking_on: Variables = {}
        self._thinking_off: Variables = {}
        self.terminator = ""
        # For a template that has no generation prompt: how it ends a question, and what it has there before an answer.
        self._unprompted_end = self._header = ""
        try:
            self._learn((), tools)
        except BadRecord as first_failure:
            try:
                self._learn(("system",), tools)
            except BadRecord:
                raise first_failure from None

    def prompt(self, chat: Chat, mode: Variables) -> str:
        text = self._template.render(chat, mode, prompts=True)
        return text.removesuffix(self._unprompted_end) + self._header if self._header else text

    def try_plainly(self, *turns: Turn) -> Serving | None:
        """That of the last of `turns`, in the first form that the template takes, if it takes any."""
        outline = Outline(turns, self._asked.tools is not None)
        try:
            return in_first_form(outline, self._template.words, lambda form: self.serving(outline, form))
        except BadRecord:
            return None

    def _stays(self, outline: Outline, turn: int, form: Form) -> bool:
        """Whether the own text of the answer `turn` begins the rendering in which the last answer is served."""
        for padded in (False, True):
            stand_in = StandIn(outline, self._variables, padded=padded)
            try:
                earlier, own = self._serve(stand_in, turn, form)
                later, later_own = self._serve(stand_in, len(outline.turns) - 1, form)
            except BadRecord:
                return False
            is_kept = later_own.text.startswith(own.text[: own.end]) and own.end <= later_own.start - len(later.bridge)
            if not (is_kept and later.keeps_history and earlier.mode == later.mode):
                return False
        return True

    def _serving(self, outline: Outline, form: Form) -> Serving:
        """That of the last turn."""
        return self._serve(StandIn(outline, self._variables), len(outline.turns) - 1, form)[0]

    def _serve(self, stand_in: StandIn, turn: int, form: Form) -> tuple[Serving, OwnText]:
        """In the thinking mode that fits the answer."""
        if reasoning.reasoning_of(stand_in.chat.messages[turn]):
            return self._serve_in(self._thinking_on, stand_in, turn, form)
        served = self._serve_in({}, stand_in, turn, form)
        if self._thinking_off and reasoning.leaves_thought_open(served[0].prompt_end):
            return self._serve_in(self._thinking_off, stand_in, turn, form)
        return served

    def _serve_in(self, mode: Variables, stand_in: StandIn, turn: int, form: Form) -> tuple[Serving, OwnText]:
        chat = form.apply(until(stand_in.chat, turn + 1))
        answer, text = chat.messages[turn], self._template.render(chat, mode)
        missing = [label.what for label in stand_in.missing_from(text) if label.turn == turn]
        for what in ("tool call", "content"):
            if what in missing:
                raise omitted(what, "an answer")
        found = list(stand_in.found_in(text))
        own = [place for place, (label, _, _) in enumerate(found) if label.turn == turn]
        if own[-1] - own[0] >= len(own) or own[-1] + 1 < len(found):
            raise mask_unclear("the chat template does not set an answer apart from the other turns")
        gap = found[own[0] - 1][2] if own[0] else 0
        opening, ending = text[gap : found[own[0]][1]], text[found[own[-1]][2] :]
        prompt = self.prompt(until(chat, turn), mode) if turn else text[:gap] + self._prompt_within(opening, form, mode)
        for label in stand_in.missing_from(prompt):
            if label.turn < turn and label.what in ("content", "tool call", "tools"):
                raise omitted(label.what, label.role and f"a turn of the role {label.role!r}")
        prompt_end = LABEL.split(prompt)[-1]
        prints_thought = bool(reasoning.reasoning_of(answer)) and "reasoning" not in missing
        shared = shared_start(prompt_end, opening)
        cut, bridge = gap + len(shared), prompt_end[len(shared) :]
        if bridge and prints_thought and all(map(reasoning.leaves_thought_open, (prompt_end, opening))):
            cut, bridge = gap + len(opening), ""  # Both lead up to the reasoning, each in its own way.
        history, printed = prompt[: len(prompt) - len(bridge)], text[cut:]
        if bridge.strip() and not (reasoning.leaves_thought_open(bridge) or reasoning.closes_thought(bridge)):
            if turn and prompt != self._template.render(until(chat, turn), mode):
                raise mask_unclear("the template's generation prompt is not how it opens an assistant's turn")
            history, bridge = prompt, ""  # It is no prompt, but how the turns before it end when nothing follows.
        closer = reasoning.closer_between(prompt_end, printed) if self._adapts and not prints_thought else None
        if closer is not None:
            missing = [what for what in missing if what != "reasoning"]
        elif self._adapts and prints_thought and bridge.strip():
            missing.append("reasoning")
        closing, added_stop = self._closing(ending, stand_in, turn, form, mode)
        last_marker = LAST_MARKER.search(closing)
        serving = Serving(
            mode=mode,
            prompt_end=prompt_end,
            bridge=bridge,
            closer=closer,
            closing=closing + added_stop,
            stop=last_marker[0] if last_marker else "",
            added_stop=added_stop,
            trailer=ending[len(closing) :],
            keeps_history=history == text[:cut],
            lost=next(iter(missing), None),
            answer=answer,
            printed=printed,
        )
        return serving, serving.own_text(history, printed, answer)

    def _prompt_within(self, opening: str, form: Form, mode: Variables) -> str:
        """No server prompts the first turn of all, so an answer there is taken to follow the usual header."""
        asked = form.apply(self._asked)
        ended, prompted = (
            LABEL.split(each)[-1] for each in (self._template.render(asked, mode), self.prompt(asked, mode))
        )
        header = prompted[len(shared_start(ended, prompted)) :] or prompted.removeprefix(markers_at(prompted)[0])
        first = UNIT.match(header.lstrip())
        place = opening.rfind(first[0]) if first else -1
        return opening if place < 0 else opening[:place] + header.lstrip()

    def _closing(self, ending: str, stand_in: StandIn, turn: int, form: Form, mode: Variables) -> tuple[str, str]:
        """How much of the `ending` after an answer's last text the model writes, and any stop token that it lacks."""
        if self.terminator and self.terminator in ending:
            return ending[: ending.index(self.terminator) + len(self.terminator)], ""
        # Without a terminator, the model stops by writing the marker of the turn to come.
        if not (self._ends_in_marker and LAST_MARKER.search(ending.rstrip())):
            chat = until(stand_in.chat, turn + 1)
            results = [
                {"role": "tool", "name": "look_up", "tool_call_id": call["id"], "content": "Done."}
                for call in chat.messages[turn].get("tool_calls", ())
            ]
            chat.messages += results or [{"role": "user", "content": "Go on."}]
            with suppress(BadRecord):
                following = LABEL.split(self._template.render(form.apply(chat), mode))[-1]
                if following.startswith(ending) and (marker := LEADING_MARKER.match(following, len(ending))):
                    return ending, marker[0]
        return ending.rstrip() or ending, ""

    def _learn(self, opening: tuple[str, ...], tools: bool) -> None:
        """Find the terminator and the switch for thinking, from a plain conversation."""
        outline = Outline((*opening, "user", "assistant", "user", "assistant"), tools)
        stand_in = StandIn(outline, self._variables)
        self._asked = until(stand_in.chat, len(opening) + 1)

        def learn(form: Form) -> None:
            text = self._template.render(form.apply(stand_in.chat))
            if lost := [label for label in stand_in.missing_from(text) if label.turn >= len(opening)]:
                raise omitted(lost[0].what, "a plain turn")
            gaps = LABEL.split(text)[::2]
            earlier_ending, before_answer, ending = gaps[-3:]
            self._ends_in_marker = bool(LAST_MARKER.search(ending.rstrip()))
            # The markers that end both answers, up to any that begins the next turn's header.
            header = markers_at(before_answer)[1:]
            ends = markers_at(shared_start(earlier_ending, ending))
            self.terminator = "".join(takewhile(lambda marker: marker not in header, ends)).strip()
            if "add_generation_prompt" not in self._template.names:
                ended = LABEL.split(self._template.render(form.apply(self._asked)))[-1]
                shared = len(shared_start(ended, before_answer))
                self._unprompted_end, self._header = ended[shared:], before_answer[shared:].rstrip(" ")
            if self._adapts:
                self._learn_switch(form.apply(self._asked))
            self._serve(stand_in, len(outline.turns) - 1, form)

        in_first_form(outline, self._template.words, learn)

    def _learn_switch(self, asked: Chat) -> None:
        """A switch is a variable of whose two prompts one is the default. One that the user has set stays."""
        given = self._template.given | (self._variables or {}).keys()
        if not given.isdisjoint(reasoning.SWITCHES.keys() - {"reasoning_effort"}):
            return
        usual = self._template.render(asked, prompts=True)
        for name in (name for name in reasoning.SWITCHES if name in self._template.names and name not in given):
            with suppress(BadRecord):
                modes = [{name: value} for value in reasoning.SWITCHES[name]]
                on, off = (self._template.render(asked, mode, prompts=True) for mode in modes)
                if on != off and usual in (on, off):
                    self._thinking_on, self._thinking_off = ({}, modes[1]) if usual == on else (modes[0], {})
                    return


def until(chat: Chat, turn: int) -> Chat:
    return replace(chat, messages=chat.messages[:turn])
