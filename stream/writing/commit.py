"""Recovers what a shard's last run committed, and commits more."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stream.errors import DataError, ResumeError
from stream.formats import FORMATS
from stream.formats.nemo_metadata import encode_metadata, metadata_name
from stream.storage.store import Store
from stream.stored.buffers import read_buffers, write_buffers
from stream.stored.codec import damaged, decode_checkpoint, encode_checkpoint, encode_manifest
from stream.stored.descriptions import description_of
from stream.stored.journal import digest_of, read_history, read_manifests
from stream.stored.manifest import Checkpoint, Manifest, Names, Part, Split, StoredFile
from stream.stored.parts import Digest, checked_files, visible_sizes
from stream.stored.state import Buffers
from stream.threads import Pacer
from stream.writing.counting import CountingWriter

# Tells `datasets.load_dataset(folder)` which files hold the data.
_CARD_NAME = ".huggingface.yaml"
_CARD = b"configs:\n- config_name: default\n  data_files: part-*\n"
_CARD_WITH_VALIDATION = b"""configs:
- config_name: default
  data_files:
  - {split: train, path: part-*}
  - {split: validation, path: %s-*}
"""
# Where `load_from_disk` finds no dataset, axolotl tries `load_dataset`, which would take the parts so far.
_CARD_OF_SAVED_DATASET = _CARD.replace(b"part-*", b"is-unfinished-or-needs-load_from_disk")
# A manifest of up to so many parts and inputs is written at each commit, and a larger one in this share of the time.
_FEW_ENTRIES = 100
_MANIFEST_SHARE = 0.005


class Committer:
    """The order of a commit: stage the files, replace the checkpoint, reveal the parts, and publish the checkpoint.

    Publishing replaces the manifest, or adds to its journal. The checkpoint decides: whatever follows it can be done
    again, and `tidy` does so after a crash. `last` is the last checkpoint, with its manifest whole.
    """

    def __init__(self, store: Store, location: str, names: Names) -> None:
        self._store = store
        self._location = location
        self._names = names
        self._head: str | None = None
        self._journal: list[str] = []
        self._manifests = Pacer(_MANIFEST_SHARE)
        self._card: bytes | None = None
        self._may_be_described = True
        self._inline_buffers: Buffers | None = None
        self.last = self._load()
        self._revealed = 0

    def _load(self) -> Checkpoint | None:
        store, location, names = self._store, self._location, self._names
        if (stored := store.read(names.checkpoint)) is None:
            history = read_history(store, location, names)
            if history and not history.manifest.complete:
                raise ResumeError(f"{location}: the run is unfinished, and its {names.checkpoint} is missing")
            return history and Checkpoint(history.manifest, None)
        checkpoint, self._inline_buffers = decode_checkpoint(stored, f"{location}/{names.checkpoint}")
        if checkpoint.follows is None:
            return checkpoint
        history = read_history(store, location, names, until=checkpoint.follows)
        if history is None or history.head != checkpoint.follows:
            raise damaged(f"{location}/{names.manifest} or its journal")
        return Checkpoint(checkpoint.applied_to(history.manifest), checkpoint.buffers, checkpoint.unfinished)

    def load_buffers(self) -> Buffers | None:
        """Those of the last checkpoint."""
        if self.last is None or self.last.buffers is None:
            return self._inline_buffers if self.last else None
        try:
            with checked_files(self._store, self._location, [self.last.buffers], f"{self._names.private}/") as paths:
                return read_buffers(paths[0])
        except DataError as error:
            raise ResumeError(f"the checkpoint is damaged: {error}") from error

    def tidy(self, scratch: Path, *, can_remake: bool) -> None:
        """Finish the last commit, in the newest format, and remove what came after it."""
        store, names, last = self._store, self._names, self.last
        kept = {"lock", "checkpoint.json"}
        if last is None:  # In an object store, a run that is being started afresh may have left an uncommitted part.
            for name in filter(names.is_part, visible_sizes(store)):
                store.remove(name)
        else:
            if self._inline_buffers is not None:
                last = replace(last, buffers=self.stage_buffers(self._inline_buffers, scratch))
            if "checkpoint.json" in store.sizes(names.private):
                self._commit_whole(last)
                kept |= {Path(names.sightings).name, *_private_files(last)}
            else:
                self._describe(last.manifest)
            if not can_remake:
                self.require_parts([last.manifest])
            expected = {file.name for part in last.manifest.parts for file in part.files}
            for name in () if last.manifest.complete else visible_sizes(store):
                if names.is_part(name) and name not in expected:
                    store.remove(name)
        self._inline_buffers = None
        for name in store.sizes(names.private).keys() - kept:
            store.remove(f"{names.private}/{name}")

    def require_parts(self, manifests: Sequence[Manifest]) -> None:
        """By their sizes alone."""
        visible = visible_sizes(self._store)
        for file in (file for each in manifests for part in each.parts for file in part.files):
            if visible.get(file.name) != file.bytes:
                raise lost_part(f"{self._location}/{file.name}")

    def stage(
        self, writer: CountingWriter, digest: Digest, split: Split, folder: str = "", *, private: bool = False
    ) -> Part:
        """`digest` is that of the first file, and `folder` the start of their names."""
        files = [digest.describe(writer.files[0]), *(Digest().describe(path) for path in writer.files[1:])]
        files = [replace(file, name=folder + file.name) for file in files]
        for path, file in zip(writer.files, files, strict=True):
            self._store.stage(path, f"{self._names.private}/{file.name}" if private else file.name)
        return Part(files=files, split=split, index_crc=writer.index_crc, **msgspec.structs.asdict(writer.counts))

    def stage_buffers(self, buffers: Buffers, scratch: Path) -> StoredFile:
        stored = write_buffers(buffers, draft := scratch / "buffers.tmp")
        if self.last is not None and self.last.buffers == stored:
            draft.unlink()
        else:
            self._store.stage(draft.replace(scratch / stored.name), f"{self._names.private}/{stored.name}")
        return stored

    def commit(self, change: Checkpoint, *, is_last: bool = False) -> None:
        """`change` has only the parts and inputs that changed. A run's last commit leaves the manifest up to date."""
        last = self.last
        inputs, parts = (last.manifest.inputs, last.manifest.parts) if last else ([], [])
        if is_last or last is None or last.manifest.complete or len(inputs) + len(parts) <= _FEW_ENTRIES:
            whole = change.applied_to(replace(change.manifest, inputs=list(inputs), parts=list(parts)))
            self._commit_whole(Checkpoint(whole, change.buffers, change.unfinished))
            return
        assert self._head
        stored = encode_checkpoint(replace(change, follows=self._head))
        self._store.replace(self._names.checkpoint, stored)
        self._advance(Checkpoint(change.applied_to(last.manifest), change.buffers, change.unfinished))
        self._journal.append(self._names.journal(self._head))
        self._store.replace(self._journal[-1], stored)
        self._head = digest_of(stored)

    def refresh(self) -> None:
        """Let the manifest catch up with its journal, if that is due."""
        if self._journal and self.last and self._manifests.is_due:
            self._commit_whole(self.last)

    def record_failure(self, name: str, offered: list[str]) -> None:
        assert self.last
        manifest = replace(self.last.manifest, failed_in=name, offered=sorted({*self.last.manifest.offered, *offered}))
        self._commit_whole(replace(self.last, manifest=manifest))

    def _commit_whole(self, checkpoint: Checkpoint) -> None:
        store, names = self._store, self._names
        with self._manifests.timed():
            store.replace(names.checkpoint, encode_checkpoint(checkpoint))
            self._advance(checkpoint)
            self._publish(checkpoint.manifest)
        while self._journal:
            store.remove(self._journal.pop())
        if checkpoint.manifest.complete:
            store.remove(names.sightings)
            store.remove(names.checkpoint)

    def _advance(self, checkpoint: Checkpoint) -> None:
        before, self.last = self.last, checkpoint
        for name in _private_files(before) - _private_files(checkpoint) if before else ():
            self._store.remove(f"{self._names.private}/{name}")
        if self._card is None:
            self._card = self._first_card(checkpoint.manifest)
        for part in checkpoint.manifest.parts[self._revealed :]:
            for file in part.files:
                self._store.reveal(file.name)
            if part.split == "validation" and self._card == _CARD:  # `datasets` refuses a split without files.
                self._card = self._write_card(_CARD_WITH_VALIDATION % part.files[0].name.partition("-")[0].encode())
        self._revealed = len(checkpoint.manifest.parts)

    def _first_card(self, manifest: Manifest) -> bytes:
        """One that is there may be of a false start in another format."""
        found = self._store.read(_CARD_NAME)
        card = _CARD_OF_SAVED_DATASET if FORMATS[manifest.settings["format"]].saved_as else _CARD
        fits = (found == _CARD_OF_SAVED_DATASET) == (card == _CARD_OF_SAVED_DATASET)
        return found if found and fits else self._write_card(card)

    def _write_card(self, card: bytes) -> bytes:
        self._store.replace(_CARD_NAME, card)
        return card

    def _publish(self, manifest: Manifest) -> None:
        if has_metadata := FORMATS[manifest.settings["format"]].has_nemo_metadata:
            self._write_metadata([manifest], self._names.tag)
        self._store.replace(self._names.manifest, stored := encode_manifest(manifest))
        self._head = digest_of(stored)
        self._describe(manifest)
        if has_metadata and manifest.complete and self._names.shards > 1:
            # Trainers take one file. Each shard looks only after publishing, so the last sees that all have ended.
            shards = list(read_manifests(self._store, self._location).values())
            if sum(each.complete for each in shards) == self._names.shards:
                self._write_metadata(shards, "")

    def _describe(self, manifest: Manifest) -> None:
        """A saved dataset loads only while all its shards are finished, so an append takes its description away."""
        if (saved := FORMATS[manifest.settings["format"]].saved_as) is None:
            return
        store, count = self._store, self._names.shards
        if manifest.complete:
            shards = list(read_manifests(store, self._location).values()) if count > 1 else [manifest]
            for name, content in description_of(shards, count).items():
                if store.read(name) != content:
                    store.replace(name, content)
        elif self._may_be_described:
            for name in saved.names:
                store.remove(name)
        self._may_be_described = manifest.complete

    def _write_metadata(self, manifests: list[Manifest], tag: str) -> None:
        if files := {part.files[0].name: part for each in manifests for part in each.parts}:
            size = manifests[0].layout.pack_size
            self._store.replace(metadata_name(size, tag), encode_metadata(files, size))


def lost_part(name: str, cause: str = "this run cannot read all its records again") -> ResumeError:
    advice = "restore it from a copy, or pack into a new folder"
    return ResumeError(f"{name}: this part is missing or damaged, and {cause}; {advice}")


def _private_files(checkpoint: Checkpoint) -> set[str]:
    files = [checkpoint.buffers, *(file for part in checkpoint.unfinished for file in part.files)]
    return {file.name for file in files if file}
