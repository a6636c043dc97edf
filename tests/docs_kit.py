"""Follows a page of the manual as a reader would, in a folder of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def follow(page, folder):
    """Saves its YAML, runs its Python, and holds each `$` command to the output shown, where `...` is any text."""
    shutil.copytree(ROOT / "docs/examples", folder / "docs/examples")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True, "timeout": 600}
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = ""
    for lead, kind, block in re.findall(r"(?ms)([^\n]*)\n\n```(\w+)\n(.*?)^```", (ROOT / page).read_text()):
        if kind == "yaml":
            (folder / re.search(r"`(.+)`:$", lead)[1].rpartition("`")[2]).write_text(block)
        elif kind == "python":
            done = subprocess.run([sys.executable, "-c", block], **options)
            assert done.returncode == 0, done.stdout
            printed += done.stdout
        elif kind == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
                done = subprocess.run(command, shell=True, **options)
                pattern = ".*".join(map(re.escape, _spaced(shown).split("...")))
                assert re.fullmatch(pattern, _spaced(done.stdout), re.DOTALL), f"{command}\n{done.stdout}"
                assert bool(done.returncode) == ("error:" in shown), done.stdout
    return printed


def _spaced(text):
    """Columns may be wider or narrower, and the time and the engine vary."""
    return " ".join(re.sub(r"(?m)^time .*", "time", text).split()).replace(" ...", "...").replace("... ", "...")
