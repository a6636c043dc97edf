"""What a path or URL names, and the check that no output overwrites an input."""

import os
import re
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath

from stream.errors import DataError
from stream.settings import PathLike

STDIN = "<stdin>"
# A folder that holds this one was written by streampack.
PRIVATE_FOLDER = ".streampack"

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_regular_or_new(path: PathLike) -> bool:
    """False for a folder, and for a device or pipe, which can be neither replaced nor cut back."""
    return os.path.isfile(path) or not os.path.exists(path)


def refuse_overwriting(inputs: list[str], outputs: Iterable[PathLike]) -> None:
    """Refuse an output file that is one of the named inputs under any name, or an output folder that holds one."""
    urls, real_folder = list(filter(is_url, inputs)), cache(os.path.realpath)
    for output in outputs:
        for name in urls:  # An output URL may come as a Path, which has lost a slash.
            if f"{PurePath(name)}/".startswith(f"{PurePath(output)}/"):
                raise DataError("this input would be overwritten by the output; choose another", name)
        if not (os.path.isfile(output) or os.path.isdir(output)):
            continue
        target, inside = os.stat(output), os.path.realpath(output) + os.sep
        for name in inputs:
            try:
                status = os.fstat(0) if name == STDIN else os.lstat(name)
                is_link = stat.S_ISLNK(status.st_mode)
                status = os.stat(name) if is_link else status
            except (OSError, ValueError):  # It is no local file, or has left. Reading it says what is wrong.
                continue
            folder, base = os.path.split(name)
            real = os.path.realpath(name) if is_link else os.path.join(real_folder(folder), base)
            if os.path.samestat(status, target) or (name != STDIN and real.startswith(inside)):
                raise DataError(f"this input would be overwritten by the output {output}; choose another", name)


def cache_folder() -> Path:
    """Where to keep what can be made again. For a user without a home, it is a place that cannot be written."""
    if named := os.environ.get("STREAMPACK_CACHE"):
        return Path(os.path.expanduser(named))
    caches = os.environ.get("XDG_CACHE_HOME", "")
    return Path("/", caches if os.path.isabs(caches) else os.path.expanduser("~/.cache"), "streampack")
