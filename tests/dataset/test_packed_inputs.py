"""A packed file or folder is packed again with no tokenizer, and gives what the records themselves would."""

import json
import re
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from folder_kit import interrupted, write_inputs
from support import jsonl, run, sequences

import stream

GPT2 = "openai-community/gpt2"
TEXTS = [{"id": n, "text": f"{n} " * (1 + n % 7)} for n in range(80)]
PAIRS = [{"id": n, "prompt": f"q{n} " * (1 + n % 3), "completion": "a" * (1 + n % 5)} for n in range(80)]
FILES = {
    "jsonl": "a.jsonl.zst",
    "parquet": "a.parquet",
    "bridge": "a.idx.parquet",
    "nemo": "a.npy",
    "megatron": "a.bin",
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_bytes(jsonl(TEXTS))
    Path("pairs.jsonl").write_bytes(jsonl(PAIRS))


def folder(source="texts.jsonl", name="a", **options):
    stream.pack_to_folder_sync(source, name, **{"tokenizer": "bytes", "pack_size": 32, "part_bins": 9} | options)
    return name


def file(source="texts.jsonl", name="a.jsonl", **options):
    stream.pack_to_file_sync(source, name, **{"tokenizer": "bytes", "pack_size": 32} | options)
    return name


def contents(bins):
    """Each sequence's ids and labels, without padding."""
    return Counter(
        (tuple(each.input_ids[start : start + length]), tuple(each.labels[start : start + length]))
        for each in bins
        for start, length in zip(each.cu_seqlens, each.real_lengths, strict=False)
    )


def direct(source, **options):
    return contents(stream.pack(source, **{"tokenizer": "bytes", "pack_size": 100} | options))


def manifest(name):
    return json.loads(Path(name, "manifest.json").read_bytes())


@pytest.mark.parametrize("is_folder", [True, False])
@pytest.mark.parametrize("format", FILES)
def test_sequences_and_masks_are_kept_and_padding_is_dropped(format, is_folder):
    source, padding = ("texts.jsonl", {}) if format == "megatron" else ("pairs.jsonl", {"pad": True, "align": 4})
    packed = folder(source, format=format, **padding) if is_folder else file(source, FILES[format], **padding)
    stats = stream.pack_to_file_sync(packed, "b.jsonl", pack_size=100)
    bins = list(stream.BinReader("b.jsonl"))
    assert contents(bins) == direct(source)
    assert sum(len(each.input_ids) for each in bins) == stats.tokens_out
    assert stats.records_read == stats.sequences == 80


@pytest.mark.parametrize("way", ["plain", "stdin", "reader", "dicts", "followed"])
def test_rows_are_taken_apart_however_they_come(way):
    name = file("pairs.jsonl", pad=True)
    if way == "stdin":
        Path("b.jsonl").write_bytes(run("pack", "--pack-size", 100, input=Path(name).read_bytes()).stdout)
        bins = stream.BinReader("b.jsonl")
    elif way == "followed":
        with stream.pack(name, pack_size=32, max_sequences=1, follow=True) as following:
            bins = list(islice(following, 80))
    else:
        rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
        bins = stream.pack({"plain": name, "reader": stream.BinReader(name), "dicts": rows}[way], pack_size=100)
    assert contents(bins) == direct("pairs.jsonl")


@pytest.mark.parametrize("packed", ["a", "a.jsonl.zst", "a.parquet", "a.bin"])
def test_the_vocabulary_keeps_megatrons_ids_narrow(packed):
    folder() if packed == "a" else file(name=packed)
    stream.pack_to_file_sync(packed, "b.bin", pack_size=100, shape="input_ids")
    assert Path("b.bin").stat().st_size == 2 * sum(len(each["text"]) + 1 for each in TEXTS)


def test_the_new_folder_knows_the_tokenizer_and_pads_as_the_first_did():
    stream.pack_to_folder_sync(folder(), "b", pack_size=100, pad=True)
    assert manifest("b")["layout"]["vocab_size"] == manifest("a")["layout"]["vocab_size"] == 257
    assert manifest("b")["tokenizer"]["fingerprint"] == manifest("a")["tokenizer"]["fingerprint"]
    assert {id for each in stream.BinReader("b") for id in each.input_ids[each.real_lengths.sum() :]} == {256}
    assert "\n0⟦ <|endoftext|>⟧" in run("inspect", "b", "-n", 99).stdout.decode()
    assert run("verify", "b").returncode == 0


@pytest.mark.parametrize("packed", ["a", "a.jsonl", "a.npy"])
def test_padded_text_is_still_text(packed):
    folder(pad=True) if packed == "a" else file(name=packed, pad=True)
    stats = stream.pack_to_file_sync(packed, "b.bin", pack_size=8, overlong="split")
    assert stats.records_split and not stats.tokens_dropped
    assert stream.pack_to_file_sync(packed, "b.jsonl", pack_size=8).records_split == stats.records_split


def test_masks_are_not_lost_to_a_format_without_them():
    for packed in (folder("pairs.jsonl"), file("pairs.jsonl"), file("pairs.jsonl", "a.npy")):
        with pytest.raises(stream.SettingsError, match="cannot hold a loss mask"):
            stream.pack_to_file_sync(packed, "b.bin", shape="input_ids")


def test_a_later_inputs_masks_give_all_rows_labels():
    stream.pack_to_file_sync([folder(), folder("pairs.jsonl", "b")], "c.parquet", pack_size=100)
    assert contents(stream.BinReader("c.parquet")) == direct("texts.jsonl") + direct("pairs.jsonl")


@pytest.mark.parametrize("weights", [{}, {"weight": 1}])
def test_a_recipe_mixes_packed_sources_with_raw_ones(weights):
    mix = [
        stream.RecipeSource("old", folder(format="megatron"), **weights),
        stream.RecipeSource("plain", file(), **weights),
        stream.RecipeSource("new", "pairs.jsonl", **weights),
    ]
    packing = stream.pack(stream.Recipe(mix, tokenizer="bytes", pack_size=100))
    everything = direct("texts.jsonl") + direct("texts.jsonl") + direct("pairs.jsonl")
    found = contents(packing)
    assert found <= everything if weights else found == everything
    assert all(source.records_packed > 40 for source in packing.stats.by_source.values())


def test_ids_of_different_tokenizers_are_not_mixed(caplog):
    folder(), folder(name="b", tokenizer=GPT2), file(name="b.parquet", tokenizer=GPT2)
    with pytest.raises(stream.DataError, match=f"a has the tokenizer bytes .* and b has {GPT2}"):
        list(stream.pack(["a", "b"], pack_size=64))
    with pytest.raises(stream.DataError, match=r"a has a vocabulary of 257, and b\.parquet of 50,257"):
        list(stream.pack(["a", "b.parquet"], pack_size=64))
    mix = [stream.RecipeSource("old", "a"), stream.RecipeSource("new", "texts.jsonl")]
    with pytest.raises(stream.DataError, match=f"this run has {GPT2}"):
        list(stream.pack(stream.Recipe(mix, tokenizer=GPT2, pack_size=64)))
    stream.pack_to_folder_sync("a", "c", pack_size=64)
    with pytest.raises(stream.DataError, match="the output has"):
        stream.pack_to_folder_sync("b", "c", pack_size=64, append=True)
    assert len(sequences(stream.pack(["a", "b"], pack_size=64, shape="input_ids"))) == 160
    assert "taken as they are" in caplog.text


def test_short_ids_are_not_mixed_with_those_of_a_large_vocabulary():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(70_000)}, "0"))
    words.save("large.json")
    large = {"tokenizer": "large.json", "eos": "1"}
    file(name="short.bin"), file(name="wide.bin", **large), file(name="wide.parquet", **large)
    with pytest.raises(stream.DataError, match=r"short\.bin has a vocabulary of 257, and wide\.bin of 70,000"):
        list(stream.pack("*.bin", pack_size=64))
    for name in ("short.sums", "wide.sums"):  # Megatron's own script makes none.
        Path(name).unlink()
    for inputs in (["short.bin", "wide.bin"], ["wide.parquet", "short.bin"]):
        with pytest.raises(
            stream.DataError, match=r"short\.bin has the 16-bit ids .* wide\.\w+ has (32-bit|.* 70,000)"
        ):
            list(stream.pack(inputs, pack_size=64))
        assert len(sequences(stream.pack(inputs, pack_size=64, shape="input_ids"))) == 160
    mix = [stream.RecipeSource("old", "short.bin"), stream.RecipeSource("new", "texts.jsonl")]
    with pytest.raises(stream.DataError, match="this run has a vocabulary of 70,000"):
        list(stream.pack(stream.Recipe(mix, pack_size=64, **large)))
    assert len(sequences(stream.pack(stream.Recipe(mix, pack_size=64, tokenizer="bytes")))) == 160


