"""A recipe's YAML."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from stream.errors import SettingsError, keywords_in, unknown_name
from stream.options import Options
from stream.recipes import SOURCE_KEYS, Recipe, RecipeSource
from stream.settings import PathLike

_PATH_KEYS = ("chat_template", "prepare", "rejects", "output", "out_dir", "stats")


class CommandOptions(msgspec.Struct):
    """The options that only the command has."""

    output: str | None = None
    out_dir: str | None = None
    stats: str | None = None
    ray: str | None = None
    ray_shards: int | None = None
    quiet: bool = False


class _Source(msgspec.Struct):
    name: str | int
    inputs: str | list[str]
    weight: float | None = None
    epochs: int = 1


class _File(CommandOptions, kw_only=True):
    mix: list[_Source]


def load_recipe(path: PathLike) -> Recipe:
    """From YAML. Its paths are relative to the file. Keys that only the command has, such as out_dir, are unused."""
    return read_recipe(path)[0]


def read_recipe(path: PathLike) -> tuple[Recipe, CommandOptions]:
    folder = os.path.dirname(path)
    try:
        text = Path(path).read_bytes()
        _check_keys(yaml.compose(text, yaml.SafeLoader), [*_File.__struct_fields__, *Options.__annotations__])
        plain = _with_paths(msgspec.yaml.decode(text, type=dict[str, Any]), folder)
        # Not strict, since YAML takes 1e9 and 5e-3 for text.
        checked = msgspec.convert(plain, _File, strict=False)
        mix = [
            RecipeSource(
                str(each.name),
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
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise SettingsError(f"bad YAML: {error.problem}", f"{path}: {line}") from None
    except (yaml.YAMLError, msgspec.DecodeError, SettingsError, ValueError, RecursionError) as error:
        raise SettingsError(keywords_in(" ".join(str(error).split())), f"{path}: ") from None


def _check_keys(node: Any, known: Iterable[str] | None) -> None:
    """YAML's own reader would let the second of two equal keys win, unnoticed."""
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in seen:
            raise SettingsError(f"line {line}: the key {name!r} comes twice")
        seen.add(name)
        if known is not None and name not in (*known, "<<", *Options.__annotations__):
            raise SettingsError(f"line {line}: {unknown_name('key', name, known)}")
        for source in value.value if name == "mix" and isinstance(value, yaml.SequenceNode) else ():
            _check_keys(source, SOURCE_KEYS)


def _rest(keys: dict[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in kind.__struct_fields__}


def _with_paths(keys: dict[str, Any], folder: str) -> dict[str, Any]:
    paths = {key: _path(folder, keys[key]) for key in _PATH_KEYS if isinstance(keys.get(key), str)}
    name = keys.get("tokenizer")
    if isinstance(name, str) and name != "bytes" and (name.startswith(".") or os.path.exists(_path(folder, name))):
        paths["tokenizer"] = os.path.join(folder, os.path.expanduser(name))
    return keys | paths


def _path(folder: str, name: str) -> str:
    is_local = name != "-" and not re.match(r"[\w+.-]+://", name)
    return os.path.normpath(os.path.join(folder, os.path.expanduser(name))) if is_local else name


def _pattern(folder: str, name: str) -> str:
    """The recipe's own folder is never a glob, whatever characters it holds."""
    path = _path(folder, name)
    return path if os.path.lexists(path) else _path(glob.escape(folder), name)
