"""Renders conversations with one template, and finds the characters to train on."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stream.encoding.chat import weights
from stream.encoding.chat.forms import Form, forms_for
from stream.encoding.chat.layout import MARKER, Framing, Header, TurnLayout, shared_start
from stream.encoding.chat.losses import Loss, is_printed, remarks_on, turns_with_inline_reasoning, unread_keys
from stream.encoding.chat.stand_ins import LABEL, CallOutline, Outline, StandIn, TurnOutline, outline_of, plain_outline
from stream.encoding.chat.template import PASS, Marks, Template, cut_at_tags
from stream.errors import BadRecord, mask_unclear
from stream.model.notices import Remark
from stream.model.records import Chat, content_text

# Plans are kept for outlines with this many turns in all. A short one counts for more, since it has fixed costs too.
_MOST_PLANNED_TURNS = 65_536
_LEAST_COUNTED_TURNS = 32
_TERMINATOR = re.compile(rf"\s*{MARKER}+")
# Markers like `<|user|>` are always meant to be tokens. `[INST]` and `<tool_call>` are ordinary text in some models.
_CONTROL_MARKER = re.compile(r"<[|｜][^<>\s]+>")
_NO_TURNS: frozenset[int] = frozenset()
_CALLING = TurnOutline("assistant", has_text=False, calls=(CallOutline(),))


class Rendering(Struct, gc=False):
    """`chat` is spelled as the template was given it.

    `bounds` are the starts and ends of the trained text, and `holes` those of the stretches within it that are not.
    """

    chat: Chat
    text: str
    bounds: list[int] | None
    holes: list[int]
    remarks: list[Remark]


class _Trial(NamedTuple):
    form: Form
    stand_in: StandIn
    marks: Marks
    marked: str
    losses: list[Loss]


class _Plan(Struct):
    """How to treat every conversation of one outline."""

    form: Form
    marks: Marks
    layout: TurnLayout | None
    losses: list[Loss]
    remarks: list[Remark]
    # Some turn has more than a role and a string.
    has_extras: bool


class Renderer:
    """For the conversations that have `variables`. Raises BadRecord if none at all could be rendered and masked.

    `without_tokens` gives a text with a space in place of each of the tokenizer's added tokens.
    """

    def __init__(
        self,
        template: Template,
        variables: dict[str, Any] | None,
        train_on: str,
        without_tokens: Callable[[str], str],
        *,
        needs_tools: bool,
    ) -> None:
        self._template = template
        self._variables = variables
        self._train_on = train_on
        self._without_tokens = without_tokens
        self._plans: OrderedDict[tuple[Outline, frozenset[int]], _Plan | BadRecord] = OrderedDict()
        self._planned_turns = 0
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

    def render(self, given: Chat) -> Rendering:
        outline = plain_outline(given)
        is_weighted = outline is None and weights.has_weights(given)
        chat = weights.without_weights(given) if is_weighted else given
        untrained = self._prompt_turns(chat) | weights.turns_off(given) if is_weighted else self._prompt_turns(chat)
        key = outline or outline_of(chat), untrained
        plan = self._plans.get(key) or self._keep_plan(*key)
        if isinstance(plan, BadRecord):
            raise BadRecord(plan.reason, plan.detail, fault=False)
        spelled, layout = plan.form.apply(chat), plan.layout
        bounds: list[int] | None = None
        holes: list[int] = []
        if layout is None:
            text = self.text(spelled)
        else:
            text, starts = self._template.render_pieces(spelled, plan.marks)
            bounds = layout.apply(spelled, text, starts)
            if is_weighted:
                holes = weights.untrained_stretches(given, text, lambda marked: self.text(plan.form.apply(marked)))
        remarks, inline = plan.remarks, turns_with_inline_reasoning(chat)
        losses = [*plan.losses, *unread_keys(chat, self._template.keys)] if plan.has_extras else plan.losses
        if losses or inline:
            trained: dict[int, str] = {}
            for turn, (start, end) in zip(
                layout.turns if layout else (), list(pairwise(bounds or ()))[::2], strict=False
            ):
                trained[turn] = trained.get(turn, "") + text[start:end]
            lost = [
                turn for turn in inline if not is_printed(content_text(chat.messages[turn]), trained.get(turn, text))
            ]
            losses = [*losses, *((turn, "reasoning") for turn in lost)]
            remarks = [*remarks, *remarks_on(losses, chat, trained if layout else None)]
        return Rendering(spelled, text, bounds, holes, remarks)

    def text(self, chat: Chat) -> str:
        return self._template.unmark(self._template.render(chat))

    def _prompt_turns(self, chat: Chat) -> frozenset[int]:
        first = chat.prompt_turns
        if self._train_on == "last":
            answers = (turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant")
            first = max(first, max(answers, default=0))
        return frozenset(range(first)) if first else _NO_TURNS

    def _keep_plan(self, outline: Outline, untrained: frozenset[int]) -> _Plan | BadRecord:
        """The oldest plans make room for a new one, which stays even if it is too long by itself."""
        self._planned_turns += _counted_turns(outline)
        while self._plans and self._planned_turns > _MOST_PLANNED_TURNS:
            (oldest, _), _ = self._plans.popitem(last=False)
            self._planned_turns -= _counted_turns(oldest)
        plan = self._plans[outline, untrained] = self._plan(outline, untrained)
        return plan

    def _plan(self, outline: Outline, untrained: frozenset[int]) -> _Plan | BadRecord:
        try:
            form, stand_in, marks, marked, losses = self._try_forms(outline)
            framing = self._framing
            layout = TurnLayout(stand_in, marked, self._template, framing, untrained) if framing else None
        except BadRecord as error:
            # A new exception has no traceback, whose frames the cache would keep alive.
            return BadRecord(error.reason, error.detail)
        remarks = list(self._remarks(stand_in.chat, self._template.unmark(marked)))
        return _Plan(form, marks, layout, losses, remarks, not all(isinstance(turn, str) for turn in outline.turns))

    def _remarks(self, stand_in: Chat, text: str) -> Iterator[Remark]:
        """What holds for every conversation whose stand-in is rendered as `text`."""
        if ("assistant", "assistant") in pairwise(message["role"] for message in stand_in.messages):
            yield "answers-in-a-row", ""
        if unread := sorted(set(self._variables or ()) - self._template.names):
            yield "variable-unread", ", ".join(map(repr, unread))
        terminator = self._framing.terminator if self._framing else ""
        if re.fullmatch(f"{MARKER}+", terminator) and self._without_tokens(terminator) == terminator:
            yield "markers-not-tokens", f"{terminator} ends each answer, so no stop token is trained"
        elif markers := self._foreign_markers(text):
            yield "markers-not-tokens", ", ".join(markers[:4])

    def _foreign_markers(self, text: str) -> list[str]:
        """The markers of `text` that are no tokens. Usually each is one, and all of the text need not be gone over."""
        if all(self._without_tokens(marker) == " " for marker in set(_CONTROL_MARKER.findall(text))):
            return []
        return list(dict.fromkeys(_CONTROL_MARKER.findall(self._without_tokens(text))))

    def _try_forms(self, outline: Outline) -> _Trial:
        """Render a stand-in, in the first form of which the template loses nothing that it could print."""
        stand_in = StandIn(outline, self._variables)
        tried: list[Chat] = []
        failures: list[BadRecord] = []
        for form in forms_for(stand_in.chat, self._template.words):
            if (chat := form.apply(stand_in.chat)) in tried:
                continue
            tried.append(chat)
            try:
                trial = self._try_form(form, stand_in)
            except BadRecord as error:
                failures.append(error)
                continue
            if (-1, "tools") in trial.losses and not outline.wrapped_tools:
                with suppress(BadRecord):
                    wrapped = self._try_form(form._replace(wrap_tools=True), stand_in)
                    return min(trial, wrapped, key=lambda each: len(each.losses))
            return trial
        # Report a lost tool call if any form showed one. The other failures may only mean an unknown form.
        raise next((error for error in failures if error.reason == "template-omits-tool-call"), failures[0])

    def _try_form(self, form: Form, stand_in: StandIn) -> _Trial:
        chat = form.apply(stand_in.chat)
        marks, marked = self._template.choose_marks(chat, stand_in.has_own, stand_in.has_other)
        losses = [(label.turn, label.what) for label in stand_in.missing_from(marked)]
        return _Trial(form, stand_in, marks, marked, losses)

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
        preamble = LABEL.split(self._template.unmark(trial.marked))[0]
        self._framing = Framing(headers, tail[:end].strip(), tail[end:], preamble)
        TurnLayout(trial.stand_in, trial.marked, self._template, self._framing, frozenset())

    def _learn_header(self, before: tuple[TurnOutline | str, ...], tools: bool | None, terminated: bool) -> Header:
        """What the generation prompt after the turns `before` has in common with the answer that follows them."""
        trial = self._try_forms(Outline((*before, "assistant"), tools))
        asked = trial.form.apply(replace(trial.stand_in.chat, messages=trial.stand_in.chat.messages[:-1]))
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
            raise mask_unclear("the template's generation prompt is not how it opens an assistant's turn")
        later = self._try_forms(Outline((*before, "assistant", "user", "assistant"), tools))
        return Header(prompt, shared_start(prompt, self._answer(later, len(before))[1]))

    def _answer(self, trial: _Trial, turn: int) -> tuple[str, str]:
        """The text before the piece that holds a turn's content, and that piece."""
        tagged = self._template.tagged
        pieces = cut_at_tags(trial.marked) if tagged else [self._template.unmark(p) for p in trial.marked.split(PASS)]
        index = next(i for i, p in enumerate(pieces) if any(label.turn == turn for label in trial.stand_in.found_in(p)))
        return "".join(pieces[:index]), pieces[index]


def _counted_turns(outline: Outline) -> int:
    return max(len(outline.turns), _LEAST_COUNTED_TURNS)
