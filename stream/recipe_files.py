"""A recipe's YAML."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from stream.errors import SettingsError, keywords_in, unknown_name
from stream.options import Options
from stream.recipes import SOURCE_KEYS, Recipe, RecipeSource
from stream.settings import PathLike

_PATH_KEYS = ("chat_template", "prepare", "rejects", "output", "out_dir", "stats")
# YAML would take a source or folder named no, 2024 or 1.10 for something other than text.
_TEXT_KEYS = ("name", "inputs", "out_dir")
_UNQUOTED_TYPES = (int, int | None, float, float | None, bool, bool | None)
_YAML_SLIPS = {
    rb"(?m)^ *\t": "indent with spaces, not tabs",
    rb"\xc2\xa0": "there is a no-break space, which is no space to YAML",
    rb"```": "remove the ``` of Markdown",
}
_TAG = "tag:yaml.org,2002:"
_MOST_LEVELS = 100
# The characters that all aliases together may stand for, where each value counts for some beside its own.
_MOST_REPEATED = 16 << 20
_VALUE_WEIGHT = 16


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Numbers are decimal, as in a flag. To PyYAML, 010 is 8, 70:30 is 4230 and 1e3 is text."""

    def number(self, node: Any) -> int | float | str:
        text: str = node.value
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            return int(float(text)) if "e" in text.lower() and float(text).is_integer() else float(text)
        return text


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"\d+\.?\d*([eE][-+]?\d+)?$"), list("0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.number)
_Loader.add_constructor(f"{_TAG}float", _Loader.number)
_Loader.add_constructor(f"{_TAG}timestamp", _Loader.construct_yaml_str)


class CommandOptions(msgspec.Struct):
    """The options that only the command has."""

    output: str | None = None
    out_dir: str | None = None
    stats: str | None = None
    ray: str | None = None
    ray_shards: Annotated[int, msgspec.Meta(ge=1)] | None = None
    quiet: bool = False


class _Source(msgspec.Struct):
    name: str
    inputs: str | list[str]
    weight: float | None = None
    epochs: int | float = 1


class _File(CommandOptions, kw_only=True):
    mix: list[_Source]


def load_recipe(path: PathLike) -> Recipe:
    """From YAML. Its paths are relative to the file. Keys that only the command has, such as out_dir, are unused."""
    return read_recipe(path)[0]


def read_recipe(path: PathLike) -> tuple[Recipe, CommandOptions]:
    path = os.path.expanduser(path)
    folder = os.path.dirname(path)
    try:
        plain = _with_paths(_decoded(text := Path(path).read_bytes()), folder)
        # Not strict, so that a weight may stand in quotes.
        checked = msgspec.convert(plain, _File, strict=False)
        mix = [
            RecipeSource(
                each.name,
                [_pattern(folder, one) for one in ([each.inputs] if isinstance(each.inputs, str) else each.inputs)],
                weight=each.weight,
                epochs=each.epochs,
                **_rest(_with_paths(keys, folder), _Source),
            )
            for each, keys in zip(checked.mix, plain["mix"], strict=True)
        ]
        return Recipe(mix, **_rest(plain, _File)), checked
    except OSError as error:
        raise SettingsError(f"cannot read the recipe: {error.strerror}", f"{path}: ") from None
    except yaml.MarkedYAMLError as error:
        raise _bad_yaml(error, path, text) from None
    except (yaml.YAMLError, msgspec.DecodeError, SettingsError, ValueError, RecursionError) as error:
        raise SettingsError(keywords_in(" ".join(str(error).split())), f"{path}: ") from None


def _bad_yaml(error: Any, path: str, text: bytes) -> SettingsError:
    """YAML's own messages do not name the characters that cannot be seen. It notices some only a line later."""
    number = error.problem_mark.line if error.problem_mark else None
    near = b"\n".join(text.splitlines()[max(0, number - 1) : number + 1]) if number is not None else b""
    advice = [each for pattern, each in _YAML_SLIPS.items() if re.search(pattern, near)]
    advice += ["a value that starts with * needs quotes"] * ("alias" in f"{error.context} {error.problem}")
    line = "" if number is None else f"line {number + 1}: "
    return SettingsError("; ".join([f"bad YAML: {error.problem}", *advice]), f"{path}: {line}")


def _decoded(text: bytes) -> dict[str, Any]:
    _check_size(text)
    loader = _Loader(text)
    root = loader.get_single_node()
    _check_keys(root, [*_File.__struct_fields__, *Options.__annotations__])
    plain = root and loader.construct_document(root)
    mix = plain.get("mix") if isinstance(plain, dict) else None
    if not isinstance(mix, list) or not all(isinstance(each, dict) for each in mix):
        raise SettingsError("a recipe needs the key 'mix': a list of sources, each with 'name' and 'inputs'")
    return plain  # type: ignore[no-any-return]


def _check_size(text: bytes) -> None:
    """Aliases of aliases let a few lines stand for gigabytes, and deep nesting overflows the stack of YAML's reader."""
    sizes: dict[str | None, float] = {}
    # Each list or mapping that has yet to end: its anchor, and the size of all before it.
    opened: list[tuple[str | None, float]] = []
    written = repeated = 0.0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            repeated += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _VALUE_WEIGHT + len(event.value)
            written += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, written + repeated))
            sizes[event.anchor] = math.inf  # An alias within it would repeat it without end.
            written += _VALUE_WEIGHT
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = written + repeated - before
        line = event.start_mark.line + 1
        if repeated > _MOST_REPEATED:
            raise SettingsError(f"line {line}: the aliases stand for more than {_MOST_REPEATED >> 20} MiB")
        if len(opened) > _MOST_LEVELS:
            raise SettingsError(f"line {line}: the values are nested more than {_MOST_LEVELS} levels deep")


