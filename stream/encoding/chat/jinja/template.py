"""A compiled chat template whose output can carry marks at its loops.

A mark is a lone surrogate. No valid text holds one, so nothing in the data can imitate it.
"""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from stream.encoding.chat.jinja.sandbox import Sandbox
from stream.encoding.chat.markers import MARKER
from stream.errors import BadRecord, SettingsError, excerpt
from stream.model.records import Chat, content_text

MARK = "\ud802"

# What a rendering sets beside the conversation's own variables: a thinking mode, and the loops to mark.
Variables = Mapping[str, Any]

_LOOP_MARKS = [chr(code) for code in range(0xDC00, 0xE000)]  # One for each loop, to find out which those are.
_CUE = re.compile(rf"{MARKER}|(?<![^\s])/\w+")
# What these print becomes a value, which the template may go on to trim, measure or compare.
_CAPTURES = (nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Block)


class Template:
    """`names` are the variables that the template reads, and `given` those that the run sets.

    `words` are the strings that its expressions spell, and `keys` all by which it could look into a turn.
    """

    def __init__(self, source: str, variables: Variables, date: datetime.date) -> None:
        self.source = source
        sandbox = Sandbox(date)
        # Each loop prints a variable of its own, empty unless a rendering sets it. True for an outermost loop.
        self._loops: dict[str, bool] = {}
        self._cues: dict[str, set[str]] = {}
        try:
            tree = sandbox.read(source)
            self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self.words = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.keys = self.words | {node.attr for node in tree.find_all(nodes.Getattr)}
            for cue in _cues(tree):
                self._cues.setdefault(cue[0], set()).add(cue)
            self._mark_loops(tree, outermost=True)
            self._compiled = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise SettingsError(f"the chat template is not valid: {line}{error}") from error
        self.given = frozenset(variables)
        self._variables = {**sandbox.globals, "documents": None, **variables, **dict.fromkeys(self._loops, "")}

    def render(self, chat: Chat, variables: Variables | None = None, *, prompts: bool = False) -> str:
        """With `prompts`, the text ends in the generation prompt."""
        return "".join(self._run(chat, variables, prompts))

    def render_pieces(self, chat: Chat, variables: Variables) -> tuple[str, list[int]]:
        """The text, and where its start, each mark and its end lie. Marks are never joined to it, which they widen."""
        texts, places, size = [], [0], 0
        for chunk in self._run(chat, variables, False):
            if chunk == MARK:
                places.append(size)
            else:
                texts.append(chunk)
                size += len(chunk)
        places.append(size)
        return "".join(texts), places

    def marks_for(self, chat: Chat, has_own: Callable[[str], bool], has_other: Callable[[str], bool]) -> Variables:
        """The variables that mark the loops which matter in `chat`.

        `has_own` tests for the assistant's text, and `has_other` for any other. Each pass of a loop over answers is
        marked, and both ends of a loop within it that prints tool results. The rest go unmarked, so it makes no
        difference how many tools or arguments they run over.
        """
        distinct = dict(zip(self._loops, _LOOP_MARKS, strict=False))
        text, marked = self.render(chat, distinct), {}
        for name, mark in distinct.items():
            pieces = text.split(mark)
            if any(map(has_own, pieces[1:-1])) if self._loops[name] else any(map(has_other, pieces[1::2])):
                marked[name] = MARK
        return marked

    def may_act_on(self, chat: Chat) -> bool:
        """Whether a turn spells something that the template looks for, such as `</think>`. No stand-in does."""
        for first, cues in self._cues.items():
            for message in chat.messages:
                content = content if type(content := message.get("content")) is str else content_text(message)
                # Looking for one character is many times faster than any search for more, and clears most texts.
                if first in content and any(cue in content for cue in cues):
                    return True
        return False

    def _run(self, chat: Chat, variables: Variables | None, prompts: bool) -> list[str]:
        """All that the template prints, in order."""
        compiled, values = self._compiled, self._variables.copy()
        if chat.variables:
            values.update({name: value for name, value in chat.variables.items() if name in self.names})
        values["messages"], values["tools"], values["add_generation_prompt"] = chat.messages, chat.tools, prompts
        if variables:
            values.update(variables)
        try:
            return list(compiled.root_render_func(Context(compiled.environment, values, None, compiled.blocks)))
        except Exception as error:  # A template can fail in any way that Python can.
            advice = "use a --chat-template that takes it, or --on-error skip leaves such records out"
            raise BadRecord("template-error", f"the chat template says {excerpt(str(error), 200)}; {advice}") from None

    def _mark_loops(self, parent: nodes.Node, outermost: bool) -> None:
        """Mark the loops that print straight to the output, where a mark cannot change what the template does."""
        for field in ("body", "elif_", "else_"):
            marked: list[nodes.Node] = []
            for node in getattr(parent, field, ()):
                if isinstance(node, _CAPTURES) or (isinstance(node, nodes.For) and node.recursive):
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


def _cues(tree: nodes.Template) -> Iterator[str]:
    """The markers and commands, such as `/no_think`, that a template compares, passes to a method or keeps."""
    for node in tree.find_all((nodes.Compare, nodes.Operand, nodes.Call, nodes.Filter, nodes.Assign)):
        is_function = isinstance(node, nodes.Call) and not isinstance(node.node, nodes.Getattr)
        for child in () if is_function else node.iter_child_nodes():
            if isinstance(child, nodes.Const) and isinstance(child.value, str):
                yield from _CUE.findall(child.value)
