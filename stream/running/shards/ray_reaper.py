"""Ends the processes of a Ray that the command started, if the command is killed.

The kernel ends Ray's main processes with the command, but their own children would linger for a minute. They all
inherit a variable, by which a small process finds them once its pipe from the command closes.
"""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stream.errors import import_extra

_VARIABLE = "STREAMPACK_RAY_OWNER"
# A process that was being started at that moment is found by a later sweep.
_SWEEPS, _SWEEP_SECONDS = 3, 0.5


@contextmanager
def reaping(scratch: str) -> Iterator[None]:
    """If this process dies within the block, so do all that it started there, and the folder `scratch` is removed."""
    token = secrets.token_hex(16)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, token, scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Ray brings its own psutil, and importing Ray has put that on the path.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Out of the reach of Ctrl-C.
    ) as reaper:
        # Without SPT_NOENV, a process that renames itself, as Ray's do, overwrites what others see of its variables.
        os.environ.update({_VARIABLE: token, "SPT_NOENV": "1"})
        try:
            yield
        finally:
            del os.environ[_VARIABLE]
            reaper.kill()


def _reap(token: str, scratch: str) -> None:
    psutil = import_extra("psutil", "ray")
    sys.stdin.buffer.read()
    for sweep in range(_SWEEPS):
        time.sleep(_SWEEP_SECONDS if sweep else 0)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(_VARIABLE) == token:
                    process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
