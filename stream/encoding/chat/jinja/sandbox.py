"""The Jinja dialect that chat templates are written in. A template is untrusted code."""

import datetime
import json
from collections.abc import Iterable
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from stream.encoding.chat.jinja.inlined_lookups import DICT_ATTRIBUTES, InliningGenerator

_PLAIN_TYPES = (str, dict, list, LoopContext, Namespace)
_MOST_REMEMBERED = 1000
# `json.dumps` would make an encoder for each call.
_as_plain_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class _GenerationTag(Extension):
    """`{% generation %}` is only a scope, since the prompt and the stop token say what a model generates."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    """An environment for one template. Its overrides decide as the base class does, with less work on plain data."""

    code_generator_class = InliningGenerator

    def __init__(self, date: datetime.date) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
        self._safe_attributes: set[tuple[type, str]] = set()
        self.filters["tojson"] = _to_json
        midnight = datetime.datetime.combine(date, datetime.time())
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: midnight.strftime(format),
            dict=_dict,
            namespace=_namespace,
        )
        # Output must not vary between runs.
        del self.globals["lipsum"], self.filters["random"]

    def read(self, source: str) -> nodes.Template:
        """A template's syntax tree."""
        tree = self.parse(source)
        _refuse_private(target.attr for target in tree.find_all(nodes.NSRef))
        return tree

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (type(obj), attribute) in self._safe_attributes:
            try:
                return getattr(obj, attribute)
            except AttributeError:  # Namespaces differ in what they hold.
                pass
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        safe = super().is_safe_attribute(obj, attr, value)
        # A string's `format` methods must keep going through the base class, which wraps them.
        if (
            safe
            and type(obj) in _PLAIN_TYPES
            and "format" not in attr
            and len(self._safe_attributes) < _MOST_REMEMBERED
        ):
            self._safe_attributes.add((type(obj), attr))
        return safe

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if obj is _namespace or (type(obj) is BuiltinMethodType and type(obj.__self__) in _PLAIN_TYPES):
            # Jinja passes its own scopes along with every call.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return obj(*args, **kwargs)
        return super().call(context, obj, *args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if not (ensure_ascii or sort_keys) and indent is separators is None:
        return _as_plain_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


# Functions stand in for the classes, whose unbound methods would let a template change its input.
def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    return dict(*args, **kwargs)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    values = dict(*args, **kwargs)
    _refuse_private(values)
    return Namespace(values)


def _refuse_private(names: Iterable[object]) -> None:
    """A namespace answers for any attribute, so a private name could pose as one of Python's or Jinja's hooks."""
    for name in names:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold the private name {name!r}")
