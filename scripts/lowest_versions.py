"""Prints each requirement of pyproject.toml pinned to its lower bound, as a constraints file for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name, extra in project["optional-dependencies"].items() if name != "test" for each in extra]
for requirement in project["dependencies"] + extras:
    if not (bounded := re.match(r"([\w.-]+)(\[.*\])?>=([\d.]+)", requirement)):
        raise SystemExit(f"{requirement} has no lower bound")
    print(f"{bounded[1]}=={bounded[3]}")
