"""Renders a conversation with one template, as the fewest texts that hold each of its answers as it is served."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stream.encoding.chat import reasoning, weights
from stream.encoding.chat.forms import with_system_in_question
from stream.encoding.chat.jinja.template import Template
from stream.encoding.chat.markers import MARKER
from stream.encoding.chat.outline import Outline, TurnOutline, outline_of, plain_outline
from stream.encoding.chat.planner import Plan, Planner, Run
from stream.encoding.chat.server import Server, Serving, until
from stream.encoding.chat.stand_ins import omitted
from stream.errors import BadRecord, mask_unclear
from stream.model.records import OPENING_ROLES, REASONING_FIELDS, Chat, Message, content_text

_MARKER = re.compile(MARKER)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_NO_TURNS: frozenset[int] = frozenset()


class Rendering(Struct, gc=False):
    """`bounds` are the starts and ends of the answers to train, or None where every token is trained.

    `prompt_ends` has the last words of each one's prompt, if it stands as it is served. `holes` are the starts and ends
    of stretches that are not trained after all. `turns` are the numbers of the answers. `weights` has such starts and
    ends for each answer whose weight is not 1, and `part_weights` for the parts that have one of their own.
    """

    text: str
    bounds: list[int] | None
    prompt_ends: list[str]
    turns: Sequence[int] = ()
    holes: list[int] | None = None
    weights: Sequence[tuple[float, list[int]]] = ()
    part_weights: Sequence[tuple[float, list[int]]] = ()


class Renderer:
    """For the conversations that have `variables`. Raises BadRecord if none at all could be rendered and masked."""

    def __init__(
        self, template: Template, variables: dict[str, Any] | None, *, masks: bool, splits: bool, needs_tools: bool
    ) -> None:
        self._template = template
        self._splits = splits
        self._needs_tools = needs_tools
        self._tags_results = "<tool_response>" in template.source or "<|tool_response>" in template.source
        self.server = Server(template, variables, tools=needs_tools, adapts=splits) if masks else None
        self._planner = Planner(template, variables, self.server, splits=splits)

    def adapted(self, chat: Chat) -> Chat:
        """`chat` with its reasoning and its tool results as the template takes them."""
        for message in chat.messages if self._has_place_for_reasoning or self._tags_results else ():
            if type(content := message.get("content")) is not str or "<" in content:
                chat = replace(chat, messages=list(map(self._without_tags, chat.messages)))
                break
        return chat

    def render(self, chat: Chat) -> list[Rendering]:
        """There is none if no answer is to be trained."""
        bare, plan = self._planned(chat := self._opened(chat))
        renderings = self._renderings(bare, plan)
        if bare is chat:
            return renderings

        def texts_of(marked: Chat) -> list[str]:
            return [each.text for each in self._renderings(marked, plan)]

        texts = [each.text for each in renderings]
        found = {each: weights.stretches_of(each, chat, texts, texts_of) for each in sorted(weights.own_weights(chat))}
        holes = found.pop(0, [[] for _ in texts])
        for place, each in enumerate(renderings):
            bounds = each.bounds or []
            answers = [
                (chat.messages[turn].get("weight", 1), bounds[2 * n : 2 * n + 2]) for n, turn in enumerate(each.turns)
            ]
            each.holes, each.weights = holes[place], [own for own in answers if own[0] != 1]
            each.part_weights = [(weight, stretches[place]) for weight, stretches in found.items()]
        return renderings

    def needs_one_rendering(self, chat: Chat) -> bool:
        is_one_run = len(self._planned(self._opened(chat))[1].runs) <= 1
        return not self._splits or (is_one_run and not self._template.may_act_on(chat))

    def _without_tags(self, message: Message) -> Message:
        """Data that was written for one model has the tags in it that a template adds by itself."""
        if message["role"] == "tool":
            tagged = self._tags_results and _TAGGED_RESULT.fullmatch(content_text(message))
            return message | {"content": tagged[1].strip()} if tagged else message
        if not self._has_place_for_reasoning:
            return message
        return reasoning.with_reasoning_apart(message, needs_opener=self._needs_opener)

    def _opened(self, chat: Chat) -> Chat:
        has_system_turn = chat.messages and chat.messages[0]["role"] in OPENING_ROLES
        return with_system_in_question(chat) if has_system_turn and not self._takes_system_turn else chat

    def _planned(self, chat: Chat) -> tuple[Chat, Plan]:
        """`chat` without its weights, and its plan."""
        untrained = frozenset(range(chat.prompt_turns)) if chat.prompt_turns else _NO_TURNS
        if (outline := plain_outline(chat)) is not None:
            return chat, self._planner.plan(outline, untrained)
        if "function_calls" not in self._template.keys:  # OLMo's spelling is code, which no other template can print.
            for turn in (turn for turn, message in enumerate(chat.messages) if message.get("function_calls")):
                raise omitted("tool call", f"turn {turn + 1}")
        if weights.has_weights(chat):
            chat, untrained = weights.without_weights(chat), untrained | weights.turns_off(chat)
        return chat, self._planner.plan(outline_of(chat), untrained)

    @cached_property
    def _has_place_for_reasoning(self) -> bool:
        return not self._template.keys.isdisjoint(REASONING_FIELDS) or self._writes_reasoning

    @cached_property
    def _writes_reasoning(self) -> bool:
        serving = self.server.try_plainly("user", TurnOutline("assistant", reasoning=True)) if self.server else None
        return serving is not None and serving.closer is not None

    @cached_property
    def _needs_opener(self) -> bool:
        return not (self._writes_reasoning or "</think>" in self._template.words)

    @cached_property
    def _takes_system_turn(self) -> bool:
        try:
            self._planner.plan(Outline(("system", "user", "assistant"), self._needs_tools), _NO_TURNS)
        except BadRecord:
            return False
        return True

    def _renderings(self, given: Chat, plan: Plan) -> list[Rendering]:
        chat, is_cued = plan.form.apply(given), self._template.may_act_on(given)
        if self.server is None:
            text = self._template.render(chat)
            if is_cued and self._splits:
                _require_all_printed(chat.messages, text)
            return [Rendering(text, None, [])]
        if not self._splits:
            return [self._as_one(chat, run, is_cued) for run in plan.runs]
        renderings = []
        for run in plan.runs:
            if run.layout and not is_cued and (rendering := self._by_marks(chat, run)):
                renderings.append(rendering)
            else:
                renderings += [self._by_prompt(chat, turn, each, is_cued) for turn, each in run.answers.items()]
        return _fewest(renderings) if len(renderings) > 1 else renderings

    def _as_one(self, chat: Chat, run: Run, is_cued: bool) -> Rendering:
        assert run.layout
        text, marks = self._template.render_pieces(chat, run.layout.variables)
        if (bounds := run.layout.bounds(text, marks)) is None:
            raise mask_unclear("the chat template arranges its turns by their text, so start anew with --split-turns")
        if is_cued and (last := len(chat.messages) - 1) in run.answers:
            _require_printed(chat.messages[last], last, text)
        return Rendering(text, bounds, [], tuple(run.answers))

    def _by_marks(self, chat: Chat, run: Run) -> Rendering | None:
        """None if the rendering is not like the stand-in's."""
        assert run.layout
        messages, (turn, last) = chat.messages, next(reversed(run.answers.items()))
        ended = chat if turn + 1 == len(messages) else until(chat, turn + 1)
        text, marks = self._template.render_pieces(ended, run.layout.variables)
        if (bounds := run.layout.bounds(text, marks)) is None:
            return None
        if last.bridge or last.added_stop or last.closer is not None:
            text, *bounds[-2:] = last.own_text(text[: bounds[-2]], text[bounds[-2] :], messages[turn])
        places = iter(bounds)
        for turn, start, end in zip(run.answers, places, places, strict=True):
            if end - start < len(messages[turn].get("content", "")):
                _require_printed(messages[turn], turn, text[start:end])
        return Rendering(text, bounds, [each.prompt_end for each in run.answers.values()], tuple(run.answers))

    def _by_prompt(self, chat: Chat, turn: int, serving: Serving, is_cued: bool) -> Rendering:
        answer, earlier = chat.messages[turn], until(chat, turn)
        text = self._template.render(until(chat, turn + 1), serving.mode)
        assert self.server
        history = self.server.prompt(earlier, serving.mode).removesuffix(serving.bridge) if turn else None
        if history is not None and text.startswith(history):
            cut = len(history)
        else:  # The answer starts where the stand-in's does, after the same turns.
            twin = self._template.render(replace(chat, messages=[*earlier.messages, serving.answer]), serving.mode)
            cut = len(twin) - len(serving.printed)
            if not (twin.endswith(serving.printed) and text.startswith(twin[:cut])):
                raise mask_unclear(f"the chat template opens turn {turn + 1} according to its text")
            history = text[:cut] if history is None else history
        text, start, end = serving.own_text(history, text[cut:], answer)
        if is_cued or end - start < len(answer.get("content", "")):
            _require_printed(answer, turn, text[start:end])
        return Rendering(text, [start, end], [serving.prompt_end], (turn,))


