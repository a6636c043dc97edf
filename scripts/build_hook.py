"""Compiles the bin manager's core into the wheel with mypyc, from the same Python source, and two modules in C.

The build happens in a temporary copy and editable installs skip it, so no compiled module can shadow edited source.
Without a C compiler the wheel is plain Python.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILED = ["stream/packing/tree.py", "stream/packing/open_bins.py", "stream/packing/placer.py"]
NATIVE = ["stream/formats/native_ints.c", "stream/tokenizer/engines/builtin/native.c"]
SETUP = f"""
from mypyc.build import mypycify
from setuptools import Extension, setup

modules = mypycify(["--ignore-missing-imports", *{COMPILED}], debug_level="0", group_name="stream.packing.core")
modules += [Extension(path.removesuffix(".c").replace("/", "."), [path]) for path in {NATIVE}]
setup(name="core", packages=[], ext_modules=modules, script_args=["--quiet", "build_ext", "--inplace"])
"""


class CompileCore(BuildHookInterface):
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self.scratch = Path(tempfile.mkdtemp())
        headers = (path.relative_to(self.root) for path in Path(self.root, "stream").rglob("*.h"))
        for name in map(Path, (*COMPILED, *NATIVE, *headers)):
            (self.scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.root / name, self.scratch / name)
            for package in name.parents[:-1]:
                (self.scratch / package / "__init__.py").touch()
        built = subprocess.run([sys.executable, "-c", SETUP], cwd=self.scratch, capture_output=True, text=True)
        if built.returncode:
            self.app.display_warning(f"Not compiling, so streampack will be slower:\n{built.stdout}{built.stderr}")
            return
        for module in (self.scratch / "stream").rglob("*.so"):
            build_data["force_include"][str(module)] = str(module.relative_to(self.scratch))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch is not None:
            shutil.rmtree(self.scratch)