def _check_keys(node: Any, known: Iterable[str]) -> None:
    """YAML's own reader would let the second of two equal keys win, unnoticed."""
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in seen:
            raise SettingsError(f"line {line}: the key {name!r} comes twice")
        seen.add(name)
        if name not in (*known, "<<", *Options.__annotations__):
            raise SettingsError(f"line {line}: {unknown_name('key', name, known)}")
        for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if name == "mix" and isinstance(value, yaml.SequenceNode):
                _check_keys(item, SOURCE_KEYS)
            elif isinstance(item, yaml.ScalarNode) and item.tag != f"{_TAG}null":
                if not item.value and name in (*_TEXT_KEYS, *_PATH_KEYS):  # It would stand for the recipe's folder.
                    raise SettingsError(f"line {line}: {name} is empty")
                if name in _TEXT_KEYS:
                    item.tag = f"{_TAG}str"


def _rest(keys: dict[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {key: _unquoted(key, value) for key, value in keys.items() if key not in kind.__struct_fields__}


def _unquoted(key: str, value: Any) -> Any:
    """Programs that fill in a recipe put numbers in quotes. `Settings` says what is wrong with any other text."""
    if isinstance(value, str) and (kind := Options.__annotations__.get(key)) in _UNQUOTED_TYPES:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, kind, strict=False)
    return value


def _with_paths(keys: dict[str, Any], folder: str) -> dict[str, Any]:
    paths = {key: _path(folder, keys[key]) for key in _PATH_KEYS if isinstance(keys.get(key), str)}
    name = keys.get("tokenizer")
    if not isinstance(name, str | None):
        raise SettingsError(f"tokenizer: expected a hub id or a path, not {name!r}")
    # What lies in the working folder must not stand in for what is missing beside the recipe.
    if name and name != "bytes" and (name[0] == "." or any(map(os.path.exists, (name, _path(folder, name))))):
        paths["tokenizer"] = os.path.join(folder, os.path.expanduser(name))
    return keys | paths


def _path(folder: str, name: str, escape: Callable[[str], str] = str) -> str:
    if name == "-" or re.match(r"[\w+.-]+://", name):
        return name
    # The parent of a linked folder is not the folder that holds the link.
    if ".." in Path(folder, name).parts and os.path.realpath(folder) != os.path.abspath(folder):
        folder = os.path.realpath(folder)
    return os.path.normpath(os.path.join(escape(folder), os.path.expanduser(name)))


def _pattern(folder: str, name: str) -> str:
    """The recipe's own folder is never a glob, whatever characters it holds."""
    path = _path(folder, name)
    return path if os.path.lexists(path) else _path(folder, name, glob.escape)