def _fewest(renderings: list[Rendering]) -> list[Rendering]:
    """Each one whose answers all lie in a later one is merged into the last such."""
    kept: list[Rendering] = []
    for each in reversed(renderings):
        assert each.bounds
        own = each.text[: each.bounds[-1]]
        ending = own[-32:]  # Texts that differ mostly do so there.
        for later in kept:
            if later.text.startswith(ending, len(own) - len(ending)) and later.text.startswith(own):
                later.bounds = each.bounds + (later.bounds or [])
                later.prompt_ends = each.prompt_ends + later.prompt_ends
                later.turns = (*each.turns, *later.turns)
                break
        else:
            kept.append(each)
    return kept[::-1]


def _require_all_printed(messages: list[Message], text: str) -> None:
    """Each answer is looked for after its question, which may have the same words."""
    position = 0
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            position = _require_printed(message, turn, text, position)
        elif message["role"] == "user":
            said = content_text(message).strip()
            position = found + len(said) if (found := text.find(said, position)) >= 0 else position


def _require_printed(message: Message, turn: int, text: str, position: int = 0) -> int:
    """Gives where an answer ends. A template may cut it at a marker, which no stand-in shows. Markers may change."""
    content = content_text(message)
    for stretch in map(str.strip, _MARKER.split(content)):
        if (position := text.find(stretch, position)) < 0:
            raise omitted("reasoning" if content.lstrip().startswith("<think>") else "content", f"turn {turn + 1}")
        position += len(stretch)
    return position
