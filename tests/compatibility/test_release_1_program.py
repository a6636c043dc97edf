"""A program written against the first release. It may change only for a break that docs/upgrading.md lists."""

import asyncio
import copy
import dataclasses
import json
import logging
from array import array
from contextlib import aclosing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio
from support import jsonl

import stream
from stream import Batch, Settings, Stats, stages

EOS = 256
TEXTS = ["abcd", "efghi", "jk", "l", "mnopqrstuv"]
OPTIONS = {"tokenizer": "bytes", "pack_size": 8}
# A "$" stands for EOS.
BINS = [["abcd$", "jk$"], ["efghi$", "l$"], ["mnopqrst"], ["uv$"]]
SUMMARY = {
    "records_read": 5,
    "records_packed": 5,
    "records_dropped": {},
    "records_split": 1,
    "records_truncated": 0,
    "records_with_special_text": 0,
    "tokens_in": 27,
    "tokens_out": 27,
    "tokens_dropped": 0,
    "tokens_trained": 27,
    "trained_share": 1.0,
    "sequences": 6,
    "bins": 4,
    "slots_used": 27,
    "fill": 27 / 32,
    "shape": "text",
    "template_date": None,
}
DEFAULTS = {
    "tokenizer": None,
    "engine": "auto",
    "shape": None,
    "text_field": None,
    "prompt_field": None,
    "completion_field": None,
    "messages_field": None,
    "on_error": "fail",
    "rejects": None,
    "max_record_bytes": 64 << 20,
    "transform": None,
    "normalize": None,
    "eos": None,
    "no_eos": False,
    "parse_special": None,
    "chat_template": None,
    "train_on": "assistant",
    "template_vars": None,
    "template_date": None,
    "overlong": None,
    "strategy": "top-off",
    "open_bins": 256,
    "max_sequences": None,
    "align": 1,
    "pad": False,
    "pad_id": None,
    "shuffle": 0,
    "seed": 0,
    "format": None,
    "sources": None,
    "part_bins": None,
    "follow": False,
    "max_wait": None,
    "shard": None,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_bytes(jsonl({"text": text} for text in TEXTS))
    Path("template.jinja").write_text(TEMPLATE)


def spelled(ids):
    return "".join({EOS: "$", -100: "_"}.get(each) or chr(each) for each in ids)


def spelled_bins(bins):
    return [
        [
            spelled(packed.input_ids[start : start + length].tolist())
            for start, length in zip(packed.cu_seqlens[:-1], packed.real_lengths, strict=True)
        ]
        for packed in bins
    ]


def spelled_labels(bins):
    return [spelled(packed.labels.tolist()) for packed in bins]


def ids_of(record):
    return np.frombuffer(record.ids, np.int32).tolist()


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


async def through(batches, change):
    async with aclosing(batches):
        async for batch in batches:
            yield change(batch)


def unchanged(batch):
    return batch


def collected(runs):
    async def collect():
        async with aclosing(runs):
            return [packed async for bins in runs for packed in bins]

    return asyncio.run(collect())


def chained(source, settings, stats=None, **changes):
    """Every stage in turn. A keyword names a stage, and gives what is done to each batch after it."""
    batches = through(stages.read(source, settings), changes.pop("read", unchanged))
    for stage in ("parse", "normalize", "tokenize", "fit"):
        batches = through(getattr(stages, stage)(batches, settings), changes.pop(stage, unchanged))
    assert not changes
    return collected(stages.pack(batches, settings, stats))


def test_the_exported_names():
    classes = {"Batch", "Bin", "BinManager", "BinReader", "PackRun", "Settings", "Stats"}
    errors = {"DataError", "ResumeError", "SettingsError", "StreamError"}
    others = {"nemo", "pack", "pack_lengths", "pack_to_file", "pack_to_folder", "stages"}
    assert classes | errors | others <= set(stream.__all__)
    assert all(isinstance(getattr(stream, name), type) for name in classes)
    assert all(issubclass(getattr(stream, name), stream.StreamError) for name in errors)
    assert {"fit", "normalize", "pack", "parse", "read", "tokenize", "write"} <= set(stages.__all__)


def test_settings_have_their_names_and_defaults():
    settings = Settings(pack_size=8)
    assert {name: getattr(settings, name) for name in DEFAULTS} == DEFAULTS
    assert Settings(pack_size=8, **DEFAULTS) == settings
    changed = dataclasses.replace(settings, tokenizer=Path("model"), normalize="nfc, strip", shard="1/4")
    assert (changed.pack_size, changed.tokenizer) == (8, "model")
    assert (changed.normalize, changed.shard) == (("nfc", "strip"), (1, 4))


def test_iterating_in_a_plain_loop():
    with stream.pack("data.jsonl", **OPTIONS) as run:
        assert isinstance(run, stream.PackRun)
        assert spelled_bins(run) == BINS
    assert isinstance(run.stats, Stats)
    assert {key: getattr(run.stats, key) for key in SUMMARY} == SUMMARY
    assert json.loads(json.dumps(run.stats.to_dict())).items() >= (SUMMARY | {"engine": run.stats.engine}).items()
    assert run.stats.engine in ("tokenizers", "fastokens", "builtin")


@pytest.mark.parametrize("run_loop", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"])
def test_iterating_over_an_async_source(run_loop):
    async def records():
        for text in TEXTS:
            yield {"text": text}

    async def main():
        async with stream.pack(records(), **OPTIONS) as run:
            bins = [packed async for packed in run]
        left = stream.pack("data.jsonl", **OPTIONS)
        bins.append(await anext(left))
        await left.aclose()
        return bins, run.stats.fill

    bins, fill = run_loop(main)
    assert (spelled_bins(bins), fill) == ([*BINS, BINS[0]], 27 / 32)


@pytest.mark.parametrize("source", [Path("data.jsonl"), ["data.jsonl"], "*.jsonl", [{"text": text} for text in TEXTS]])
def test_the_kinds_of_source(source):
    assert spelled_bins(stream.pack(source, **OPTIONS)) == BINS


def test_what_a_bin_has():
    first, *_, last = stream.pack("data.jsonl", **OPTIONS)
    expected = {
        "input_ids": [97, 98, 99, 100, EOS, 106, 107, EOS],
        "position_ids": [0, 1, 2, 3, 4, 0, 1, 2],
        "seq_lengths": [5, 3],
        "real_lengths": [5, 3],
        "cu_seqlens": [0, 5, 8],
        "labels": [-100, 98, 99, 100, EOS, -100, 107, EOS],
    }
    assert isinstance(first, stream.Bin)
    assert {name: getattr(first, name).tolist() for name in expected} == expected
    assert all(getattr(first, name).dtype == np.int32 for name in expected)
    assert first.loss_mask is None
    assert [(at.file, at.line, at.first_token) for at in first.sources] == [("data.jsonl", 1, 0), ("data.jsonl", 3, 0)]
    assert last.sources == [("data.jsonl", 5, 8)]


def test_masks_and_padding():
    records = [{"prompt": "ab", "completion": "cd"}, {"prompt": "e", "completion": "f"}]
    [packed] = stream.pack(records, tokenizer="bytes", pack_size=12, align=2, pad=True, pad_id=ord("."))
    assert spelled(packed.input_ids.tolist()) == "abcd$.ef$..."
    assert spelled(packed.labels.tolist()) == "__cd$__f$___"
    assert (packed.seq_lengths.tolist(), packed.real_lengths.tolist()) == ([6, 6], [5, 3])
    assert packed.loss_mask.dtype == bool
    assert packed.loss_mask.tolist() == [0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0]


def test_errors():
    with pytest.raises(stream.SettingsError):
        stream.pack("data.jsonl", pack_size=8, no_such_option=1)
    with pytest.raises(stream.SettingsError):
        Settings(pack_size=0)
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text":\n{"text": "b"}\n')
    with pytest.raises(stream.DataError) as raised:
        list(stream.pack("bad.jsonl", **OPTIONS))
    assert (raised.value.file, raised.value.line) == ("bad.jsonl", 2)

    def failing():
        yield {"text": "a"}
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        list(stream.pack(failing(), **OPTIONS))


def test_saving_the_position():
    run = stream.pack("data.jsonl", **OPTIONS)
    assert run.state_dict() == {}
    first = next(run)
    state = json.loads(json.dumps(run.state_dict()))
    run.close()
    run = stream.pack("data.jsonl", **OPTIONS)
    run.load_state_dict(state)
    assert spelled_bins([first, *run]) == BINS
    assert run.stats.to_dict().items() >= SUMMARY.items()
    with pytest.raises(stream.ResumeError), stream.pack("data.jsonl", tokenizer="bytes", pack_size=9) as other:
        other.load_state_dict(state)
        next(other)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.zst", "out.parquet", "out.bin", "out.npy", "out.idx.parquet"])
def test_writing_a_file_and_reading_it_back(name):
    asked = {"overlong": "split"} if name == "out.bin" else {}  # The first release cut Megatron's documents unasked.
    stats = asyncio.run(stream.pack_to_file("data.jsonl", name, **OPTIONS, **asked))
    # NeMo and Megatron-Bridge take n - 1 slots for n tokens.
    is_shifted = name in ("out.npy", "out.idx.parquet")
    expected = [["mnopqrstu"], ["abcd$", "jk$", "l$", "v$"], ["efghi$"]] if is_shifted else BINS
    assert spelled_bins(stream.BinReader(name)) == expected
    assert (stats.records_packed, stats.bins) == (5, len(expected))


def test_writing_a_folder_and_reading_it_back(caplog):
    with caplog.at_level(logging.INFO, "stream"):
        for _ in range(2):
            stats = asyncio.run(stream.pack_to_folder("data.jsonl", Path("packed"), part_bins=3, **OPTIONS))
            assert stats.to_dict().items() >= SUMMARY.items()
    assert "stream" in {record.name for record in caplog.records}
    assert sorted(path.name for path in Path("packed").glob("part-*")) == [f"part-0000{n}.jsonl.zst" for n in (0, 1)]
    assert spelled_bins(stream.BinReader("packed/", allow_unfinished=True)) == BINS
    reader = stream.BinReader("packed", rank=1, world_size=3)
    assert (len(reader), reader.left_over, spelled_bins(reader)) == (1, 1, BINS[1:2])
    epochs = [spelled_bins(stream.BinReader("packed", rank=0, world_size=1, seed=1, epoch=epoch)) for epoch in (0, 1)]
    assert [[BINS.index(each) for each in bins] for bins in epochs] == [[1, 2, 0, 3], [1, 0, 2, 3]]


def test_cancelling_a_folder_and_calling_again():
    async def records(stall):
        for number, text in enumerate(TEXTS):
            if stall and number == 3:
                await asyncio.Event().wait()
            yield {"text": text}

    async def main():
        task = asyncio.create_task(stream.pack_to_folder(records(True), "packed", part_bins=1, **OPTIONS))
        async with asyncio.timeout(60):
            while not (await asyncio.wait([task], timeout=0.01))[0] and not has_a_part():
                pass
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert spelled_bins(stream.BinReader("packed", allow_unfinished=True)) == BINS[:1]
        return await stream.pack_to_folder(records(False), "packed", part_bins=1, **OPTIONS)

    def has_a_part():
        return Path("packed/part-00000.jsonl.zst").exists()

    assert asyncio.run(main()).to_dict().items() >= SUMMARY.items()
    assert spelled_bins(stream.BinReader("packed")) == BINS


def test_a_transform_and_a_normalizing_function():
    def transform(batch):
        return batch.filter(lambda text: len(text) > 2, "short").filter(lambda text: len(text) < 9).map(str.upper)

    run = stream.pack("data.jsonl", transform=transform, normalize=["nfc", lambda text: text[::-1]], **OPTIONS)
    assert spelled_bins(run) == [["IHGFE$"], ["DCBA$"]]
    assert (run.stats.records_read, run.stats.records_dropped) == (5, {"short": 2, "filtered": 1})


def test_a_chain_with_a_generator_after_every_stage():
    texts = ["secret", " ABCD ", None, "x", "efghi", "banned", "mnopqrstuv"]
    Path("data.jsonl").write_bytes(jsonl({"text": text} for text in texts))
    settings = Settings(normalize="lowercase", on_error="skip", rejects="rejects.jsonl", **OPTIONS)
    stats, seen, rejects, sizes = Stats(), {}, [], []

    def noting(stage, batches, view, change):
        def note(batch):
            assert isinstance(batch, Batch)
            assert batch.file == "data.jsonl" or not batch.records
            seen.setdefault(stage, []).extend(zip(batch.lines, map(view, batch.records), strict=True))
            return change(batch)

        return through(batches, note)

    def change_raw(batch):
        return batch.filter(lambda raw: b"secret" not in raw, "secret").map(lambda raw: raw.replace(b"efg", b"123"))

    def note_rejects(batch):
        rejects.extend((each.file, each.line, each.reason, each.tokens, bool(each.detail)) for each in batch.rejects)
        return batch

    def note_size(bins):
        sizes.append(len(bins))
        return bins

    def sequence(each):
        return spelled(ids_of(each)), len(each), each.mask, each.file, each.line, each.first_token

    batches = noting("read", stages.read("data.jsonl", settings), json.loads, change_raw)
    batches = noting("parse", stages.parse(batches, settings), unchanged, lambda batch: batch.map(str.strip))
    batches = stages.normalize(batches, settings)
    batches = noting("normalize", batches, unchanged, lambda batch: batch.filter(lambda text: len(text) > 1, "short"))
    batches = stages.tokenize(batches, settings)
    batches = noting("tokenize", batches, sequence, lambda batch: batch.filter(lambda each: len(each) != 7, "banned"))
    batches = noting("fit", stages.fit(batches, settings), sequence, note_rejects)
    runs = through(stages.pack(batches, settings, stats), note_size)
    bins = collected(stages.write(runs, "out.jsonl.zst", settings))

    assert seen["read"] == [(line, {"text": text}) for line, text in enumerate(texts, 1)]
    assert seen["parse"] == [(2, " ABCD "), (4, "x"), (5, "123hi"), (6, "banned"), (7, "mnopqrstuv")]
    assert seen["normalize"] == [(2, "abcd"), (4, "x"), (5, "123hi"), (6, "banned"), (7, "mnopqrstuv")]
    assert seen["tokenize"] == [
        (2, ("abcd$", 5, None, "data.jsonl", 2, 0)),
        (5, ("123hi$", 6, None, "data.jsonl", 5, 0)),
        (6, ("banned$", 7, None, "data.jsonl", 6, 0)),
        (7, ("mnopqrstuv$", 11, None, "data.jsonl", 7, 0)),
    ]
    assert seen["fit"] == [
        *seen["tokenize"][:2],
        (7, ("mnopqrst", 8, None, "data.jsonl", 7, 0)),
        (7, ("uv$", 3, None, "data.jsonl", 7, 8)),
    ]
    dropped = [(1, "secret", 0), (3, "null-field", 0), (4, "short", 0), (6, "banned", 7)]
    assert sorted(rejects) == [("data.jsonl", *each, True) for each in dropped]
    listed = map(json.loads, Path("rejects.jsonl").read_text().splitlines())
    assert [(each["line"], each["reason"], each["tokens"]) for each in listed] == dropped
    assert spelled_bins(bins) == [["mnopqrst"], ["abcd$", "uv$"], ["123hi$"]]
    assert spelled_bins(stream.BinReader("out.jsonl.zst")) == spelled_bins(bins)
    assert bins[1].sources == [("data.jsonl", 2, 0), ("data.jsonl", 7, 8)]
    assert sum(sizes) == stats.bins == 3
    assert stats.records_dropped == {"secret": 1, "null-field": 1, "short": 1, "banned": 1}
    assert (stats.records_read, stats.records_packed, stats.records_split) == (7, 3, 1)
    assert (stats.tokens_in, stats.tokens_out, stats.tokens_dropped) == (29, 22, 7)


def test_raw_records_are_json_bytes_whatever_the_source():
    records = [{"text": text} for text in TEXTS]
    pq.write_table(pa.Table.from_pylist(records), "data.parquet")
    Path("data.json").write_text(json.dumps(records, indent=1))

    def shout(raw):
        assert isinstance(raw, bytes)
        return json.dumps({"text": json.loads(raw)["text"].upper()}).encode()

    for source in (records, "data.jsonl", "data.json", "data.parquet"):
        bins = chained(source, Settings(**OPTIONS), read=lambda batch: batch.map(shout))
        assert spelled_bins(bins) == [[text.upper() for text in texts] for texts in BINS]


def by_transform(records, change, **options):
    return list(stream.pack(records, transform=change, **options))


def by_chain(records, change, **options):
    return chained(records, Settings(**options), parse=change)


@pytest.mark.parametrize("packed_with", [by_transform, by_chain])
class TestParsedRecords:
    def test_completions(self, packed_with):
        def change(batch):
            kept = batch.filter(lambda pair: pair.prompt != "skip")
            return kept.map(lambda pair: type(pair)(pair.prompt + "?", pair.completion.upper()))

        records = [{"prompt": "ab", "completion": "cd"}, {"prompt": "skip", "completion": "e"}]
        bins = packed_with(records, change, **OPTIONS)
        assert (spelled_bins(bins), spelled_labels(bins)) == ([["ab?CD$"]], ["___CD$"])

    def test_alpaca_records_are_completions(self, packed_with):
        seen = []

        def note(pair):
            seen.append((pair.prompt, pair.completion))
            return pair

        records = [{"system": "s", "instruction": "i", "input": "x", "output": "o"}]
        bins = packed_with(records, lambda batch: batch.map(note), tokenizer="bytes", pack_size=16)
        assert seen == [("s\n\ni\n\nx\n\n", "o")]
        assert (spelled_bins(bins), spelled_labels(bins)) == ([["s\n\ni\n\nx\n\no$"]], ["_________o$"])

    def test_chats(self, packed_with):
        seen = []

        def in_place(each):
            seen.append((copy.deepcopy(each.messages), each.tools, each.prompt_turns))
            each.messages[-1]["content"] += "!"
            return each

        def rebuilt(each):
            return type(each)([*each.messages, *chat("m", "n")], each.tools, each.prompt_turns)

        def change(batch):
            return batch.filter(lambda each: len(each.messages) == 2).map(in_place).map(rebuilt)

        records = [{"messages": chat("hi", "yo")}, {"messages": chat("a", "b") * 2}]
        bins = packed_with(records, change, tokenizer="bytes", pack_size=32, chat_template="template.jinja")
        assert seen == [(chat("hi", "yo"), None, 0)]
        assert (spelled_bins(bins), spelled_labels(bins)) == ([["u:hi$a:yo!$u:m$a:n$"]], ["_______yo!$______n$"])

    def test_chats_turned_into_text(self, packed_with):
        def change(batch):
            return batch.map(lambda each: "/".join(message["content"] for message in each.messages))

        bins = packed_with([{"messages": chat("hi", "yo")}], change, chat_template="template.jinja", **OPTIONS)
        assert (spelled_bins(bins), spelled_labels(bins)) == ([["hi/yo$"]], ["_i/yo$"])

    def test_tokens(self, packed_with):
        def change(batch):
            kept = batch.filter(lambda tokens: len(tokens) > 2 and ids_of(tokens)[0] == 1)
            return kept.map(lambda tokens: type(tokens)(tokens.ids + array("i", [9]).tobytes(), tokens.mask + b"\1"))

        records = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5], "labels": [4, 5]}]
        [packed] = packed_with(records, change, pack_size=8)
        assert (packed.input_ids.tolist(), packed.labels.tolist()) == ([1, 2, 3, 9], [-100, -100, 3, 9])


