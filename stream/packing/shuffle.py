"""A seeded buffer that shuffles groups of sequences ahead of the bin manager."""

import random

import msgspec

from stream.model.records import Group, Sequence, groups_of, members_of


class ShuffleState(msgspec.Struct):
    held: list[Sequence]
    generator: tuple[int, ...]


class ShuffleBuffer:
    """Only `random()` is used, which Python promises to keep the same from release to release."""

    def __init__(self, size: int, seed: str, saved: ShuffleState | None = None) -> None:
        self._size = size
        self._random = random.Random(seed)
        self._held: list[Group] = []
        if saved is not None:
            self._held = groups_of(saved.held)
            self._random.setstate((3, saved.generator, None))

    def exchange(self, groups: list[Group]) -> list[Group]:
        """Take in `groups`. Once the buffer is full, each one pushes out another, chosen at random."""
        held, size, draw = self._held, self._size, self._random.random
        room = size - len(held)
        held += groups[:room]
        out = []
        for group in groups[room:]:
            place = int(draw() * size)
            out.append(held[place])
            held[place] = group
        return out

    def drain(self) -> list[Group]:
        held, self._held = self._held, []
        return sorted(held, key=lambda _: self._random.random())

    def state(self) -> ShuffleState:
        return ShuffleState(members_of(self._held), self._random.getstate()[1])