def test_masked_rows_after_plain_ones_need_labels():
    texts, pairs = file(name="t.jsonl"), file("pairs.jsonl", "p.jsonl")
    stopped = run("pack", texts, pairs, "--pack-size=100", "-o", "b.jsonl")
    assert stopped.returncode == 1 and b"start anew with --labels" in stopped.stderr
    assert run("pack", texts, pairs, "--pack-size=100", "-o", "b.jsonl", "--labels").returncode == 0
    stream.pack_to_file_sync([pairs, texts], "c.jsonl", pack_size=100)
    for name in ("b.jsonl", "c.jsonl"):
        assert all("labels" in json.loads(row) for row in Path(name).read_text().splitlines())
        assert contents(stream.BinReader(name)) == contents([*stream.BinReader(texts), *stream.BinReader(pairs)])


def test_a_file_has_no_validation_split_to_inspect():
    shown = run("inspect", file(), "--split", "validation")
    assert shown.returncode == 2 and b"only a folder" in shown.stderr


def test_an_output_can_be_appended_to_another():
    stream.pack_to_folder_sync(folder(), "c", pack_size=64)
    stream.pack_to_folder_sync(folder([{"text": "more"}], "b"), "c", pack_size=64, append=True)
    stream.pack_to_folder_sync([{"input_ids": [1, 2]}], "c", pack_size=64, append=True)
    assert sequences(stream.BinReader("c"))[-2:] == [[*b"more", 256], [1, 2]]


