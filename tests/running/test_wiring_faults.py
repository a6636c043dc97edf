"""Faults that arise between the stages, and not within one."""

import json

import anyio
import pytest
from support import EOS, jsonl, of_lengths, run, sequences

import stream
from stream import stages

BYTES = {"tokenizer": "bytes", "pack_size": 16}


def written(folder, **files):
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_bytes(jsonl(records))
    return [folder / f"{name}.jsonl" for name in files]


def chained(source, output, settings, stats=None, after_fit=lambda batches: batches):
    async def collect():
        records = stages.normalize(stages.parse(stages.read(source, settings), settings), settings)
        fitted = after_fit(stages.fit(stages.tokenize(records, settings), settings))
        runs = stages.write(stages.pack(fitted, settings, stats), output, settings)
        return [packed async for bins in runs for packed in bins]

    return anyio.run(collect)


@pytest.mark.parametrize(
    ("victim", "options"),
    [(0, {}), (1, {}), (1, {"shard": "0/2"})],
    ids=["the first input", "the last input", "an input of another shard"],
)
def test_a_chain_does_not_write_over_its_input(tmp_path, victim, options):
    inputs = written(tmp_path, **{name: [{"text": "some words"}] * 3 for name in "abcdefgh"})
    before = [each.read_bytes() for each in inputs]
    with pytest.raises(stream.StreamError, match=f"{inputs[-victim].name}: this input would be overwritten"):
        chained(inputs, inputs[-victim], stream.Settings(**BYTES, **options))
    assert [each.read_bytes() for each in sorted(tmp_path.iterdir())] == before


def test_a_chain_that_makes_no_bin_does_not_write_over_its_input(tmp_path):
    [source] = written(tmp_path, a=[{"text": "for the other shard"}])
    with pytest.raises(stream.StreamError, match="this input would be overwritten"):
        chained(source, source, stream.Settings(**BYTES, shard="1/2"))
    assert source.read_bytes() == jsonl([{"text": "for the other shard"}])


def test_a_chain_does_not_list_rejects_over_its_input(tmp_path):
    [source] = written(tmp_path, a=[{"text": "some words"}])
    with pytest.raises(stream.StreamError, match="this input would be overwritten"):
        chained(source, tmp_path / "out.jsonl", stream.Settings(**BYTES, rejects=source))
    assert source.read_bytes() == jsonl([{"text": "some words"}])


def test_a_chain_applies_the_transform_once(tmp_path):
    settings = stream.Settings(**BYTES, transform=lambda batch: batch.map(lambda text: text + "!"))
    assert sequences(chained([{"text": "a"}], tmp_path / "out.jsonl", settings)) == [[*b"a!", EOS]]


