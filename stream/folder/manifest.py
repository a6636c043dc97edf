"""The files that describe a folder: their names, and their formats."""

import hashlib
import re
from typing import NamedTuple

import msgspec

from stream.errors import ResumeError
from stream.formats.counts import Counts
from stream.packing.packer import Buffers
from stream.reading.inputs import PRIVATE_FOLDER
from stream.state import FORMAT_VERSION, Ledger, load, refuse_newer, settings_changes, tokenizer_change

MANIFEST_NAME = re.compile(r"manifest(?:-(\d+)-of-(\d+))?\.json")


class Names(NamedTuple):
    """The names of one shard's files. No two shards share one."""

    shard: int
    shards: int

    @property
    def tag(self) -> str:
        return f"-{self.shard:05d}-of-{self.shards:05d}" if self.shards > 1 else ""

    @property
    def manifest(self) -> str:
        return f"manifest{self.tag}.json"

    @property
    def private(self) -> str:
        return f"{PRIVATE_FOLDER}/run{self.tag}"

    @property
    def checkpoint(self) -> str:
        return f"{self.private}/checkpoint.json"

    def part(self, number: int) -> str:
        return f"part{self.tag}-{number:05d}"

    def is_part(self, name: str) -> bool:
        return re.match(rf"part{self.tag}-\d+\.", name) is not None

    @classmethod
    def of_manifest(cls, name: str) -> "Names | None":
        match = MANIFEST_NAME.fullmatch(name)
        return cls(int(match[1] or 0), int(match[2] or 1)) if match else None


class StoredFile(msgspec.Struct):
    name: str
    bytes: int
    sha256: str


class Part(Counts, kw_only=True):
    files: list[StoredFile]


class Manifest(Ledger, kw_only=True):
    complete: bool
    parts: list[Part]

    def differences(self, other: Ledger) -> str:
        """How another shard's run differs from this one, in what all shards must share."""
        dated = other.stats.template_date or self.stats.template_date
        own = {
            name: other.settings[name]
            for name in ("shard", "rejects", "on_error", *([] if dated else ["template_date"]))
        }
        changes = settings_changes(self.settings | own, other.settings)
        changes += filter(None, [tokenizer_change(self.tokenizer, other.tokenizer, engine=False)])
        # Followed shards each see the files of their own moment; `verify` compares what they read.
        listings_differ = self.plan.listing != other.plan.listing and not (self.followed or other.followed)
        if listings_differ or self.plan.division != other.plan.division:
            changes.append("the input has changed, or divides into other shards")
        return "; ".join(changes)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class Checkpoint(msgspec.Struct):
    """Replacing this file is the commit. `unfinished` holds the first bins of the next part, after a signal."""

    manifest: Manifest
    buffers: Buffers | None
    unfinished: Part | None = None

    def encode(self) -> bytes:
        body = msgspec.json.encode(self)
        return msgspec.json.encode(_Sealed(FORMAT_VERSION, hashlib.sha256(body).hexdigest(), msgspec.Raw(body)))

    @classmethod
    def decode(cls, stored: bytes, name: str) -> "Checkpoint":
        try:
            sealed = msgspec.json.decode(stored, type=_Sealed)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            sealed = _Sealed(FORMAT_VERSION, "", msgspec.Raw(b""))
        refuse_newer(sealed.format_version, name)
        if hashlib.sha256(sealed.checkpoint).hexdigest() != sealed.sha256:
            raise ResumeError(f"{name} is damaged; the parts in the manifest are whole, but the run cannot resume")
        return load(bytes(sealed.checkpoint), cls, name)


class _Sealed(msgspec.Struct):
    format_version: int
    sha256: str
    checkpoint: msgspec.Raw
