"""The fsspec client for a URL, set up so that a failure reaches our own retries at once, and is never passed over."""

import logging
import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Literal

import fsspec

from stream.errors import SettingsError, import_extra
from stream.storage.failures import Busy, failure_of
from stream.storage.retry import in_thread

Purpose = Literal["any", "versions", "ranges", "large uploads"]

# For each scheme, the module that serves it and the extra that installs that.
_SCHEMES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "http": ("aiohttp", "http"), "https": ("aiohttp", "http")}

_SILENT_SECONDS = 60
# The methods by which the hub's clients list, and how many of their items come with one request.
_HUB_LISTINGS = {"list_repo_tree": 50, "_iter_repo_tree_pages": 1}

# gcsfs logs a traceback for each error that it raises, which Python would print for want of a handler.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """A URL without what may be a secret."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0]) if url.lower().startswith("http") else url


def silence_limit() -> Any:
    """aiohttp's timeout for a server that says nothing. A long transfer is not limited."""
    return import_extra("aiohttp", "http").ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)


def filesystem_of(url: str, purpose: Purpose = "any") -> Any:
    """Ask each time: fsspec keeps its clients, and none survives a fork.

    The client for large uploads keeps its library's retries. They send one piece again, where ours would start over.
    """
    store = _client(url, purpose)
    store.isfile = partial(_is_file, store)
    return store


def _client(url: str, purpose: Purpose) -> Any:
    scheme = url.partition("://")[0]
    if scheme == "hf":
        return _hub_for_listing() if purpose == "any" else _hub_for_reading()
    if scheme not in _SCHEMES:
        raise SettingsError(f"{public_name(url)}: a URL must begin with s3://, gs://, hf://, https:// or http://")
    try:
        import_extra(*_SCHEMES[scheme])
    except SettingsError as error:
        raise SettingsError(str(error), f"{public_name(url)}: ") from error
    if is_web(url):
        session = {"auto_decompress": False, "requote_redirect_url": False, "trust_env": True}
        return fsspec.filesystem(scheme, encoded=True, client_kwargs=session)
    if purpose == "large uploads":
        return fsspec.filesystem(scheme, use_listings_cache=False)
    if scheme == "s3":
        config = _configured(scheme).get("config_kwargs", {}) | {"retries": {"total_max_attempts": 1}}
        store = fsspec.filesystem(scheme, use_listings_cache=False, config_kwargs=config)
        store.retries = 1
        store._walk = partial(type(store)._walk, store, on_error=_raise_unless_empty)
        return store
    given = _configured(scheme)
    # An object that is stored with `Content-Encoding: gzip` has a size and ranges only while it stays compressed.
    # aiohttp says that it accepts gzip, so Google sends it as it is stored.
    session = given.get("session_kwargs", {}) | {"raise_for_status": _check, "auto_decompress": purpose != "ranges"}
    # Before 2026.12, gcsfs has no timeout of its own.
    timeout = given.get("requests_timeout") or session.get("timeout") or silence_limit()
    return fsspec.filesystem(scheme, use_listings_cache=False, session_kwargs=session, requests_timeout=timeout)


def _hub_for_listing() -> Any:
    """A new one, since its cache of listings cannot be turned off and never expires."""
    hub = fsspec.filesystem("hf", skip_instance_cache=True)
    hub.walk = partial(hub.walk, on_error=_raise_unless_empty)  # The globs of older clients walk.
    # These requests have no timeout, and the session that could give them one is the user's too.
    api, paths_info = hub._api, hub._api.get_paths_info
    api.get_paths_info = lambda *given, **named: _in_time(partial(paths_info, *given, **named))
    for name, at_once in _HUB_LISTINGS.items():
        if hasattr(api, name):
            setattr(api, name, partial(_listed_in_time, getattr(api, name), at_once))
    return _forgetful(hub, "ls", "find")


def _listed_in_time(listing: Callable[..., Iterator[Any]], at_once: int, *given: Any, **named: Any) -> Iterator[Any]:
    items = iter(listing(*given, **named))
    while some := _in_time(lambda: list(islice(items, at_once))):
        yield from some


def _in_time(request: Callable[[], list[Any]]) -> list[Any]:
    if not wait([answer := in_thread(request)], _SILENT_SECONDS).done:
        raise TimeoutError(f"the hub gave no answer in {_SILENT_SECONDS} s")
    return answer.result()


def _hub_for_reading() -> Any:
    """This one is kept, and never lists. The option only keeps it apart from the user's own client."""
    hub = fsspec.filesystem("hf", use_listings_cache=False)
    hub.isdir = lambda path: False  # To make a file's address, it would list the whole folder.
    return _forgetful(hub, "resolve_path")


def _forgetful(hub: Any, *methods: str) -> Any:
    """A failure leaves nothing in the cache, which would keep half a listing, or that a repository is missing."""

    @contextmanager
    def forgetting() -> Iterator[None]:
        try:
            yield
        except Exception:
            hub.invalidate_cache()
            raise

    for name in methods:
        setattr(hub, name, forgetting()(partial(getattr(type(hub), name), hub)))
    return hub


def _is_file(store: Any, url: str) -> bool:
    """The libraries' own takes any failure for a no."""
    try:
        return bool(store.info(url)["type"] == "file")
    except FileNotFoundError:
        return False


def _raise_unless_empty(error: OSError) -> None:
    """For the walk of a glob, which would leave out each folder that it fails to list, and passes no `on_error` down.

    A folder with nothing in it is not found. A request that failed would be that error's cause.
    """
    if not isinstance(error, FileNotFoundError) or error.__cause__:
        raise error


def _configured(scheme: str) -> dict[str, Any]:
    """The user's options in fsspec's configuration. An argument replaces a group of them, so must include it."""
    given: dict[str, Any] = {}
    for alias in fsspec.get_filesystem_class(scheme).protocol:
        given |= fsspec.config.conf.get(alias, {})
    return given


async def _check(response: Any) -> None:
    """gcsfs would try these again by itself for half a minute, and drop their Retry-After."""
    if response.status in (401, 408, 429) or response.status >= 500:
        response.close()
        message = f"the store answered {response.status} {response.reason}"
        if response.status == 401 and "Authorization" in response.request_info.headers:
            raise Busy(message)  # The token may have expired on its way, and gcsfs renews it for the next request.
        raise failure_of(response.status, response.headers, message)
