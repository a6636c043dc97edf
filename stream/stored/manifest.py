"""The files that describe a folder: their names, and what they say."""

import re
from typing import Literal, NamedTuple

import msgspec

from stream.formats.counts import Counts
from stream.parsing.shapes import FINE_TUNING
from stream.storage.paths import PRIVATE_FOLDER
from stream.stored.state import Ledger, implied_among, mix_changes, settings_changes, tokenizer_change, with_remedies

Split = Literal["train", "validation"]

PART_PREFIXES: dict[Split, str] = {"train": "part", "validation": "validation"}
PART_STARTS = tuple(f"{prefix}-" for prefix in PART_PREFIXES.values())
# Holds the parts of the validation split, for a trainer that would take all the files of a folder.
SPLIT_FOLDER = "validation"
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

    @property
    def sightings(self) -> str:
        return f"{self.private}/sightings.json"

    def journal(self, follows: str) -> str:
        return f"{self.private}/journal-{follows[:32]}.json"

    def part(self, number: int, split: Split = "train") -> str:
        return f"{PART_PREFIXES[split]}{self.tag}-{number:05d}"

    def is_part(self, name: str) -> bool:
        return re.match(rf"({SPLIT_FOLDER}/)?(part|validation){self.tag}-\d+\.", name) is not None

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
    split: Split = "train"
    # Ties the checksums in its index to this entry. A part of the first release or of NeMo has no index.
    index_crc: int | None = None
    # Of a recipe's validation split: its bins in order, as a source's name and a number of bins that are that one's.
    by_source: tuple[tuple[str, int], ...] = ()


class Manifest(Ledger, kw_only=True):
    complete: bool
    parts: list[Part]
    # Once it is complete, the length of the list of rejects, which an append goes on from.
    rejects_bytes: int | None = None

    @property
    def is_shard(self) -> bool:
        """False for one stream, and for the last shard once appends have gone on from it as one."""
        return bool(self.settings["shard"])

    @property
    def is_false_start(self) -> bool:
        """The run ended before it had anything to show, so another may start afresh, with any settings."""
        has_failed = self.failed_in is not None or not self.stats.records_packed
        is_acknowledged = any(each.cursor is not None for each in self.inputs)
        return has_failed and not (self.parts or self.complete or self.followed or self.appends or is_acknowledged)

    def differences(self, other: Ledger) -> str:
        """How another shard's run differs from this one, in what all shards must share."""
        dated = other.stats.template_date or self.stats.template_date
        own = {
            name: other.settings[name]
            for name in ("shard", "rejects", "on_error", *([] if dated else ["template_date"]))
        }
        # Only one of the two may have met the bad record for which an option was added.
        ours, theirs = (
            with_remedies(one.settings, two.settings, self.offered + other.offered) | implied_among(one, two.settings)
            for one, two in ((self, other), (other, self))
        )
        # The stream that goes on from the last shard has appends of its own, which may change its settings.
        have_parted = self.is_shard != bool(other.settings["shard"])
        changes = [] if have_parted else settings_changes(ours | own, theirs)
        changes += filter(None, [tokenizer_change(self.tokenizer, other.tokenizer, engine=False)])
        both = [msgspec.structs.replace(each, offered=self.offered + other.offered) for each in (self, other)]
        changes += mix_changes(both[1], self.mix) and mix_changes(both[0], other.mix)
        if self.stats.records_packed and other.stats.records_packed:
            shapes = {"fine-tuning" if each.stats.shape in FINE_TUNING else each.stats.shape for each in (self, other)}
            if (len(shapes) > 1 and not self.mix) or self.layout.masked != other.layout.masked:
                changes.append("its records have another shape or mask")
        if have_parted:
            return "; ".join(changes)
        # Followed shards each see the files of their own moment; `verify` compares what they read.
        listings_differ = self.plan.listing != other.plan.listing and not (self.followed or other.followed)
        if self.appends != other.appends:
            changes.append(f"it has had {other.appends} appends, and the other {self.appends}; run each with --append")
        elif listings_differ or self.plan.division != other.plan.division:
            changes.append("the input has changed, or divides into other shards")
        return "; ".join(changes)


def is_complete(ledger: Ledger) -> bool:
    return isinstance(ledger, Manifest) and ledger.complete


class Checkpoint(msgspec.Struct):
    """Replacing this file is the commit. `unfinished` holds the first bins of each split's next part, after a signal.

    One that `follows` another file, which it names by its SHA-256, has only the parts and inputs that changed since.
    """

    manifest: Manifest
    buffers: StoredFile | None
    unfinished: list[Part] = []
    follows: str | None = None
    # The index of each of the inputs that changed.
    moved: list[int] = []

    def applied_to(self, whole: Manifest) -> Manifest:
        """The manifest after this commit. It takes over the lists of `whole`, so the cost is that of the change."""
        for index, position in zip(self.moved, self.manifest.inputs, strict=True):
            whole.inputs[index : index + 1] = [position]
        whole.parts.extend(self.manifest.parts)
        return msgspec.structs.replace(self.manifest, inputs=whole.inputs, parts=whole.parts)