@pytest.mark.parametrize("stage", ["tokenize", "fit"])
@pytest.mark.parametrize("way", ["in place", "copied", "rebuilt"])
def test_changing_the_ids_and_mask_of_sequences(stage, way):
    def marked(each):
        ids, mask = array("i", [ord("^")]).tobytes() + each.ids, b"\0\0" + b"\1" * (len(each) - 1)
        if way == "rebuilt":
            return type(each)(ids, mask, each.file, each.line, each.first_token)
        each = copy.copy(each) if way == "copied" else each
        each.ids, each.mask = ids, mask
        return each

    Path("data.jsonl").write_bytes(jsonl({"text": text} for text in ("abc", "d", "ef")))
    stats = Stats()
    bins = chained("data.jsonl", Settings(**OPTIONS), stats, **{stage: lambda batch: batch.map(marked)})
    assert (spelled_bins(bins), spelled_labels(bins)) == ([["^abc$", "^d$"], ["^ef$"]], ["__bc$__$", "__f$"])
    assert bins[0].sources == [("data.jsonl", 1, 0), ("data.jsonl", 2, 0)]
    assert (stats.tokens_in, stats.tokens_out, stats.tokens_trained) == (12, 12, 6)


def test_changing_a_batch_of_sequences_without_map():
    def change(batch):
        for each in batch.records:
            each.ids = each.ids[:8]
        return batch

    bins = chained("data.jsonl", Settings(**OPTIONS), tokenize=change)
    assert spelled_bins(bins) == [["ab", "ef", "jk", "l$"], ["mn"]]


