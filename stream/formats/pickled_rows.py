"""Reads a pickled NumPy array of dicts one row at a time.

`pickle` gives nothing before it has built everything, and calls whatever the file names. So this follows the opcodes
itself, and calls nothing: NumPy's arrays become lists. Only runs of plain numbers, which are nearly all of the file,
are left to `pickle`, for its speed.
"""

import pickle
import pickletools
import re
from collections.abc import Iterator
from io import BufferedReader
from itertools import islice
from typing import Any

import numpy as np

# BININT1, BININT2, BININT, NEWTRUE and NEWFALSE, with their arguments.
_NUMBERS = re.compile(rb"(?:(?:K.)++|(?:M..)++|(?:J....)++|[\x88\x89]++)++", re.DOTALL)
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERALS = {"BININT1", "BININT2", "BININT", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES"}
_LITERALS |= {"SHORT_BINBYTES", "NONE"}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_DEEPEST = 16
# Stands where a row was, once that has been given away.
_GIVEN = object()


class _Array(list[Any]):
    def set_state(self, state: Any) -> None:
        _, shape, dtype, _, content = state
        if len(shape) != 1:
            raise ValueError("it holds an array of several dimensions")
        self += content if isinstance(content, list) else np.frombuffer(content, dtype.name).tolist()


class _Dtype:
    def __init__(self, name: str = "", *flags: Any) -> None:
        self.name = name

    def set_state(self, state: Any) -> None:
        self.name = f"{state[1]}{self.name}"  # The byte order.


_STAND_INS = {
    "builtins dict": lambda: {},
    "numpy dtype": _Dtype,
    "numpy ndarray": None,  # It is only ever an argument.
    "numpy.core.multiarray _reconstruct": lambda *arguments: _Array(),
    "numpy._core.multiarray _reconstruct": lambda *arguments: _Array(),
}


class _Forgotten(Exception):
    """The pickle refers back to something that was not kept."""


def pickled_rows(file: BufferedReader, count: int) -> Iterator[Any]:
    """The `count` rows of the pickle that begins here. If rows share their lists, all of them are held in memory."""
    start, given = file.tell(), 0
    try:
        for row in _Machine(file, streams=True).rows():
            yield row
            given += 1
    except _Forgotten:
        file.seek(start)
        for row in islice(_Machine(file, streams=False).rows(), given, None):
            yield row
            given += 1
    if given != count:
        raise ValueError(f"its header promises {count} rows, and it holds {given}")


class _Machine:
    """The part of pickle's stack machine that such a file needs."""

    def __init__(self, file: BufferedReader, *, streams: bool) -> None:
        self._file = file
        self._streams = streams
        # What has been pushed since the last mark, and the same for each mark before it.
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._memo_size = 0

    def rows(self) -> Iterator[Any]:
        while True:
            if run := _NUMBERS.match(self._file.peek()):
                self._stack += pickle.loads(b"(" + self._file.read(run.end()) + b"l.")
            if (opcode := _OPCODES.get(self._file.read(1))) is None:
                raise ValueError("its pickle is damaged or cut short")
            if opcode.name == "STOP":
                break
            self._step(opcode.name, opcode.arg.reader(self._file) if opcode.arg else None)
            if self._streams and opcode.name == "SETITEMS" and not self._is_inside_a_row():
                yield self._stack.pop()
                self._stack.append(_GIVEN)
        if not isinstance(array := self._stack.pop(), _Array):
            raise ValueError("its pickle is not an array")
        if not self._streams:
            yield from array

    def _is_inside_a_row(self) -> bool:
        return any(stack and isinstance(stack[-1], dict) for stack in self._outer)

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "PROTO" | "FRAME":
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                if len(self._outer) == _DEEPEST:
                    raise ValueError("its pickle is nested too deeply")
                self._outer.append(stack)
                self._stack = []
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._take(_TUPLE_SIZES.get(name))
                self._stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = self._take(1 if name == "APPEND" else None)
                if items and items[0] is not _GIVEN:
                    self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                if not all(isinstance(key, str) for key in items[::2]):
                    raise ValueError("it has a key that is not text")
                self._stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                named = argument or " ".join(self._take(2))
                if named not in _STAND_INS:
                    raise ValueError(f"its pickle calls {named.replace(' ', '.')}, which no packed file needs")
                stack.append(_STAND_INS[named])
            case "REDUCE":
                stand_in, arguments = self._take(2)
                stack.append(stand_in(*arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].set_state(state)
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._remember(self._memo_size if argument is None else argument, stack[-1])
            case "BINGET" | "LONG_BINGET":
                stack.append(self._recall(argument))
            case _:
                raise ValueError(f"its pickle has the opcode {name}, which no packed file needs")

    def _take(self, count: int | None) -> list[Any]:
        """Pop the last `count` items, or all since the last mark."""
        if count is None:
            items, self._stack = self._stack, self._outer.pop()
            return items
        return [self._stack.pop() for _ in range(count)][::-1]

    def _remember(self, key: int, value: Any) -> None:
        self._memo_size += 1
        is_bulky = isinstance(value, list | dict | tuple) or (isinstance(value, bytes) and len(value) > 1)
        if not (self._streams and is_bulky):
            self._memo[key] = value

    def _recall(self, key: int) -> Any:
        if key not in self._memo:
            raise _Forgotten if self._streams else ValueError("its pickle is damaged")
        # A list of references to a list of references, and so on, would unfold into more than any memory holds.
        is_column = bool(self._stack) and isinstance(self._stack[-1], str)
        if isinstance(value := self._memo[key], list | tuple) and not is_column:
            raise ValueError("it has lists within lists")
        return value
