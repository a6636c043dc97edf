"""Imports go only downwards, including those inside functions and those for type checkers."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import stream

ROOT = Path(stream.__file__).parent
# From the top. Modules on one line may import each other, though not in a circle.
LAYERS = [
    "__init__ __main__ stages torch nemo",
    "cli",
    "running",
    "planning",
    "dataset",
    "writing",
    "stored",
    "formats",
    "packing",
    "encoding",
    "tokenizer",
    "parsing",
    "reading",
    "storage",
    "model",
    "recipes recipe_files",
    "settings options functions errors threads",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imported(source, package):
    """The line and the folder or top module of each import from this package."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for top, second, *_ in (f"{name}.".split(".") for name in names):
            if top == "stream":
                yield node.lineno, second if second in DEPTH else "__init__"


@pytest.fixture(scope="module")
def imports():
    """The importer, the imported and the place, wherever the first two differ."""
    found = []
    for path in sorted(ROOT.rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for line, target in imported(path.read_bytes(), ".".join(["stream", *parts[:-1]])):
            if target != parts[0]:
                found.append((parts[0], target, f"{'/'.join(parts)}.py:{line}"))
    return found


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("def f():\n    import stream.cli.commands", "cli"),
        ("if TYPE_CHECKING:\n    from stream.running.run import Run", "running"),
        ("from stream import torch", "torch"),
        ("from stream import Bin", "__init__"),
        ("import os, stream", "__init__"),
        ("from ..writing import file", "writing"),
    ],
)
def test_every_form_of_import_is_seen(source, target):
    assert [name for _, name in imported(source, "stream.model")] == [target]


def test_every_folder_and_top_module_has_a_layer():
    assert {path.relative_to(ROOT).with_suffix("").parts[0] for path in ROOT.rglob("*.py")} == DEPTH.keys()


def test_imports_go_only_downwards(imports):
    assert imports
    assert [f"{place} imports {target}" for own, target, place in imports if DEPTH[target] < DEPTH[own]] == []


def test_no_folders_import_each_other(imports):
    graph = {name: {target for own, target, _ in imports if own == name} for name in DEPTH}
    assert set(TopologicalSorter(graph).static_order()) == DEPTH.keys()  # A circle raises CycleError, which names it.