@pytest.mark.parametrize("stage", ["read", "parse", "normalize", "tokenize", "fit"])
def test_rebuilding_each_batch_by_hand(stage):
    def built(batch):
        return Batch(batch.file, list(batch.lines), list(batch.records), list(batch.rejects))

    def replaced(batch):
        return dataclasses.replace(batch, lines=list(batch.lines), records=list(batch.records))

    for change in (built, replaced):
        stats = Stats()
        assert spelled_bins(chained("data.jsonl", Settings(**OPTIONS), stats, **{stage: change})) == BINS
        assert (stats.records_packed, stats.tokens_out) == (5, 27)


def test_a_chain_that_starts_with_batches_made_by_hand():
    async def batches():
        yield Batch("mine", [10, 20], TEXTS[:2])
        yield Batch("idle")
        yield Batch(file="other", lines=[1, 2, 3], records=TEXTS[2:])

    settings = Settings(**OPTIONS)
    bins = collected(stages.pack(stages.fit(stages.tokenize(batches(), settings), settings), settings))
    assert spelled_bins(bins) == BINS
    assert bins[0].sources == [("mine", 10, 0), ("other", 1, 0)]


def test_pack_lengths():
    assert list(stream.pack_lengths([5, 6, 3, 2], 8)) == [[0, 2], [1, 3]]
    assert next(stream.pack_lengths(iter(lambda: 4, None), 8)) == [0, 1]
    lengths = [5, 6, 1, 3, 2, 4, 7, 1]
    assert list(stream.pack_lengths(lengths, 8, open_bins=2)) == [[1, 2], [0, 3], [4, 5, 7], [6]]
    assert list(stream.pack_lengths(lengths, 8, strategy="first-fit", open_bins=0)) == [[0, 2, 4], [1, 7], [3, 5], [6]]
    assert list(stream.pack_lengths(lengths, 8, strategy="sequential")) == [[0], [1, 2], [3, 4], [5], [6, 7]]
    assert list(stream.pack_lengths(lengths, 8, max_sequences=2, align=2)) == [[0, 2], [1, 4], [3, 5], [6], [7]]


