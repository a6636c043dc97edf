"""A folder in an object store. It relies on two things: an object appears whole, and is seen once it is written."""

import asyncio
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from stream.errors import ResumeError, SettingsError, import_extra
from stream.storage.clients import filesystem_of, is_web, public_name
from stream.storage.failures import Refused, os_errors
from stream.storage.remote import download, remote_input
from stream.storage.retry import Patience, Result, Retries, in_thread, retried

# How long a run that is being stopped waits for a store that gives no sign of life.
_GRACE_SECONDS = 4
# How often it asks for one during an upload.
_PULSE_SECONDS = 0.5
# No library times out a request whose body is not being taken. An upload gets these seconds, and more for its size.
_UPLOAD_SECONDS = 120
_SLOWEST_BYTES_PER_SECOND = 20_000
# From this size on, s3fs and gcsfs upload in pieces.
_LARGE_BYTES = 100 << 20


def _require_scheme(url: str) -> None:
    if not url.startswith(("s3://", "gs://")):
        raise SettingsError(f"{public_name(url)}: only s3:// and gs:// URLs can be written to")


def require_writable(url: str, stopping: Callable[[], bool]) -> None:
    """Begin an upload to `url` and call it off. That takes the right to write there, and changes no object."""
    _require_scheme(url)

    async def rehearse(store: Any) -> None:
        bucket, key, _ = store.split_path(url)
        if url.startswith("s3://"):
            begun = await store._call_s3("create_multipart_upload", Bucket=bucket, Key=key)
            ending = store._call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=begun["UploadId"])
        else:
            ending = store._call("DELETE", await import_extra("gcsfs.core", "gcs").initiate_upload(store, bucket, key))
        with suppress(Exception):  # That is a right of its own, which writing does not need.
            await ending

    retried(partial(_on_loop, url, rehearse), Retries(url), Patience(stopping))


def upload(files: list[Path], folder_url: str, stopping: Callable[[], bool]) -> None:
    """Put `files` in the folder under their own names, in order. They are no checkpoint, so a stop does not wait."""
    store = RemoteStore(folder_url, stopping, waits=False)
    for file in files:
        if file.suffix == ".idx":  # An old index must never describe new tokens.
            store.remove(file.name)
    for file in files:
        store.stage(file, file.name)


def _on_loop(url: str, work: Callable[[Any], Coroutine[Any, Any, Result]]) -> Future[Result]:
    """Begin work with fsspec's coroutines. Unlike a thread it can be cancelled, so that it sends nothing later."""
    store = filesystem_of(url)
    return asyncio.run_coroutine_threadsafe(work(store), store.loop)


class _UploadWatch:
    """Tells a long upload from a stalled store. Nothing reports its progress, so small requests are sent beside it."""

    def __init__(self, url: str, size: int, patience: Patience) -> None:
        self._url = url
        self._seconds = size / _SLOWEST_BYTES_PER_SECOND
        self._patience = patience
        self._pulse: Future[None] | None = None

    def __call__(self, seconds: float) -> None:
        if seconds > _UPLOAD_SECONDS + self._seconds:
            raise OSError(f"the store did not answer for {seconds:.0f} seconds")
        if self._pulse is not None and self._pulse.done():
            if self._pulse.exception() is None:
                self._patience.answered()
            self._pulse = None
        if self._pulse is None and seconds < self._seconds and self._patience.stopping():
            self._pulse = _on_loop(self._url, self._ask)

    async def _ask(self, store: Any) -> None:
        await asyncio.sleep(_PULSE_SECONDS)
        with suppress(FileNotFoundError, Refused), os_errors():
            await store._info(self._url)

    def close(self) -> None:
        if self._pulse is not None:
            self._pulse.cancel()


