"""A user's function that is named as FILE.py:NAME."""

import hashlib
import sys
import traceback
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any


class FileFunction:
    """The file is read once. Its text goes to other processes, and its checksum into `__name__`, which a run pins."""

    def __init__(self, spelled: str) -> None:
        self._path, _, self._name = spelled.rpartition(":")
        if not self._path or not self._name.isidentifier():
            raise ValueError(f"expected FILE.py:NAME, not {spelled!r}")
        try:
            self._source = Path(self._path).expanduser().read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {self._path}: {error.strerror}") from None
        self._digest = hashlib.sha256(self._source).hexdigest()[:16]
        self.__name__ = f"{self._name} in a file with checksum {self._digest}"
        if not callable(self._function):
            raise ValueError(f"{self._path} has no function {self._name}")

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        module = sys.modules[f"streampack_{self._digest}"] = ModuleType(f"streampack_{self._digest}")
        module.__file__ = self._path
        try:
            exec(compile(self._source, self._path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise ValueError(self.failure(error)) from error
        return getattr(module, self._name, None)  # type: ignore[return-value]

    def __call__(self, record: Any) -> Any:
        return self._function(record)

    def failure(self, error: BaseException) -> str:
        """One line in place of a traceback."""
        frames = traceback.walk_tb(error.__traceback__)
        places = [f" line {line}" for frame, line in frames if frame.f_code.co_filename == self._path]
        return f"{self._path}{''.join(places[-1:])} raised {type(error).__name__}: {error}".removesuffix(": ")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}
