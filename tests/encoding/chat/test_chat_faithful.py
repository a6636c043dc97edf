"""Seeded odd conversations through every stock template: what is wanted is trained once, and nothing else."""

import random
import re
from itertools import count

import pytest
from chat_kit import encode, shown
from stock_kit import ACCEPTED, TOOLS, stock_model

from stream import Reject

CONVERSATIONS = 40
WORD = re.compile(r"W\d+x")
UNIT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|[^\W\d]+")


class Conversation:
    """A record whose every text is a word of its own. `wanted` are those to train."""

    def __init__(self):
        self.record, self.wanted = {"messages": []}, set()
        self._numbers = count()

    def word(self, wanted=False):
        word = f"W{next(self._numbers)}x"
        self.wanted |= {word} if wanted else set()
        return word

    def say(self, role, **more):
        self.record["messages"].append({"role": role, "content": self.word(), **more})

    def answer(self, reasoning=None, calls=0, has_text=True, switch=None, part_off=None):
        is_on = switch is None
        turn = {"role": "assistant", "content": "", **(switch or {})}
        if reasoning == "field":
            turn["reasoning_content"] = self.word(is_on)
        if reasoning == "inline":
            turn["content"] = f"<think>\n{self.word(is_on)}\n</think>\n\n"
        if part_off is not None:
            texts = [(f"{self.word(wanted=is_on and i != part_off)} ", i != part_off) for i in range(3)]
            turn["content"] = [{"type": "text", "text": text, "train": train} for text, train in texts]
        elif has_text or not calls:
            turn["content"] += self.word(wanted=is_on)
        functions = [{"name": "weather", "arguments": {"city": self.word(is_on)}} for _ in range(calls)]
        turn["tool_calls"] = [{"id": f"call0000{i}", "function": each} for i, each in enumerate(functions)]
        self.record["messages"].append(turn)

    def results(self, number):
        for i in range(number):
            self.say("tool", name="weather", tool_call_id=f"call0000{i}")

    def offer_tools(self):
        self.record["tools"] = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": self.word()}}]


def odd_conversation(draw):
    made = Conversation()
    if draw.random() < 0.4:
        made.offer_tools()
    for role in draw.choices(["user", "assistant", "system", "exchange"], [1, 3, 1, 5], k=draw.randint(1, 4)):
        if role != "assistant":
            made.say("user" if role == "exchange" else role)
        if role in ("assistant", "exchange"):
            calls, reasoning = draw.choice([0, 0, 0, 1, 1, 2]), draw.choice([None, None, "field", "inline"])
            switch = draw.choice([None, None, None, {"weight": 0}, {"loss": False}])
            part_off = draw.choice([None] * 9 + [0, 1, 2]) if reasoning != "inline" else None
            made.answer(reasoning, calls, draw.random() < 0.5, switch, part_off)
            made.results(calls if draw.random() < 0.8 else 0)
    return made


def ordinary_conversations():
    """Each kind of answer after a question, both last and with more to follow."""
    for reasoning in (None, "field", "inline"):
        for calls, has_text in ((0, True), (1, False), (1, True), (2, False)):
            for goes_on, has_tools in ((False, True), (True, True), (True, False), (False, False)):
                made = Conversation()
                made.offer_tools() if calls and has_tools else None
                made.say("user")
                made.answer(reasoning, calls, has_text)
                if goes_on:
                    made.results(calls) if calls else made.say("user")
                    made.answer()
                    made.say("user")
                yield made


def pack(name, conversations):
    """The marked texts of each, end to end, or None for a bad record."""
    results = encode(stock_model(name), [made.record for made in conversations])
    return [None if isinstance(each, Reject) and each.reason != "nothing-to-train" else shown(each) for each in results]


def trained_units(marked):
    return set(UNIT.findall(WORD.sub(" ", " ".join(re.findall("«(.*?)»", marked, re.DOTALL)))))


@pytest.mark.parametrize("name", ACCEPTED)
def test_odd_conversations(name):
    draw = random.Random(name)
    odd = [odd_conversation(draw) for _ in range(CONVERSATIONS)]
    texts = pack(name, [*odd, *ordinary_conversations()])
    # What a template trains of its own in an ordinary conversation: terminators, and the syntax of calls and reasoning.
    syntax = {unit for marked in texts[CONVERSATIONS:] for unit in trained_units(marked or "")}
    syntax |= {"<think>", "</think>"}  # The data spells these.
    packed = [(made, marked) for made, marked in zip(odd, texts, strict=False) if marked is not None]
    for made, marked in packed:
        trained = WORD.findall("".join(re.findall("«(.*?)»", marked, re.DOTALL)))
        assert sorted(trained) == sorted(made.wanted), (marked, made.record)
        assert trained_units(marked) <= syntax, (trained_units(marked) - syntax, marked, made.record)
        assert made.wanted or "«" not in marked, (marked, made.record)
    assert packed, "every conversation was refused"
