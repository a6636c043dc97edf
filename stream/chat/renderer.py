"""Renders conversations with one template, and finds the characters to train on."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from stream.chat.forms import FORMS, Form
from stream.chat.layout import MARKER, Framing, Header, Layout, cut_at_tags, shared_start
from stream.chat.stand_ins import LABEL, CallOutline, Outline, StandIn, TurnOutline, outline_of
from stream.chat.template import PASS, Marks, Template, unclear
from stream.errors import BadRecord
from stream.records import Chat

_CACHED_OUTLINES = 1024
_MOST_CACHED_TURNS = 64
_TERMINATOR = re.compile(rf"\s*{MARKER}+")
_CALLING = TurnOutline("assistant", has_text=False, calls=(CallOutline(),))


class Rendering(NamedTuple):
    """`chat` is spelled as the template was given it. `bounds` are the starts and ends of the trained text."""

    chat: Chat
    text: str
    bounds: list[int] | None


class _Trial(NamedTuple):
    form: Form
    stand_in: StandIn
    marks: Marks
    marked: str


class _Plan(NamedTuple):
    """How to treat every conversation of one outline."""

    form: Form
    marks: Marks
    layout: Layout | None


class Renderer:
    """Raises BadRecord if no conversation at all could be rendered and masked."""

    def __init__(self, template: Template, train_on: str, needs_tools: bool) -> None:
        self._template = template
        self._train_on = train_on
        self._cached_plan = lru_cache(_CACHED_OUTLINES)(self._plan)
        self._framing: Framing | None = None
        if train_on != "all":
            tools = True if needs_tools else None
            try:
                self._learn_framing((), tools)
            except BadRecord as first_failure:
                try:
                    self._learn_framing(("system",), tools)
                except BadRecord:
                    raise first_failure from None

    def render(self, chat: Chat) -> Rendering:
        first_turn = chat.prompt_turns
        if self._train_on == "last":
            answers = (i for i, message in enumerate(chat.messages) if message["role"] == "assistant")
            first_turn = max(first_turn, max(answers, default=0))
        find_plan = self._cached_plan if len(chat.messages) <= _MOST_CACHED_TURNS else self._plan
        plan = find_plan(outline_of(chat), first_turn)
        if isinstance(plan, BadRecord):
            raise BadRecord(plan.reason, plan.detail, fault=False)
        form, marks, layout = plan
        chat = form.apply(chat)
        if layout is None:
            return Rendering(chat, self.text(chat), None)
        return Rendering(chat, *layout.apply(chat, self._template.render(chat, marks)))

    def text(self, chat: Chat) -> str:
        return self._template.unmark(self._template.render(chat))

    def _plan(self, outline: Outline, first_turn: int) -> _Plan | BadRecord:
        try:
            form, stand_in, marks, marked = self._try_forms(outline)
            if self._framing is None:
                return _Plan(form, marks, None)
            return _Plan(form, marks, Layout(stand_in, marked, self._template.tagged, self._framing, first_turn))
        except BadRecord as error:
            # A fresh one, so that the cache keeps no frames alive.
            return BadRecord(error.reason, error.detail)

    def _try_forms(self, outline: Outline) -> _Trial:
        """Render a stand-in, in the first form of which the template loses nothing."""
        stand_in = StandIn(outline)
        tried: list[Chat] = []
        failures: list[BadRecord] = []
        for form in FORMS:
            if (chat := form.apply(stand_in.chat)) in tried:
                continue
            tried.append(chat)
            try:
                marks = self._template.choose_marks(chat, stand_in.has_own, stand_in.has_other)
                marked = self._template.render(chat, marks)
                stand_in.check_shown(marked)
                return _Trial(form, stand_in, marks, marked)
            except BadRecord as error:
                failures.append(error)
        # That a tool call is lost says more than how the template fails on a form that it does not know.
        raise next((error for error in failures if error.reason == "template-omits-tool-call"), failures[0])

    def _learn_framing(self, opening: tuple[str, ...], tools: bool | None) -> None:
        asked = (*opening, "user")
        outline = Outline((*asked, "assistant", "user", "assistant"), tools)
        trial = self._try_forms(outline)
        tail = LABEL.split(self._answer(trial, len(asked))[1])[-1]
        terminator = _TERMINATOR.match(tail)
        headers: dict[str, Header] = {}
        if not self._template.tagged:
            headers["user"] = self._learn_header(asked, tools, bool(tail.strip()))
            with suppress(BadRecord):  # Many templates know nothing of tools.
                headers["tool"] = self._learn_header((*asked, _CALLING, "tool"), True, bool(tail.strip()))
        end = terminator.end() if terminator else len(tail)
        self._framing = Framing(headers, tail[:end].strip(), tail[end:])
        Layout(trial.stand_in, trial.marked, self._template.tagged, self._framing, 0)

    def _learn_header(self, before: tuple[TurnOutline | str, ...], tools: bool | None, terminated: bool) -> Header:
        """What the generation prompt after the turns `before` has in common with the answer that follows them."""
        trial = self._try_forms(Outline((*before, "assistant"), tools))
        asked = trial.form.apply(Chat(trial.stand_in.chat.messages[:-1], trial.stand_in.chat.tools))
        prompted = self._template.unmark(self._template.render(asked, add_generation_prompt=True))
        preceding, answer = self._answer(trial, len(before))
        # Compare from the last text on, since a template may rewrite earlier turns once an answer follows.
        between, prompt = LABEL.split(preceding)[-1], LABEL.split(prompted)[-1]
        opening = LABEL.split(answer)[0]
        prompt = prompt.removeprefix(between if prompt.startswith(between) else shared_start(between, prompt))
        always_prompts = terminated and prompt.strip() and opening.startswith(prompt)
        if prompted == self.text(asked) and not always_prompts:
            # The template has no generation prompt, so its header is all that precedes the content.
            prompt = opening if opening.strip() else ""
        if opening.strip() and prompt.strip() and not shared_start(prompt, opening).strip():
            raise unclear("the template's generation prompt is not how it opens an assistant's turn")
        later = self._try_forms(Outline((*before, "assistant", "user", "assistant"), tools))
        return Header(prompt, shared_start(prompt, self._answer(later, len(before))[1]))

    def _answer(self, trial: _Trial, turn: int) -> tuple[str, str]:
        """The text before the piece that holds a turn's content, and that piece."""
        tagged = self._template.tagged
        pieces = cut_at_tags(trial.marked) if tagged else [self._template.unmark(p) for p in trial.marked.split(PASS)]
        index = next(i for i, p in enumerate(pieces) if any(label.turn == turn for label in trial.stand_in.found_in(p)))
        return "".join(pieces[:index]), pieces[index]
