"""Joins a Ray, or starts one that stays on loopback and asks nothing of any other host."""

import logging
import os
import re
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stream.errors import DataError, SettingsError, import_extra
from stream.running.shards.ray_reaper import reaping

_CONNECT_SECONDS = 20
# Ray reads these when it is imported. Under `uv run` it would otherwise upload the working folder, data and all.
_ANY_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# On any system, this keeps Ray on loopback, and from finding its own address by a route to a public one.
_LOCAL_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Ray, and the variables that tasks must set. A Ray that was started here is gone afterwards."""
    is_local = address == "local"
    os.environ.update(_ANY_RAY | (_LOCAL_RAY if is_local else {}))
    ray = import_extra("ray", "ray")
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    on_sigterm, home = signal.getsignal(signal.SIGTERM), os.path.expanduser("~")
    with ExitStack() as stack:
        if is_local:
            # Even with usage reporting off, Ray asks the clouds' metadata addresses where it is running, unless a
            # cluster description lies in the home folder. So its own processes get a home with an empty one.
            ray_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="streampack-"))
            stack.enter_context(reaping(ray_home))
            Path(ray_home, "ray_bootstrap_config.yaml").write_text("{}\n")
            os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=ray_home)
            # Without a token Ray would make one there, and say so on stderr.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            # A TPU would also make it ask a metadata address. No data goes through the object store.
            options |= {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        stack.callback(ray.shutdown)
        try:
            # Ray itself would try a wrong address for minutes, with a warning each time.
            if head := re.fullmatch(r"([\w.-]+):(\d+)", address):
                socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()
            ray.init(address, **options)
        except Exception as error:
            raise SettingsError(f"--ray {address}: cannot use this Ray: {_first_line(error)}") from error
        finally:
            os.environ["HOME"] = home
            if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler exits without a checkpoint.
                signal.signal(signal.SIGTERM, on_sigterm)
        try:
            yield ray, {"HOME": home} if is_local else {}
        except ray.exceptions.RayTaskError:
            raise  # A bug, whose traceback is wanted.
        except ray.exceptions.RayError as error:
            raise DataError(f"Ray failed: {_first_line(error)}; run the command again to resume") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
