"""The same records, saved in each of the ways that people and programs have."""

import codecs
import csv
import gzip
import io
import json
import lzma
import struct

import zstandard
from public_kit import assistant, chat, user
from reading_kit import CLEAN, COMPRESSORS, RECORDS
from support import jsonl

SKIPPABLE = struct.pack("<II", 0x184D2A53, 3) + b"abc"


def long_window(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(data) + compressor.flush()


JSON_FILES = {
    "bom": codecs.BOM_UTF8 + CLEAN,
    "bom on each line": b"".join(codecs.BOM_UTF8 + jsonl([record]) for record in RECORDS),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "blank lines": b"\n \n" + CLEAN.replace(b"\n", b"\n\t\r\n\n"),
    "no final newline": CLEAN[:-1],
    "escaped": "\n".join(map(json.dumps, RECORDS)).encode(),
    "odd unused fields": CLEAN.replace(b'{"text"', b'{"a": NaN, "b": [-Infinity, 1e999], "c": "\\ud83d \xfc", "text"'),
    "array": json.dumps(RECORDS).encode(),
    "indented array with bom": codecs.BOM_UTF8 + json.dumps(RECORDS, indent=2, ensure_ascii=False).encode(),
    "array with nan": json.dumps([{"score": float("nan"), **record} for record in RECORDS]).encode(),
    "joined arrays": f"[]{json.dumps(RECORDS[:2])}\n{json.dumps(RECORDS[2:])}".encode(),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "gzipped array": gzip.compress(json.dumps(RECORDS).encode()),
    "skippable frames": SKIPPABLE + zstandard.compress(CLEAN) + SKIPPABLE,
    "long window": long_window(CLEAN),
    "padded xz": lzma.compress(CLEAN[:9]) + bytes(8) + lzma.compress(CLEAN[9:]) + bytes(4),
    **{f"joined {name}": f(b"") + f(CLEAN[:30]) + f(b"") + f(CLEAN[30:]) for name, f in COMPRESSORS.items()},
}


TURNS = [user("A hill?"), assistant("Brocken."), user("How high?"), assistant("1141 m.")]
PAIRS = [{"prompt": "A hill?", "completion": "Brocken."}, {"prompt": "How high?", "completion": "1141 m."}]
FIRST, SECOND = "user: A hill?¶\nassistant: «Brocken.¶»\n", "user: How high?¶\nassistant: «1141 m.¶»\n"
WHOLE = FIRST + SECOND
# Each with the conversations that it holds.
LIST_FILES = {
    "lines-of-turns": (jsonl([TURNS, TURNS[:2]]), [WHOLE, FIRST]),
    "one-list-of-turns": (json.dumps(TURNS).encode(), [WHOLE]),
    "indented-lists-of-turns": (json.dumps(TURNS, indent=1).encode() * 2, [WHOLE] * 2),
    "a-turn-on-each-line": (json.dumps(TURNS).replace("}, ", "},\n").encode(), [WHOLE]),
    "a-list-of-lists": (json.dumps([TURNS, PAIRS], indent=1).encode(), [WHOLE] * 2),
    "lines-of-pairs": (jsonl([PAIRS[:1], PAIRS]).replace(b"\n", b"\r\n\r\n"), [FIRST, WHOLE]),
    "lines-of-lists": (jsonl([[list(pair.values()) for pair in PAIRS]]), [WHOLE]),
    "an-array-on-one-line": (jsonl([PAIRS]), [FIRST, SECOND]),
    "indented-arrays": ((json.dumps(PAIRS, indent=1) + "\n").encode() * 2, [FIRST, SECOND] * 2),
    "arrays-of-chats": (jsonl([[chat(*TURNS)] * 2] * 2), [WHOLE] * 4),
    "arrays-of-pairs-with-ids": (jsonl([[pair | {"id": 1} for pair in PAIRS]] * 2), [FIRST, SECOND] * 2),
    "long-arrays-of-pairs": (jsonl([PAIRS * 51, PAIRS]), [FIRST, SECOND] * 52),
}


CELLS = ["plain", 'a, "b"; c\td', "two\nlines", " é 日本 ", "=1+1", "007"]


def sheet(table, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(table)
    return text.getvalue().encode()


TABLE = [["id", "text", "note"], *([number, text, ""] for number, text in enumerate(CELLS))]
SHEETS = {
    "a.csv": sheet(TABLE),
    "semicolons.csv": sheet(TABLE, ";"),
    "tabs.csv": sheet(TABLE, "\t"),
    "a.tsv": sheet(TABLE, "\t"),
    "WINDOWS.CSV": codecs.BOM_UTF8 + sheet(TABLE).replace(b"\n", b"\r\n"),
    "old-mac.csv": sheet(TABLE).replace(b"\n", b"\r"),
    "quoted.csv": sheet(TABLE, quoting=csv.QUOTE_ALL).rstrip(),
    "capitals.csv": sheet([["ID", " Text ", "Note"], *TABLE[1:]]),
    "empty-rows.csv": sheet([[], ["", "", ""], *TABLE[:3], [], ["", "", ""], *TABLE[3:], ["", "", ""]]),
    "empty-columns.csv": sheet([["", *row, "", ""] for row in TABLE]),
    "hint.csv": b"sep=;\n" + sheet(TABLE, ";"),
    "title.csv": sheet([["Our texts, 2026", "", ""], ["Exported", "today"], [], *TABLE], ";"),
    "one-column.csv": sheet([row[1:2] for row in TABLE]),
    "one-column-semicolons.csv": sheet([["A title"], *(row[1:2] for row in TABLE)], ";"),
    "joined.csv": sheet(TABLE[:3]) + codecs.BOM_UTF8 + sheet(TABLE[:1] + TABLE[3:]),
    "a.csv.gz": gzip.compress(sheet(TABLE)),
    "latin-1-elsewhere.csv": sheet(TABLE).replace(b",\n", b",\xe9\n"),
}


PROSE = "\nOne line\n  and {another}\n \n\nSecond\u2028é\n"
