"""Compiles a template so that its commonest look-ups are made on the spot, with no call to the sandbox.

Each is made only on an exact built-in type, and only by a name that the sandbox would allow. Any other value goes to
the sandbox. So `loop.first` becomes:

    value.first if type(value := loop) is LoopContext else environment.getattr(value, "first")
"""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last", "length", "revindex", "revindex0"})
# The methods that only read. A string's `format` is not one of them, since it looks up attributes.
_READING_METHODS = {
    **dict.fromkeys(("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"), "str"),
    **dict.fromkeys(("get", "items"), "dict"),
}


class InliningGenerator(CodeGenerator):
    """`value` is no name of a template's, all of which Jinja prefixes."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        general = f"environment.getattr(value, {name!r})"
        if name in _LOOP_ATTRIBUTES:
            self._choose(node.node, frame, "LoopContext", f"value.{name}", general)
        elif name not in DICT_ATTRIBUTES:
            self._choose(node.node, frame, "dict", _entry(name), general)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(key := node.arg.value) is str and key not in DICT_ATTRIBUTES:
            self._choose(node.node, frame, "dict", _entry(key), f"environment.getitem(value, {key!r})")
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        if (
            not isinstance(method, nodes.Getattr)
            or method.attr not in _READING_METHODS
            or (forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs)
            or not all(isinstance(each, nodes.Const) and type(each.value) in (str, int) for each in node.args)
        ):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        name, arguments = method.attr, ", ".join(repr(each.as_const()) for each in node.args)
        general = f"environment.call(context, environment.getattr(value, {name!r}), {arguments})"
        self._choose(method.node, frame, _READING_METHODS[name], f"value.{name}({arguments})", general)

    def _choose(self, holder: nodes.Expr, frame: Frame, kind: str, quick: str, general: str) -> None:
        self.write(f"({quick} if type(value := ")
        self.visit(holder, frame)
        self.write(f") is {kind} else {general})")


def _entry(key: str) -> str:
    return f"(value[{key!r}] if {key!r} in value else Undefined(None, value, {key!r}))"
