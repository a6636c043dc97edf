"""Every package that the code imports is declared, so that none is there only because another happens to need it."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

import stream

ROOT = Path(stream.__file__).parent
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
DISTRIBUTIONS = {"yaml": "pyyaml", "huggingface_hub": "huggingface-hub"}


def imported(source):
    """Each package from outside that `source` imports, and the extra that it names for it."""
    for node in ast.walk(ast.parse(source)):
        found = []
        if isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found = [(node.module, None)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_extra", "import_module")):
            given = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
            found = [(*given, None)[:2]] if given else []
        for module, extra in found:
            if (top := module.partition(".")[0]) not in {*sys.stdlib_module_names, "stream"}:
                yield DISTRIBUTIONS.get(top, top), extra


def declared(extra=None):
    requirements = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements}


@pytest.fixture(scope="module")
def imports():
    return {each for path in ROOT.rglob("*.py") for each in imported(path.read_bytes())}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import os, yaml.loader, stream.cli", [("pyyaml", None)]),
        ("def f():\n    from fsspec.asyn import sync", [("fsspec", None)]),
        ("import_extra('pyarrow.parquet', 'parquet').read", [("pyarrow", "parquet")]),
        ("importlib.import_module('pandas')", [("pandas", None)]),
    ],
)
def test_every_form_of_import_is_seen(source, found):
    assert list(imported(source)) == found


def test_what_is_imported_is_a_dependency_or_in_the_extra_that_its_error_names(imports):
    assert {(package, extra) for package, extra in imports if package not in declared() | declared(extra)} == set()


def test_every_dependency_is_imported(imports):
    assert declared() - {package for package, _ in imports} == set()


def test_each_scheme_names_the_extra_that_serves_it():
    from stream.storage.clients import _SCHEMES

    assert {(module, extra) for module, extra in _SCHEMES.values() if module not in declared(extra)} == set()
