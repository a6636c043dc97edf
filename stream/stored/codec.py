"""Manifests, checkpoints and saved states, to the bytes of the newest format and from those of any."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from stream.errors import ResumeError
from stream.model.positions import InputPosition
from stream.stored import version_1, version_2, version_3
from stream.stored.manifest import Checkpoint, Manifest, Part
from stream.stored.old_defaults import record_old_defaults
from stream.stored.state import Buffers, RunState

FORMAT_VERSION = 3

Value = TypeVar("Value")

_VERSIONS = {1: version_1, 2: version_2, 3: version_3}
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError, KeyError)


class _Sealed(msgspec.Struct):
    format_version: int
    sha256: str
    checkpoint: msgspec.Raw


class _Versioned(msgspec.Struct):
    format_version: int = 1


class _InlineCheckpoint(msgspec.Struct):
    manifest: Manifest
    buffers: Buffers | None
    unfinished: Part | None = None


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(_encode(manifest, version_3.Manifest), indent=1) + b"\n"


def decode_manifest(stored: bytes, name: str) -> Manifest:
    with _reading(name):
        schemas = _schemas(msgspec.json.decode(stored, type=_Versioned).format_version, name)
        return _decode(stored, schemas.Manifest, Manifest)


def decode_totals(stored: bytes, name: str) -> Manifest:
    """A manifest without its parts and inputs."""
    with _reading(name):
        fields = msgspec.json.decode(stored, type=dict[str, msgspec.Raw])
    return decode_manifest(msgspec.json.encode({**fields, "parts": [], "inputs": []}), name)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    body = _encode(checkpoint, version_3.Checkpoint)
    return msgspec.json.encode(_Sealed(FORMAT_VERSION, hashlib.sha256(body).hexdigest(), msgspec.Raw(body)))


def decode_checkpoint(stored: bytes, name: str) -> tuple[Checkpoint, Buffers | None]:
    """Version 1 has its buffers inside it, and they come beside it here. Later ones name a file."""
    try:
        sealed = msgspec.json.decode(stored, type=_Sealed)
    except _UNREADABLE:
        sealed = _Sealed(FORMAT_VERSION, "", msgspec.Raw(b""))
    schemas = _schemas(sealed.format_version, name)
    if hashlib.sha256(sealed.checkpoint).hexdigest() != sealed.sha256:
        raise damaged(name)
    with _reading(name):
        if schemas is not version_1:
            return _decode(sealed.checkpoint, schemas.Checkpoint, Checkpoint), None
        inline = _decode(sealed.checkpoint, version_1.Checkpoint, _InlineCheckpoint)
        return Checkpoint(inline.manifest, None, [inline.unfinished] if inline.unfinished else []), inline.buffers


def damaged(name: str) -> ResumeError:
    return ResumeError(f"{name} is damaged; the parts in the manifest are whole, but the run cannot resume")


def encode_sightings(positions: dict[int, InputPosition]) -> bytes:
    return _encode(sorted(positions.items()), version_3.Sightings)


def decode_sightings(stored: bytes, name: str) -> dict[int, InputPosition]:
    with _reading(name):
        return dict(_decode(stored, version_3.Sightings, list[tuple[int, InputPosition]]))


def encode_state(state: RunState) -> dict[str, Any]:
    return msgspec.json.decode(_encode(state, version_3.State), type=dict[str, Any])


def decode_state(stored: Any) -> RunState:
    with _reading(name := "the saved state"):
        schemas = _schemas(msgspec.convert(stored, _Versioned).format_version, name)
        return _converted(msgspec.convert(stored, schemas.State), RunState)


def _encode(value: object, schema: Any) -> bytes:
    return msgspec.json.encode(msgspec.convert(value, schema, from_attributes=True))


def _decode(stored: bytes | msgspec.Raw, schema: Any, kind: type[Value]) -> Value:
    return _converted(msgspec.json.decode(stored, type=schema), kind)


def _converted(stored: Any, kind: type[Value]) -> Value:
    """A field that an older version lacks takes its default."""
    value = msgspec.convert(stored, kind, from_attributes=True)
    if isinstance(old := _ledger_in(stored), version_1.Ledger):  # As those of version 2 are too.
        record_old_defaults(ledger := _ledger_in(value), old)
        for each in ledger.stats.by_source.values():  # They were not counted then, so this is an estimate.
            each.trained_tokens_held_out = round(each.tokens_held_out * each.trained_share)
    return value


def _ledger_in(value: Any) -> Any:
    return getattr(value, "manifest", None) or getattr(value, "ledger", value)


def _schemas(version: int, name: str) -> Any:
    """The version is looked at first, so that a newer file is not called damaged."""
    if version > FORMAT_VERSION:
        raise ResumeError(f"{name} has format version {version}; upgrade streampack to open it")
    return _VERSIONS[max(version, 1)]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise ResumeError(f"{name} is damaged or not streampack's: {error}") from error