class RemoteStore:
    """There is no rename, so a part has its final name before it is committed: the manifest says which ones count.

    Nor is there a lock. The newest writer takes the folder, and the one before stops at its next change to it.

    Once `stopping` is true, it `waits` only while the store answers. After it has raised Stopped, every call does.
    """

    def __init__(self, url: str, stopping: Callable[[], bool] = lambda: False, *, waits: bool = True) -> None:
        self._url = url.rstrip("/")
        self._patience = Patience(stopping, _GRACE_SECONDS if waits else 0)
        self._lock: str | None = None
        self._token = b""

    def sizes(self, folder: str = "") -> dict[str, int]:
        if is_web(self._url):
            raise SettingsError(f"{public_name(self._url)}: a folder cannot be listed over HTTP")
        url = f"{self._url}/{folder}".rstrip("/")
        with suppress(FileNotFoundError):
            entries = self._ask(url, lambda store: store.ls(url, detail=True))
            # The store's console may have made an empty object that stands for the folder itself.
            own = url.partition("://")[2]
            entries = [entry for entry in entries if entry["name"].rstrip("/") != own or entry["size"]]
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}
        return {}

    def names(self) -> list[str]:
        return list(self.sizes())

    def read(self, name: str) -> bytes | None:
        url = f"{self._url}/{name}"
        with suppress(FileNotFoundError):
            if url.startswith("hf://"):  # Its `cat_file` would list the whole folder for each file.
                return b"".join(download(remote_input(url, self._patience), self._patience))
            return bytes(self._ask(url, lambda store: store.cat_file(url)))
        return None

    @contextmanager
    def fetched(self, names: list[str]) -> Iterator[list[Path]]:
        with tempfile.TemporaryDirectory(prefix="streampack-") as scratch:
            paths = [Path(scratch, Path(name).name) for name in names]
            for name, path in zip(names, paths, strict=True):
                with os_errors():
                    stored = remote_input(f"{self._url}/{name}", self._patience)
                with path.open("wb") as file:
                    file.writelines(download(stored, self._patience))
            yield paths

    @contextmanager
    def claim(self, private: str) -> Iterator[Path]:
        _require_scheme(self._url)
        # The token stays when the run ends. It is what marks the folder as an output.
        lock, token = f"{private}/lock", secrets.token_hex(16).encode()
        self._lock = None
        self.replace(lock, token)
        self._lock, self._token = lock, token
        with tempfile.TemporaryDirectory(prefix="streampack-") as scratch:
            yield Path(scratch)

    def replace(self, name: str, content: bytes) -> None:
        self._change(name, len(content), lambda store, url: store._pipe_file(url, content))

    def stage(self, file: Path, name: str) -> None:
        self._change(name, file.stat().st_size, lambda store, url: store._put_file(str(file), url))
        file.unlink()  # The local disk holds one part at a time.

    def reveal(self, name: str) -> None:
        pass

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._change(name, 0, lambda store, url: store._rm_file(url))

    def remove_claimed(self) -> None:
        assert self._lock
        private = self._lock.removesuffix("/lock")
        for name in sorted(self.sizes(private), key=lambda name: name == "lock"):  # Each change looks at the lock.
            self.remove(f"{private}/{name}")

    def _ask(self, url: str, request: Callable[[Any], Result]) -> Result:
        return retried(
            lambda: in_thread(partial(request, filesystem_of(url))), Retries(public_name(url)), self._patience
        )

    def _change(self, name: str, size: int, request: Callable[[Any, str], Awaitable[object]]) -> None:
        url = f"{self._url}/{name}"

        def begin() -> Future[None]:
            uploader = filesystem_of(url, "large uploads" if size >= _LARGE_BYTES else "any")

            async def attempt(store: Any) -> None:
                await self._require_claim(store)  # Each time, since another writer may come during an outage.
                await request(uploader, url)

            return _on_loop(url, attempt)

        with closing(_UploadWatch(url, size, self._patience)) as watch:
            retried(begin, Retries(url), self._patience, watch)

    async def _require_claim(self, store: Any) -> None:
        with suppress(FileNotFoundError):
            if self._lock is None or await store._cat_file(f"{self._url}/{self._lock}") == self._token:
                return
        raise ResumeError(f"{self._url}: another process has taken over writing to this folder")
