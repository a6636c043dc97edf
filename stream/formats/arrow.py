"""Rows in an Arrow stream, which `datasets` maps into memory as it lies. So it is not compressed.

A block is a record batch. Its metadata has the columns that the trainer must not be given, since a collator pads or
passes on every column. The index is the metadata of a last batch without rows.
"""

import re
import zlib
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream.errors import import_extra
from stream.formats.index import Index, decode_index, encode_index, seal_of, totals, words
from stream.formats.reading import Block, Blocks
from stream.formats.rows import INT_COLUMNS, Column, bin_of, bins_of, cells_of, refuse_late_mask, trl_columns
from stream.model.bins import Bin, Bins, gather, offsets
from stream.model.layout import RowLayout
from stream.storage.input_formats import ARROW_STREAM
from stream.storage.ranges import Ranges

pyarrow: Any = import_extra("pyarrow", "parquet")

# A whole batch is read for each shuffled row, and `datasets` looks at every batch when it opens a file.
_BATCH_TOKENS = 16 << 10
_HIDDEN_KEY, _INDEX_KEY = b"streampack.columns", b"streampack.index"
# The index ends with its own length, and is followed only by the few facts of its empty batch.
_INDEX_END = re.compile(rb" (\d{12}) bytes of index")
_TAIL_BYTES = 2048


def lists(column: Column) -> Any:
    return pyarrow.ListArray.from_arrays(np.asarray(column.bounds, np.int32), column.values)


class Writer:
    def __init__(self, path: Path, layout: RowLayout) -> None:
        self._layout = layout
        self._rows = max(1, _BATCH_TOKENS // layout.pack_size)
        self._held: list[Bin] = []
        self._crcs, self._bins, self._sizes = array("I"), array("I"), array("I")
        self._empty, _ = self._batch(gather([], layout, sources=True))
        self._schema_crc = zlib.crc32(schema := self._empty.schema.serialize().to_pybytes())
        self._schema_bytes = len(schema)
        self._file = path.open("wb")
        self._file.write(schema)

    def shown(self, bins: Bins, columns: dict[str, Column]) -> dict[str, Any]:
        """The trainer's columns, as Arrow's arrays. `columns` are those of TRL, and always have labels."""
        raise NotImplementedError

    def _batch(self, bins: Bins) -> tuple[Any, dict[bytes, bytes]]:
        columns = trl_columns(bins, msgspec.structs.replace(self._layout, masked=True))
        shown = self.shown(bins, columns)
        hidden = {name: (each.values, each.bounds) for name, each in columns.items() if name not in shown}
        return pyarrow.record_batch(shown), {_HIDDEN_KEY: msgspec.json.encode(hidden, enc_hook=np.ndarray.tolist)}

    def write(self, bins: Bins) -> None:
        refuse_late_mask(bins, self._layout)
        while len(bins):
            head, bins = bins.split(min(len(bins), self._rows - len(self._held)))
            if len(head) == self._rows:
                self._write_batch(head)
            else:
                self._held += head
                if len(self._held) == self._rows:
                    self._write_held()

    def _write_held(self) -> None:
        held, self._held = self._held, []
        self._write_batch(Bins.join(held))

    def _write_batch(self, bins: Bins) -> None:
        message = self._message(*self._batch(bins))
        self._file.write(message)
        self._crcs.append(zlib.crc32(message, self._schema_crc))
        self._bins.append(len(bins))
        self._sizes.append(len(message))

    def _message(self, batch: Any, metadata: dict[bytes, bytes]) -> memoryview:
        """Only a stream's writer takes metadata, and it puts the schema first."""
        sink = pyarrow.BufferOutputStream()
        pyarrow.ipc.new_stream(sink, batch.schema).write_batch(batch, custom_metadata=metadata)
        return memoryview(sink.getvalue())[self._schema_bytes :]

    def finish(self) -> int:
        if self._held:
            self._write_held()
        stored = encode_index(Index(self._layout, words(self._crcs), words(self._bins), words(self._sizes)))
        text = b64encode(stored)
        self._file.write(self._message(self._empty, {_INDEX_KEY: b"%s %012d bytes of index" % (text, len(text))}))
        self._file.write(ARROW_STREAM.end)
        self.close()
        return seal_of(stored)

    def close(self) -> None:
        self._file.close()


def blocks(files: list[Ranges], index: Index | None) -> Blocks:
    return _Batches(files[0])


def scan(path: Path) -> None:
    """Every file of ours has an index."""


def _index_in(file: Ranges) -> Index:
    start = max(0, file.size - _TAIL_BYTES)
    tail = file.read(start, file.size)
    if not (found := _INDEX_END.search(tail)) or not tail.endswith(ARROW_STREAM.end):
        raise ValueError("it has no index, so it is cut short or another program wrote it")
    end = start + found.start()
    return decode_index(b64decode(file.read(end - int(found[1]), end)))


class _Batches:
    def __init__(self, file: Ranges) -> None:
        self._file, self.index = file, _index_in(file)
        # A message begins with a marker and its length, of four bytes each.
        self._schema = file.read(0, 8 + int.from_bytes(file.read(4, 8), "little"))
        self._firsts, self._starts = totals(self.index.bins), len(self._schema) + totals(self.index.sizes)
        self.bins, self.weight = int(self._firsts[-1]), self.index.weight + len(self._schema)

    def from_row(self, row: int, most_bytes: int) -> Iterator[Block]:
        for number in range(int(self._firsts.searchsorted(row, "right")) - 1, len(self._firsts) - 1):
            stream = self._schema + self._file.read(*self._starts[number : number + 2].tolist())
            self.index.require(number, zlib.crc32(stream))  # First, since Arrow trusts the offsets that it reads.
            batch = _Batch(stream, is_masked=bool(self.index.layout and self.index.layout.masked))
            yield Block(range(*self._firsts[number : number + 2].tolist()), batch.bin, batch.together)


class _Batch:
    def __init__(self, stream: bytes, *, is_masked: bool) -> None:
        batch, metadata = pyarrow.ipc.open_stream(stream).read_next_batch_with_custom_metadata()
        self._columns = columns = {
            name: Column(*each) for name, each in msgspec.json.decode(metadata[_HIDDEN_KEY]).items()
        }
        for name in batch.schema.names:
            if name in INT_COLUMNS and (is_masked or name != "labels"):
                columns[name] = Column(batch[name].values.to_numpy(), batch[name].offsets.to_pylist())
        if "attention_mask" in batch.schema.names:  # It is 0 where a row was filled up.
            is_token, lengths = batch["attention_mask"].values.to_numpy() != 0, columns["seq_lengths"]
            bounds = offsets(lengths.values)[lengths.bounds].tolist()
            for name in columns.keys() & {"input_ids", "labels"}:
                columns[name] = Column(columns[name].values[is_token], bounds)

    def bin(self, row: int) -> Bin:
        return bin_of(cells_of(self._columns, row))

    def together(self) -> Bins | None:
        return bins_of(self._columns)
