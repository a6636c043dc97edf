"""A compiled chat template whose output carries marks: at its generation tags, or else at its loops.

A mark is a lone surrogate. No valid text holds one, so nothing in the data can imitate it.
"""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from stream.encoding.chat.sandbox import Sandbox
from stream.errors import BadRecord, SettingsError, excerpt, mask_unclear
from stream.model.records import Chat

OPEN = "\ud800"  # A generation block starts.
CLOSE = "\ud801"  # It ends.
PASS = "\ud802"  # A pass of the loop over the turns starts, or that loop ends.
INNER = "\ud803"  # A loop within such a pass, which prints other text than the assistant's, starts or ends.
_LOOP_MARKS = [chr(code) for code in range(0xDC00, 0xE000)]  # One for each loop, to find out which those are.
_TAG_MARK = re.compile(f"([{OPEN}{CLOSE}])")

Marks = Mapping[str, str]

# What these print becomes a value, which the template may go on to trim, measure or compare.
_CAPTURES = (nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Block)


class Template:
    """`tagged` tells whether the marks are those of generation tags or those of loops.

    `names` are the variables that the template reads, `words` the strings that its expressions spell, and `keys` all
    by which it could look into a turn.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime.date) -> None:
        sandbox = Sandbox(date)
        # Each loop prints a variable of its own, empty unless a rendering sets it. True for an outermost loop.
        self._loops: dict[str, bool] = {}
        try:
            tree = sandbox.read(source)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self.words = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.keys = self.words | {node.attr for node in tree.find_all(nodes.Getattr)}
            blocks = sandbox.generation_blocks
            self.tagged = bool(blocks)
            captured = {id(scope) for capture in _captures(tree) for scope in capture.find_all(nodes.Scope)}
            needs_check = any(id(block) in captured for block in blocks)
            self._unmarked = sandbox.from_string(source) if needs_check else None
            for block in blocks:
                block.body = [_printing(OPEN), *block.body, _printing(CLOSE)]
            if not self.tagged:
                self._mark_loops(tree, outermost=True)
            self._marked = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise SettingsError(f"the chat template is not valid: {line}{error}") from error
        self._variables = {**sandbox.globals, "documents": None, **variables, **dict.fromkeys(self._loops, "")}

    def render(self, chat: Chat, marks: Marks | None = None, add_generation_prompt: bool = False) -> str:
        """The text of `chat`, with marks at the generation tags, or at the loops that `marks` name."""
        marked = "".join(self._run(self._marked, chat, marks, add_generation_prompt))
        if self._unmarked and self.unmark(marked) != "".join(
            self._run(self._unmarked, chat, None, add_generation_prompt)
        ):
            raise mask_unclear("the template goes on to edit the text of a generation block")
        return marked

    def render_pieces(self, chat: Chat, marks: Marks) -> tuple[str, list[int]]:
        """What `cut` makes of the rendering. A loop's marks are never joined to the text, which they would widen."""
        if self.tagged:
            return self.cut(self.render(chat))
        texts, starts, size = [], [0], 0
        for chunk in self._run(self._marked, chat, marks):
            if chunk == PASS or chunk == INNER:  # noqa: SIM109
                starts.append(size)
            else:
                texts.append(chunk)
                size += len(chunk)
        starts.append(size)
        return "".join(texts), starts

    def cut(self, marked: str) -> tuple[str, list[int]]:
        """The text without marks, and where each piece between them starts, followed by where the last one ends."""
        pieces = cut_at_tags(marked) if self.tagged else marked.replace(INNER, PASS).split(PASS)
        return "".join(pieces), [0, *accumulate(map(len, pieces))]

    def choose_marks(
        self, chat: Chat, has_own: Callable[[str], bool], has_other: Callable[[str], bool]
    ) -> tuple[Marks, str]:
        """Marks for the loops that matter in `chat`, and its rendering with them.

        `has_own` tests for the assistant's text, and `has_other` for any other. The rest of the loops go unmarked, so
        it makes no difference how many tools or arguments they run over.
        """
        distinct = dict(zip(self._loops, _LOOP_MARKS, strict=False))
        text = self.render(chat, distinct)
        marks = {}
        for name, mark in distinct.items():
            pieces = text.split(mark)
            if self._loops[name] and any(map(has_own, pieces[1:-1])):
                marks[name] = PASS
            elif not self._loops[name] and any(map(has_other, pieces[1::2])):
                marks[name] = INNER
        for name, mark in distinct.items():
            text = text.replace(mark, marks.get(name, ""))
        return marks, text

    def unmark(self, marked: str) -> str:
        first, second = (OPEN, CLOSE) if self.tagged else (PASS, INNER)
        return marked.replace(first, "").replace(second, "")

    def _run(
        self, compiled: jinja2.Template, chat: Chat, marks: Marks | None, add_generation_prompt: bool = False
    ) -> list[str]:
        """All that the template prints, in order."""
        values = self._variables.copy()
        if chat.variables:
            values.update({name: value for name, value in chat.variables.items() if name in self.names})
        values["messages"], values["tools"] = chat.messages, chat.tools
        values["add_generation_prompt"] = add_generation_prompt
        if marks:
            values.update(marks)
        try:
            return list(compiled.root_render_func(Context(compiled.environment, values, None, compiled.blocks)))
        except Exception as error:  # A template can fail in any way that Python can.
            detail = f"the chat template rejects it: {excerpt(str(error), 200)}"
            raise BadRecord("template-error", detail, fault=False) from None

    def _mark_loops(self, parent: nodes.Node, outermost: bool) -> None:
        """Mark the loops that print straight to the output, where a mark cannot change what the template does."""
        for field in ("body", "elif_", "else_"):
            marked: list[nodes.Node] = []
            for node in getattr(parent, field, ()):
                if _is_capture(node):
                    marked.append(node)
                elif not isinstance(node, nodes.For) or not node.find(nodes.Output):
                    self._mark_loops(node, outermost)
                    marked.append(node)
                else:
                    name = f"_streampack_loop_{len(self._loops)}"
                    self._loops[name] = outermost
                    mark = nodes.Output([nodes.Name(name, "load", lineno=1)], lineno=1)
                    if outermost:
                        self._mark_loops(node, outermost=False)
                        node.body.insert(0, mark)
                    marked += [node, mark] if outermost else [mark, node, mark]
            if marked:
                setattr(parent, field, marked)


def cut_at_tags(marked: str) -> list[str]:
    """The pieces of a rendering, of which the odd ones lie in generation blocks. Blocks that touch or nest are one."""
    marked = marked.replace(CLOSE + OPEN, "")
    before, *opened = marked.split(OPEN)
    closed = [each.split(CLOSE) for each in opened]
    if CLOSE not in before and all(len(pair) == 2 for pair in closed):  # None nest, as is usual.
        return [before, *chain.from_iterable(closed)]
    pieces: list[list[str]] = [[]]
    depth = 0
    for part in _TAG_MARK.split(marked):
        if part not in (OPEN, CLOSE):
            pieces[-1].append(part)
            continue
        depth += 1 if part == OPEN else -1
        if depth < 0:
            break
        if depth == (part == OPEN):
            pieces.append([])
    if depth:
        raise mask_unclear("the template prints only part of a generation block")
    return ["".join(piece) for piece in pieces]


def _printing(mark: str) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(mark, lineno=1)], lineno=1)


def _is_capture(node: nodes.Node) -> bool:
    return isinstance(node, _CAPTURES) or (isinstance(node, nodes.For) and node.recursive)


def _captures(tree: nodes.Node) -> Iterator[nodes.Node]:
    return filter(_is_capture, tree.find_all(nodes.Stmt))
