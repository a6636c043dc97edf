"""Works out, for all conversations of one outline, which renderings hold their answers."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from msgspec import Struct

from stream.encoding.chat.forms import Form, in_first_form
from stream.encoding.chat.jinja.template import Template, Variables
from stream.encoding.chat.layout import Layout, layout_of
from stream.encoding.chat.outline import CallOutline, Outline, Turn, TurnOutline, role_of
from stream.encoding.chat.server import Server, Serving, until
from stream.encoding.chat.stand_ins import StandIn, omitted
from stream.encoding.outcomes import outcome_of, result_of
from stream.errors import BadRecord, mask_unclear
from stream.model.records import opening_turns

# Plans are kept for outlines with this many turns in all. A short one counts for more, since it has fixed costs too.
_MOST_PLANNED_TURNS = 65_536
_LEAST_COUNTED_TURNS = 32


class _Kind(NamedTuple):
    has_text: bool
    has_reasoning: bool
    has_calls: bool


_PLAIN = _Kind(has_text=True, has_reasoning=False, has_calls=False)


class Run(Struct):
    """Answers to train, by turn, that all stand as they are served in the rendering which ends with the last."""

    answers: dict[int, Serving]
    layout: Layout | None = None
    # That of the last answer.
    window: tuple[Turn, ...] = ()


class Plan(Struct):
    form: Form
    runs: list[Run]


class Planner:
    """Without a `server` every token is trained. Unless it `splits`, a whole conversation is one rendering."""

    def __init__(
        self, template: Template, variables: dict[str, Any] | None, server: Server | None, *, splits: bool
    ) -> None:
        self._template = template
        self._variables = variables
        self._server = server
        self._splits = splits
        self._plans: OrderedDict[tuple[Outline, frozenset[int]], Plan | BadRecord] = OrderedDict()
        self._planned_turns = 0
        self._marks = lru_cache(4096)(self._marks_for)

    def plan(self, outline: Outline, untrained: frozenset[int]) -> Plan:
        return result_of(self._plans.get((outline, untrained)) or self._keep_plan(outline, untrained))

    def _keep_plan(self, outline: Outline, untrained: frozenset[int]) -> Plan | BadRecord:
        """The oldest plans make room for a new one, which stays even if it is too long by itself."""
        self._planned_turns += _counted_turns(outline)
        while self._plans and self._planned_turns > _MOST_PLANNED_TURNS:
            (oldest, _), _ = self._plans.popitem(last=False)
            self._planned_turns -= _counted_turns(oldest)
        make = self._in_runs if self._server and self._splits else self._as_one
        plan = outcome_of(in_first_form, outline, self._template.words, partial(make, outline, untrained))
        self._plans[outline, untrained] = plan
        return plan

    def _in_runs(self, outline: Outline, untrained: frozenset[int], form: Form) -> Plan:
        assert self._server
        runs = [Run({})]
        earlier: tuple[int, tuple[Turn, ...]] | None = None
        for turn, window, serving in self._servings(outline, untrained, form):
            if earlier and runs[-1].answers:
                both = Outline(earlier[1] + outline.turns[earlier[0] + 1 : turn + 1], outline.has_tools)
                runs += [] if self._server.stays(both, len(earlier[1]) - 1, form) else [Run({})]
            if turn not in untrained:
                runs[-1].answers[turn], runs[-1].window = serving, window
            earlier = turn, window
        runs = [run for run in runs if run.answers]
        # One of many answers that each need a rendering is found by its prompt, which costs less than a layout.
        marked = [run for run in runs if len(run.answers) > 1 or len(runs) == 1]
        stand_in = StandIn(outline, self._variables) if marked else None
        for run in marked:
            turn, last = next(reversed(run.answers.items()))
            if stand_in and last.keeps_history:
                chat = form.apply(until(stand_in.chat, turn + 1))
                marks = self._marks(Outline(run.window, outline.has_tools), form)
                run.layout = layout_of(self._template, stand_in, chat, {**last.mode, **marks}, run.answers)
        return Plan(form, runs)

    def _as_one(self, outline: Outline, untrained: frozenset[int], form: Form) -> Plan:
        stand_in = StandIn(outline, self._variables)
        chat = form.apply(stand_in.chat)
        for label in stand_in.missing_from(self._template.render(chat)):
            # By asking for one rendering, the user has given up what it leaves out of earlier answers.
            if label.what in ("content", "tool call", "tools") or self._splits or label.turn == len(outline.turns) - 1:
                raise omitted(label.what, f"turn {label.turn + 1}" * (label.turn >= 0))
        if self._server is None:
            return Plan(form, [])
        answers = {turn: each for turn, _, each in self._servings(outline, untrained, form) if turn not in untrained}
        if (layout := layout_of(self._template, stand_in, chat, self._marks_for(outline, form), answers)) is None:
            raise mask_unclear("one rendering does not set the answers apart, so start anew with --split-turns")
        return Plan(form, [Run(answers, layout)] if answers else [])

    def _marks_for(self, outline: Outline, form: Form) -> Variables:
        stand_in = StandIn(outline, self._variables)
        return self._template.marks_for(form.apply(stand_in.chat), stand_in.has_own, stand_in.has_other)

    def _servings(
        self, outline: Outline, untrained: frozenset[int], form: Form
    ) -> Iterator[tuple[int, tuple[Turn, ...], Serving]]:
        assert self._server
        for turn, window in _windows(outline.turns):
            serving = self._server.serving(Outline(window, outline.has_tools), form)
            if serving.lost and turn not in untrained:
                raise omitted(serving.lost, f"turn {turn + 1}")
            yield turn, window, serving


def _windows(turns: tuple[Turn, ...]) -> Iterator[tuple[int, tuple[Turn, ...]]]:
    """Each answer's turn, and a short conversation that ends in such an answer and is served in the same way.

    A step is an answer with its tool results. A window has the system turns, the question and the step before the
    answer as they are. For all other steps, in earlier exchanges and in this one, it has one of each kind. So there are
    few windows, however long conversations are.
    """
    opened = opening_turns(map(role_of, turns))
    asked, step = turns[:opened], tuple[Turn, ...]()
    past, present = set[_Kind](), set[_Kind]()
    for place in range(opened, len(turns)):
        role = role_of(turn := turns[place])
        if role == "assistant":
            yield place, (*asked, *_steps(frozenset(present)), *step, turn)
            present |= {_kind_of(step[0])} if step else set()
            step = (turn,)
        elif not step:
            asked += (turn,)
        elif role == "tool":
            step += (turn,)
        else:
            asked = (*turns[:opened], *_exchanges(frozenset(past | present)), "user", *step, turn)
            past, present, step = past | present | {_kind_of(step[0])}, set(), ()


def _kind_of(answer: Turn) -> _Kind:
    return _PLAIN if isinstance(answer, str) else _Kind(answer.has_text, bool(answer.reasoning), bool(answer.calls))


@cache
def _steps(kinds: frozenset[_Kind]) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    for has_text, has_reasoning, has_calls in sorted(kinds):
        answer = TurnOutline("assistant", has_text=has_text, reasoning=has_reasoning or None)
        turns += [answer._replace(calls=(CallOutline(),)), "tool"] if has_calls else [answer]
    return tuple(turns)


@cache
def _exchanges(kinds: frozenset[_Kind]) -> tuple[Turn, ...]:
    own = (("user", *_steps(frozenset([kind])), *["assistant"] * kind.has_calls) for kind in sorted(kinds))
    return tuple(turn for exchange in own for turn in exchange)


def _counted_turns(outline: Outline) -> int:
    return max(len(outline.turns), _LEAST_COUNTED_TURNS)