@pytest.mark.parametrize("format", ["jsonl", "megatron"])
@pytest.mark.parametrize("pattern", ["a", "a/", "a/*", "a/part-*", "[a]"])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_every_way_to_name_a_folder_gives_its_training_split_once(format, pattern, is_expanded):
    folder(format=format, validation=0.2)
    names = sorted(path for path in Path().glob(pattern) if path.name[0] != ".") if is_expanded else pattern
    assert contents(stream.pack(names, pack_size=100)) == contents(stream.BinReader("a"))


def test_the_validation_split_is_packed_only_when_named(caplog):
    folder(validation=0.2)
    list(stream.pack("a", pack_size=100))
    assert [record.message for record in caplog.records] == [
        "a: its validation split is left out; to pack that, name only its validation-* files"
    ]
    held_out = stream.BinReader("a", split="validation")
    assert contents(stream.pack("a/validation-*", pack_size=100)) == contents(held_out)


def test_a_copy_without_the_hidden_folder_is_still_an_output():
    shutil.copytree(folder(format="nemo"), "copy", ignore=shutil.ignore_patterns(".*"))
    assert contents(stream.pack("copy", pack_size=100)) == direct("texts.jsonl")


def test_another_tools_parts_are_records():
    Path("spark").mkdir()
    pq.write_table(pa.Table.from_pylist(TEXTS), "spark/part-00000.parquet")
    Path("spark/manifest.json").write_text('{"files": 1}')
    Path("records.bin").write_bytes(jsonl(TEXTS))
    assert direct("spark/part-*") == direct("records.bin") == direct("texts.jsonl")


def test_a_folder_that_is_not_whole_is_refused():
    part = Path(folder(), "part-00001.jsonl.zst")
    part.write_bytes(Path("a/part-00000.jsonl.zst").read_bytes())
    with pytest.raises(stream.DataError, match="checksum"):
        list(stream.pack("a", pack_size=100))
    part.unlink()
    with pytest.raises(stream.DataError, match=r"part-00001\.jsonl\.zst is missing"):
        list(stream.pack("a", pack_size=100))
    with pytest.raises(stream.SettingsError, match="cannot take a/manifest"):
        list(stream.pack("a", pack_size=100, follow=True))
    write_inputs()
    interrupted()
    with pytest.raises(stream.DataError, match="unfinished"):
        list(stream.pack("out", pack_size=100))