OPENINGS = {
    "text, then pairs with text": ({"text": "first"}, {"text": "whole", "prompt": "p", "completion": "c"}),
    "pairs with text, then text": ({"text": "pc", "prompt": "p", "completion": "c"}, {"text": "later"}),
    "masked ids, then plain": ({"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, {"input_ids": [4, 5, 6]}),
    "plain ids, then masked": ({"input_ids": [4, 5, 6]}, {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}),
}


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("dealt", ["whole files", "records in turn"])
def test_shards_agree_with_one_run_on_shape_and_mask(tmp_path, opening, dealt):
    first, later = OPENINGS[opening]
    if dealt == "whole files":
        inputs = written(tmp_path, a=[first] * 2, **{name: [later, first] for name in "bcdefgh"})
    else:
        inputs = written(tmp_path, a=[first, later, later, first])

    def outcome(folder, shards):
        """Each shard has a folder of its own, so that none can learn from another."""
        rows, decided, dropped = [], set(), 0
        for shard in range(shards):
            out = tmp_path / f"{folder}-{shard}"
            options = {"shard": (shard, shards), "max_sequences": 1, "on_error": "skip"}
            if opening == "plain ids, then masked":  # Even a shard whose own first record has a mask.
                with pytest.raises(stream.DataError, match="the first record had no mask"):
                    stream.pack_to_folder_sync(inputs, f"{out}-refused", **BYTES, **options)
                options["labels"] = True
            stats = stream.pack_to_folder_sync(inputs, out, **BYTES, **options)
            manifest = json.loads(next(out.glob("manifest*.json")).read_text())
            assert shards == 1 or any("stride" in each for each in manifest["inputs"]) == (dealt != "whole files")
            rows += [json.dumps(each.to_dict()) for each in stream.BinReader(out, allow_unfinished=True)]
            decided |= {(stats.shape, manifest["layout"].get("masked", False))} if stats.bins else set()
            dropped += sum(stats.records_dropped.values())
        return sorted(rows), decided, dropped

    assert outcome("shards", 2) == outcome("one", 1)


def test_shards_must_be_told_the_shape_behind_a_stage_that_may_change_raw_records(tmp_path):
    async def stage(batches):
        async for batch in batches:
            yield batch.map(bytes.strip)

    inputs = written(tmp_path, a=OPENINGS["text, then pairs with text"])
    options = {"after": {"read": stage}, **BYTES}
    with pytest.raises(stream.SettingsError, match="name it with shape"):
        list(stream.pack(inputs, shard=(0, 2), **options))
    shards = [sequences(stream.pack(inputs, shard=(shard, 2), shape="text", **options)) for shard in range(2)]
    assert shards == [[[*b"first", EOS]], [[*b"whole", EOS]]]


class NoErrorsListed(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("error", [StopAsyncIteration, StopIteration, NoErrorsListed])
def test_no_exception_of_a_user_passes_for_the_end_of_the_input(tmp_path, error):
    def transform(batch):
        if batch.records == ["second"]:
            raise error
        return batch

    inputs = written(tmp_path, a=[{"text": "first"}], b=[{"text": "second"}])
    with pytest.raises((error, RuntimeError)):
        stream.pack_to_file_sync(inputs, tmp_path / "out.jsonl", transform=transform, **BYTES)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("culprit", ["source", "transform", "stage"])
@pytest.mark.parametrize("write", [stream.pack_to_folder_sync, stream.pack_to_file_sync])
def test_a_users_oserror_is_not_blamed_on_the_output(tmp_path, culprit, write):
    error = ConnectionResetError("the database went away")

    def fail(*_):
        raise error

    async def stage(items):
        async for _ in items:
            yield fail()

    source = map(fail, [1]) if culprit == "source" else [{"text": "a"}]
    options = {"source": {}, "transform": {"transform": fail}, "stage": {"after": {"pack": stage}}}[culprit]
    with pytest.raises(OSError, match="database") as caught:
        write(source, tmp_path / "out.jsonl", **BYTES, **options)
    assert caught.value is error


@pytest.mark.parametrize(("left_out", "packed", "dropped"), [({4}, 1, {}), ({0, 4, 8}, 0, {"piece": 1})])
@pytest.mark.parametrize("tokenizer", ["bytes", None])
def test_a_split_record_counts_once_whatever_pieces_are_dropped(tmp_path, tokenizer, left_out, packed, dropped):
    async def stage(batches):
        async for batch in batches:
            yield batch.filter(lambda piece: piece.line == 2 or piece.first_token not in left_out, "piece")

    settings, stats = stream.Settings(pack_size=4, tokenizer=tokenizer), stream.Stats()
    chained(of_lengths(12, 2), tmp_path / "out.jsonl", settings, stats, stage)
    assert (stats.records_read, stats.records_packed, stats.records_dropped) == (2, 1 + packed, dropped)
    assert (stats.tokens_in, stats.tokens_dropped) == (14, 4 * len(left_out))
    assert stream.pack_to_file_sync(of_lengths(12, 2), tmp_path / "run.jsonl", settings, after={"fit": stage}) == stats


@pytest.mark.parametrize("length", [5, 60])
def test_a_bin_manager_refuses_the_state_of_another_size(length):
    large, small = stream.BinManager(100), stream.BinManager(8)
    large.add(length)
    small.add(3, "mine")
    with pytest.raises(stream.ResumeError, match="pack_size was 100 and is now 8"):
        small.load_state_dict(large.state_dict())
    assert small.finish() == [["mine"]]


def test_shards_in_one_folder_pack_what_one_run_does_and_verify(tmp_path):
    first, later = OPENINGS["text, then pairs with text"]
    inputs, out = written(tmp_path, a=[first], b=[later]), tmp_path / "out"
    for shard in ["1/2", "0/2"]:
        stream.pack_to_folder_sync(inputs, out, shard=shard, **BYTES)
    assert sorted(sequences(stream.BinReader(out))) == [[*b"first", EOS], [*b"whole", EOS]]
    assert run("verify", out).returncode == 0


def test_listing_a_reader_decodes_each_row_once(tmp_path, monkeypatch):
    stream.pack_to_file_sync(of_lengths(*[4] * 10), tmp_path / "out.jsonl", pack_size=4)
    made, make = [], stream.Bin.__init__
    monkeypatch.setattr(stream.Bin, "__init__", lambda *fields, **named: made.append(make(*fields, **named)))
    assert len(list(stream.BinReader(tmp_path / "out.jsonl"))) == 10
    assert len(made) in (10, 11)  # A compiled wheel also checks all rows as one.


def test_masks_that_a_transform_adds_later_stop_the_run_or_are_in_every_row(tmp_path):
    def masked(batch):
        return batch.map(lambda text: text if text == "a" else stream.Completion(text, "!"))

    records, output = [{"text": "a"}, {"text": "b"}], tmp_path / "out.jsonl"
    options = BYTES | {"transform": masked, "max_sequences": 1}
    with pytest.raises(stream.DataError, match="the first record had no mask"):
        stream.pack_to_file_sync(records, output, **options)
    stream.pack_to_file_sync(records, output, labels=True, **options)
    assert [line.count('"labels"') for line in output.read_text().splitlines()] == [1, 1]