def test_the_bin_manager():
    manager = stream.BinManager(8, strategy="top-off", open_bins=256, max_sequences=None, align=1)
    assert manager.add(5, "a") == []
    assert manager.add(3, "b") == [["a", "b"]]
    assert manager.extend([6, 4], ["c", "d"]) == []
    stored_by_the_release = {"added": 4, "emitted": 1, "bins": [[1, [["c", 6, 2, 1]]], [1, [["d", 4, 3, 1]]]]}
    for state in (json.loads(json.dumps(manager.state_dict())), stored_by_the_release):
        resumed = stream.BinManager(8)
        resumed.load_state_dict(state)
        assert resumed.add(2) == [["c", 4]]
        assert resumed.finish() == [["d"]]


def test_the_nemo_drop_ins():
    nemo = stream.nemo
    assert nemo.first_fit([6, 5, 4, 5], 10) == nemo.first_fit([6, 5, 4, 5], 10, backend="naive") == [[6, 4], [5, 5]]
    assert nemo.first_fit_decreasing([4, 5, 6, 5], 10, backend="segment_tree") == [[6, 4], [5, 5]]
    assert nemo.first_fit_shuffle([5, 5, 5], 10) == [[5, 5], [5]]
    assert nemo.find_first_bin_that_fits([[6], [5]], 5, 10) == 1
    dataset = [{"input_ids": [1, 2, 3], "answer_start_idx": 1}, {"input_ids": [4, 5], "answer_start_idx": 1}]
    sequences, histogram = nemo.create_hist(dataset, 3)
    assert histogram == [0, 1, 1, 0]
    assignments, metadata = nemo.create_packing_strategy(histogram, 3, "first_fit_decreasing")
    assert (assignments, metadata["max_samples_per_bin"]) == ([[2, 1]], 2)
    filled = nemo.fill_packing_strategy(assignments, sequences, 3, 0)
    assert filled == [{"input_ids": [1, 2, 3, 4, 5], "loss_mask": [True] * 5, "seq_start_id": [0, 3]}]
