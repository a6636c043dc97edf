"""Writes the standard library's documentation strings as compressed JSONL: real text that every machine has.

python scripts/docstrings.py OUT.jsonl.zst
"""

import ast
import json
import sys
import sysconfig
from pathlib import Path

import zstandard

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)

with zstandard.open(sys.argv[1], "wt", encoding="utf-8") as output:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
                output.write(json.dumps({"text": text}) + "\n")