def test_records_that_were_split_are_said_to_stay_so(caplog):
    list(stream.pack(folder(pack_size=16), pack_size=16))
    assert not caplog.records
    list(stream.pack("a", pack_size=100))
    assert "were split to fit 16 slots, and stay in those pieces" in caplog.text


def test_whole_records_can_be_held_out_later():
    folder(folder(pack_size=100, sources=True), "b", pack_size=100, sources=True, validation=0.5)
    train, held = (
        {source.line for each in stream.BinReader("b", split=split) for source in each.sources}
        for split in ("train", "validation")
    )
    assert train and held and not train & held


def test_the_answers_of_a_conversation_cannot():
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant") * 2]
    Path("chat.jsonl").write_bytes(jsonl([{"messages": turns}]))
    Path("last.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}U{{ m.content }}A"
        "{% else %}{{ m.content if loop.last else m.content | upper }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    folder("chat.jsonl", tokenizer=GPT2, chat_template="last.jinja")
    assert len(sequences(stream.BinReader("a"))) == 2
    with pytest.raises(stream.SettingsError, match="hold records out when you first pack them"):
        folder("a", "b", validation=0.5)


@pytest.mark.parametrize("packed", ["a", "a.jsonl"])
def test_sources_lead_back_to_the_first_records(packed):
    folder(pack_size=16, keep="id") if packed == "a" else file(pack_size=16, keep="id")
    bins = list(stream.pack(packed, pack_size=6, keep="id"))
    for ids, source in zip(sequences(bins), [source for each in bins for source in each.sources], strict=True):
        assert (source.file, source.kept) == ("texts.jsonl", {"id": source.line - 1})
        assert [*TEXTS[source.line - 1]["text"].encode(), 256][source.first_token :][: len(ids)] == ids


@pytest.mark.parametrize("packed", ["a", "a.jsonl"])
def test_it_resumes_and_shards_between_two_sequences_of_a_row(packed):
    folder("pairs.jsonl", part_bins=999) if packed == "a" else file("pairs.jsonl")
    options = {"pack_size": 40, "open_bins": 2}
    with stream.pack(packed, **options) as first:
        bins, state = list(islice(first, 3)), first.state_dict()
    second = stream.pack(packed, **options)
    second.load_state_dict(state)
    assert sequences(bins + list(second)) == sequences(stream.pack(packed, **options))
    shards = [contents(stream.pack(packed, shard=(shard, 3), **options)) for shard in range(3)]
    assert all(shards) and sum(shards, Counter()) == direct("pairs.jsonl")


def test_rows_that_trl_packed_keep_their_masks():
    row = {"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [3, 2], "completion_mask": [0, 0, 1, 1, 1]}
    pq.write_table(pa.Table.from_pylist([row]), "trl.parquet")
    [packed] = stream.pack("trl.parquet", pack_size=8)
    assert (packed.seq_lengths.tolist(), packed.labels.tolist()) == ([3, 2], [-100, -100, 3, -100, 5])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"seq_lengths": [1, 1]}, "do not add up"),
        ({"seq_lengths": [1.5, 1.5]}, "list of integers"),
        ({"seq_lengths": []}, "do not add up"),
        ({"real_lengths": [9, 9]}, "real lengths"),
        ({"labels": [2, 3, -100]}, "unshifted"),
        ({"sources": [{"file": "a", "line": 1, "first_token": 0}]}, "sources"),
        ({"sources": [1, 2]}, "its sources are not"),
        ({"sources": [{"file": "a", "line": 1}] * 2}, "first_token"),
        ({"sources": [{"file": "a", "line": "1", "first_token": None}] * 2}, "its sources are not"),
        ({"sources": [{"file": "a", "line": 2**63, "first_token": 0}] * 2}, "its sources are not"),
        ({"sources": [{"file": "a", "line": 1, "first_token": 0, "kept": "no JSON"}] * 2}, "its sources are not"),
        ({"attention_mask": [1, 1, 0]}, "do not add up"),
    ],
)
def test_a_broken_row_is_a_bad_record(change, complaint):
    good = {"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}
    with pytest.raises(stream.DataError, match=f"record 3: in packed row 2, .*{complaint}"):
        list(stream.pack([good, good | change], pack_size=8))
    assert len(sequences(stream.pack([good, good | change, good], pack_size=8, on_error="skip"))) == 4


@pytest.mark.parametrize("cut", [0, 1])
def test_a_row_that_is_cut_short_costs_only_itself(cut):
    lines = Path(file("pairs.jsonl")).read_bytes().splitlines(keepends=True)
    Path("b.jsonl").write_bytes(b"".join(lines[:cut] + lines[cut + 1 :]))
    lines[cut] = lines[cut][:20] + b"\n"
    Path("a.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(stream.DataError, match=["line 1: bad JSON", "in packed row 2, bad JSON"][cut]):
        list(stream.pack("a.jsonl", pack_size=100))
    options = {"pack_size": 100, "on_error": "skip"}
    shards = [contents(stream.pack("a.jsonl", shard=(shard, 2), **options)) for shard in range(2)]
    assert contents(stream.pack("a.jsonl", **options)) == sum(shards, Counter()) == direct("b.jsonl", tokenizer=None)


def test_a_packed_row_is_never_taken_for_one_sequence():
    with pytest.raises(stream.DataError, match="packed already"):
        list(stream.pack([{"input_ids": [1]}, {"input_ids": [1, 2], "seq_lengths": [1, 1]}], pack_size=8))


def test_a_users_code_sees_each_sequence_as_a_record():
    async def short_only(batches):
        async for batch in batches:
            yield batch.filter(lambda raw: len(json.loads(raw)["input_ids"]) < 9)

    expected = Counter({key: count for key, count in direct("pairs.jsonl").items() if len(key[0]) < 9})
    packed = folder("pairs.jsonl")
    assert contents(stream.pack(packed, pack_size=100, after={"read": short_only})) == expected
    assert (
        contents(stream.pack(packed, pack_size=100, prepare=lambda r: r if len(r["input_ids"]) < 9 else None))
        == expected
    )


@pytest.mark.parametrize("name", [*FILES.values(), "a.jsonl"])
def test_verify_takes_one_file(name):
    stats = stream.pack_to_file_sync("texts.jsonl", name, tokenizer="bytes", pack_size=32)
    assert f"{name}: ok: {stats.bins} bins, {stats.tokens_out:,} tokens" in run("verify", name).stdout.decode()
    for size in (Path(name).stat().st_size - 9, 0):
        Path(name).write_bytes(Path(name).read_bytes()[:size])
        done = run("verify", name)
        assert (done.returncode, done.stdout) == (1, b"")
        assert name in done.stderr.decode()


@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
def test_verify_notices_another_id_in_a_file(name):
    stored = Path(file([{"text": "xyz"}], name)).read_bytes()
    old = b"y\0z" if name == "a.bin" else b"KyKz"
    Path(name).write_bytes(stored.replace(old, old.replace(b"y", b"x")))
    done = run("verify", name)
    assert done.returncode == 1 and b"checksum" in done.stderr


def test_a_glob_takes_the_three_files_of_a_bin_as_one_input():
    assert contents(stream.pack(file(name="a.bin").replace("bin", "*"), pack_size=100)) == direct("texts.jsonl")


@pytest.mark.parametrize("name", [*FILES.values(), "a.jsonl"])
def test_inspect_does_not_take_the_longest_row_for_a_full_one(name):
    file([{"text": "x" * 29}] * 5, name, pack_size=800, max_sequences=1)
    shown = run("inspect", name, "-n", 0).stdout.decode()
    if name == "a.jsonl":  # It records no pack size.
        assert "full" not in shown and "--pack-size shows the fill" in shown
        shown = run("inspect", name, "-n", 0, "--pack-size", 800).stdout.decode()
    assert re.search(r"Fill, of 800 slots\n +0-50% +5 ", shown)


def test_verify_holds_a_part_against_its_manifest():
    part = Path(folder(format="megatron"), "part-00001.bin")
    assert run("verify", part).returncode == 0
    (np.fromfile(part, np.uint16) ^ 1).tofile(part)
    for name in (part, part.with_suffix("")):
        assert "checksum" in run("verify", name).stderr.decode()
