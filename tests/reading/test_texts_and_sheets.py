"""Plain text, CSV and TSV, as people save them."""

import bz2
import codecs
import gzip
import json
import sys
from pathlib import Path

import pytest
from input_samples import CELLS, PROSE, SHEETS, sheet
from public_kit import TEMPLATE, assistant, user
from support import jsonl, rows, run, sequences, texts_of

import stream

BYTES = {"tokenizer": "bytes", "pack_size": 256, "strategy": "sequential"}


@pytest.mark.parametrize("name", SHEETS)
def test_a_table_as_it_is_saved(file, name):
    assert texts_of(file(SHEETS[name], name)) == CELLS


def test_titles_are_counted_and_records_have_their_own_lines(file):
    packing = stream.pack(file(SHEETS["title.csv"], "a.csv"), keep="ID", **BYTES)
    [packed] = packing
    assert [(each.line, each.kept["ID"]) for each in packed.sources[2:4]] == [(7, "2"), (9, "3")]
    assert packing.stats.records_dropped == {"title": 2}


@pytest.mark.parametrize("seed", range(4))
def test_a_flag_may_spell_a_known_column_as_the_header_does(file, monkeypatch, seed):
    monkeypatch.setenv("PYTHONHASHSEED", str(seed))
    path, flags = file(b"Prompt,Completion\na,b\n", "a.csv"), "--prompt-field Prompt --completion-field Completion"
    done = run("pack", path, "--tokenizer", "bytes", "--pack-size", 9, *flags.split())
    assert json.loads(done.stdout)["input_ids"] == [97, 98, 256]


def test_keeping_a_column_does_not_change_what_it_means_and_ignoring_it_does(file):
    path = file(b"Instruction,Input,Output,Label\na,b,c,TRUE\nd,e,f,FALSE\n", "a.csv")
    [packed] = stream.pack(path, keep="Input,Label,Output", **BYTES)
    assert sequences([packed]) == [[*b"a\n\nb\n\nc", 256]]
    assert packed.sources[0].kept == {"Input": "b", "Label": "TRUE", "Output": "c"}
    assert len(sequences(stream.pack(path, ignore_fields="Label", **BYTES))) == 2


def test_indented_code_in_a_tsv_is_one_cell(file):
    assert texts_of(file(sheet([["id", "text"], [1, "if a:\n\tb"]], "\t"), "a.tsv")) == ["if a:\n\tb"]


def test_a_cell_that_spells_a_known_column_does_not_make_its_row_the_header(file):
    path = file(b"id,type,body\n1,text,hello\n2,text,there\n", "a.csv")
    with pytest.raises(stream.DataError, match=r"line 1: .*name one of its columns with text_field"):
        texts_of(path)
    assert texts_of(path, text_field="Body") == texts_of(path, prepare=lambda row: {"text": row["body"]})
    assert texts_of(path, text_field="body") == ["hello", "there"]


def test_a_header_that_looks_like_a_record_is_taken_once_a_column_of_it_is_used(file):
    path = file(b"2026,What do you think?\n1,a\n", "a.csv")
    assert texts_of(path, text_field="What do you think?") == ["a"]
    assert texts_of(path, prepare=lambda row: {"text": row["2026"]}) == ["1"]


@pytest.mark.parametrize(("key", "options"), [("completion", {}), ("chosen", {"train_on": "chosen"})])
@pytest.mark.parametrize("answer", ["a", [assistant("a")]])
def test_a_prompt_and_an_answer_as_python_prints_them_are_turns(file, key, options, answer):
    path, template = file(sheet([["prompt", key], [[user("q")], answer]]), "a.csv"), file(TEMPLATE.encode(), "t.jinja")
    [packed] = stream.pack(path, chat_template=template, **BYTES, **options)
    assert packed.input_ids.tolist() == [*b"user: q", 256, *b"\nassistant: a", 256, *b"\n"]


def test_a_fine_tuning_table_packs_as_its_records_do(file):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    pairs = [{"prompt": "q", "completion": "a"}, {"prompt": "r", "completion": "b", "label": False}]
    table = [["Prompt", "Completion", "Label", "System", "Tools"], ["q", "a", "", "", ""], ["r", "b", "FALSE", "", ""]]
    options = BYTES | {"chat_template": file(TEMPLATE.encode(), "t.jinja")}
    for saved, records in ((table, pairs), ([["messages"], [json.dumps(turns)]], [{"messages": turns}])):
        assert rows(stream.pack(file(sheet(saved), "a.csv"), **options)) == rows(stream.pack(records, **options))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,text\n1,a,b\n", "line 2: it has 3 cells, and the header 2"),
        (b"id,text,note\n1,Hello, world,\n", "line 2: it has 4 cells, and the header 3"),
        (b"id,text,n\n1,half\nrest,5\n", "line 2: it has 2 cells, and the header 3"),
        (b'id,text\n1,ok\n2,"never\nclosed\n', "line 3: a quoted cell is never closed"),
        (b'id,text\n1,"Hi" he said\n', "line 2: a quoted cell goes on"),
        (b'id\ttext\n1\t"Hi, he said\n2\tb\n3\tit is 12"\n', "line 2: a quote joins 3 lines"),
        (b'id\ttext\n1\t"Hi, he said\n\n\t\n3\tit is 12"\n', "line 2: a quote joins 4 lines"),
        (b"Report,Sales,Final\nRegion,EU\nid,text,n\n1,a,2\n", "line 1: 'Report,Sales,Final' is no header.* title"),
        (b"1,Good\n2,Bad\n", "line 1: '1,Good' is no header.* put a header above it"),
        (b"The first review\nThe second\n", "line 1: .* put a header above it"),
        (b"Text,text\na,b\n", "two columns are named 'text'"),
        (b"Our questions\nq,a\n1,2\n", "line 1: 'Our questions' is no header.* title"),
        (b"Exported,2026\nid,text\n1,a\n", "line 1: 'Exported,2026' is no header.* title"),
        (b"Text\nid,text\n1,a\n", "line 1: 'Text' may be a title"),
        (b"text\ncaf\xe9\n", "line 2: bad UTF-8.*save the file as UTF-8"),
        ("text\na\n".encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04....", "save it as CSV"),
        (b"text\n" + b"x" * 2000, "longer than max_record_bytes"),
        (b'text\n"' + b"x\n" * 2000, "too large|stray quote"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_by_its_cause(file, content, cause):
    with pytest.raises(stream.DataError, match=cause):
        texts_of(file(content, "a.csv"), max_record_bytes=1000)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_row_of_the_headers_names_in_another_order_stops_the_run(file, on_error):
    path = file(b"text,label\na,b\nLabel,text\nc,d\n", "a.csv")
    with pytest.raises(stream.DataError, match=r"line 3: .*header's names in another order"):
        texts_of(path, on_error=on_error)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (b"id,text\n1,a\n2,b\n", []),
        (gzip.compress(codecs.BOM_UTF8 + b'"Text"\t"id"\r\na\t1\r\nb\t2\r\n'), []),
        (b"sep=;\nid;body\n1;a\n2;b", ["--text-field=body"]),
    ],
)
def test_a_table_on_stdin_is_known_by_its_header(content, flags):
    done = run("pack", "--tokenizer=bytes", "--pack-size=99", *flags, input=content)
    assert json.loads(done.stdout)["input_ids"] == [97, 256, 98, 256]


def test_junk_before_jsonl_of_no_suffix_does_not_make_it_a_table(file):
    assert texts_of(file(b'cut, text, and more"}\n' + jsonl([{"text": "a"}])), on_error="skip") == ["a"]


@pytest.mark.parametrize(
    ("name", "unit", "content", "place"),
    [
        ("a.txt", "file", b"\none\r\ntwo\n\n\xc3\xa9\t\xe9 \xff", "offset 3 of line 5"),
        ("a.txt", "paragraph", b'one\n\ntwo\n"q"\xe9', "offset 3 of line 4"),
        ("a.txt", "line", b"one\n\xe9", "offset 0 of line 2"),
        ("a.csv", None, b'id,text\n1,a\n2,"b\ncaf\xe9"\n', "offset 3 of line 4"),
        ("a.csv", None, b"id,text\n1,caf\xe9\n", "offset 5 of line 2"),
    ],
)
def test_bad_utf8_is_refused_with_its_place_in_the_file(file, name, unit, content, place):
    with pytest.raises(stream.DataError, match=f"bad UTF-8: byte 0xE9 at {place};"):
        texts_of(file(content, name), txt_record=unit)


def test_excels_unicode_text_is_refused_with_advice_that_keeps_it_a_table(file):
    saved = "id\ttext\r\n1\tcafé\r\n"
    with pytest.raises(stream.DataError, match=r"iconv -f UTF-16 .*name the result \.tsv"):
        texts_of(file(saved.encode("utf-16"), "a.txt"))
    assert texts_of(file(saved.encode(), "a.tsv")) == ["café"]


def test_a_cell_may_be_larger_than_the_csv_modules_own_limit(file):
    assert texts_of(file(sheet([["text", "id"], ["a\n" * 200_000, 1]]), "a.csv")) == ["a\n" * 200_000]


UNITS = {
    None: ["One line\n  and {another}\n \n\nSecond\u2028é"],
    "line": ["One line", "  and {another}", "Second\u2028é"],
    "paragraph": ["One line\n  and {another}", "Second\u2028é"],
}


@pytest.mark.parametrize("unit", UNITS)
def test_a_text_file_as_it_is_saved(file, unit):
    plain = PROSE.encode()
    windows = codecs.BOM_UTF8 + plain.replace(b"\n", b"\r\n")
    for name, content in {
        "a.txt": plain,
        "B.TXT": windows,
        "c.txt": plain.strip(),
        "d.txt.gz": gzip.compress(plain),
    }.items():
        assert texts_of(file(content, name), txt_record=unit) == UNITS[unit]
    assert texts_of(file(b" \n", "empty.txt"), txt_record=unit) == []


WRAPPED = "A paragraph that is\nwrapped.\n\n"
UNCLEAR = {"two": "a\nb", "a stray gap": "doc\n" * 30 + "\ndoc", "long": f"{'a' * 300}\n" * 3 + "\na", "cr": "a\rb\r"}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_text_that_may_have_a_document_on_each_line_asks(file, name):
    path, lines = file(gzip.compress(UNCLEAR[name].encode()), "a.txt.gz"), UNCLEAR[name].splitlines()
    with pytest.raises(stream.SettingsError, match=r"a\.txt\.gz: .*txt_record='line'.*txt_record='file'"):
        texts_of([file(b"one", "b.txt"), path], on_error="skip")
    assert texts_of(path, txt_record="line") == list(filter(None, lines))
    assert texts_of(path, txt_record="file") == ["\n".join(lines)]


def test_prose_and_each_of_many_small_texts_are_one_document(file):
    assert texts_of(file(WRAPPED.encode() * 9, "a.txt")) == [(WRAPPED * 9).strip()]
    many = [file(b"a\nb", f"{number}.txt") for number in range(10)]
    assert texts_of(many) == ["a\nb"] * 10
    with pytest.raises(stream.SettingsError, match=r"large\.txt: each of its lines"):
        texts_of([*many, file(b"a document\n" * 100_000, "large.txt")])


def test_an_append_asks_about_a_new_text_and_takes_the_answer(file, tmp_path):
    inputs, folder = [file(jsonl([{"text": "a"}]), "a.jsonl"), file(b"b\nc", "b.txt")], tmp_path / "out"
    stream.pack_to_folder_sync(inputs[0], folder, **BYTES)
    with pytest.raises(stream.SettingsError, match="each of its lines"):
        stream.pack_to_folder_sync(inputs, folder, append=True, **BYTES)
    stream.pack_to_folder_sync(inputs, folder, append=True, txt_record="line", **BYTES)
    assert sequences(stream.BinReader(folder)) == [[97, 256], [98, 256], [99, 256]]


def test_the_flag_makes_stdin_text_and_leaves_other_files_alone(file, caplog):
    done = run("pack", "--tokenizer", "bytes", "--pack-size", 99, "--txt-record", "line", input=b"a\nb\n")
    assert json.loads(done.stdout)["input_ids"] == [97, 256, 98, 256]
    records = file(jsonl([{"text": "a"}]), "a.jsonl")
    assert texts_of([records, file(b"b\nc", "b.txt")], txt_record="line") == ["a", "b", "c"]
    assert not caplog.text
    assert texts_of(records, txt_record="line") == ["a"] and "txt_record has no effect" in caplog.text


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_json_is_json_under_any_name(file, name):
    assert texts_of(file(jsonl([{"text": "a"}, {"text": "b"}]), name)) == ["a", "b"]


@pytest.mark.parametrize(
    "text", ["PAR1 is a receptor", "PAR1\n\nand more", "ARROW1 points up", "BZh is Breizh", "BZh9 too"]
)
def test_a_text_may_begin_with_the_letters_of_a_binary_format(file, text):
    assert texts_of(file(text.encode(), "a.txt")) == [text]


def test_the_error_for_a_missing_extra_names_the_file_that_needs_it(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(stream.SettingsError, match=r"a\.txt: this needs the 'parquet' extra"):
        texts_of(file(b"PAR1\x15\x04", "a.txt"))
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(stream.SettingsError, match=r"s3://bucket/a\.jsonl: this needs the 's3' extra"):
        texts_of("s3://bucket/a.jsonl")


def test_a_text_that_is_too_large_or_has_another_suffix_gets_advice(file):
    with pytest.raises(stream.DataError, match="txt_record='paragraph' or txt_record='line'"):
        texts_of(file(b"words\n\n" * 99, "a.txt"), max_record_bytes=100)
    with pytest.raises(stream.DataError, match=r"suffix \.txt"):
        texts_of(file(b"words\n", "a.md"))


def test_a_folder_asks_about_them_and_a_glob_does_not(file, tmp_path):
    file(b"a", "a.txt"), file(b"text\nb", "b.csv"), file(jsonl([{"text": "c"}]), "c.jsonl")
    with pytest.raises(stream.DataError, match=r"b\.csv: this file may be data"):
        texts_of(tmp_path, exclude="*.txt")
    assert texts_of(tmp_path, exclude="*.txt,*.csv") == ["c"]
    assert texts_of(f"{tmp_path}/*") == ["a", "b", "c"]


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress)])
def test_a_folder_asks_about_compressed_ones_too_unless_they_hold_json(file, tmp_path, suffix, compress):
    file(compress(b"a"), f"a.txt.{suffix}"), file(compress(jsonl([{"text": "b"}])), f"b.txt.{suffix}")
    with pytest.raises(stream.DataError, match=rf"a\.txt\.{suffix}: this file may be data"):
        texts_of(tmp_path)
    assert texts_of(tmp_path, exclude="a.txt.*") == ["b"]
    assert texts_of(f"{tmp_path}/*") == ["a", "b"]


def test_a_set_of_paths_is_read_in_one_order(file):
    names = list("abcdefghij")
    assert texts_of({file(name.encode(), f"{name}.txt") for name in names}) == names


@pytest.mark.parametrize(
    ("name", "start", "rest"), [("a.csv", 'id,text\n1,a\n2,"b\n', 'c"\n'), ("a.txt", "a\n\n\nb\n", "c\n\n")]
)
def test_a_followed_file_waits_for_the_end_of_a_record_and_resumes(tmp_path, name, start, rest):
    (path := tmp_path / name).write_text(start)
    options = BYTES | {"follow": True, "max_wait": 0, "txt_record": "paragraph"}
    with stream.pack(path, **options) as first:
        assert sequences([next(first)]) == [[97, 256]]
        state = first.state_dict()
        with Path(path).open("a") as growing:
            growing.write(rest)
        assert sequences([next(first)]) == [[98, 10, 99, 256]]
    with stream.pack(path, **options) as second:
        second.load_state_dict(state)
        assert sequences([next(second)]) == [[98, 10, 99, 256]]


def test_a_whole_text_file_cannot_be_followed(file):
    with pytest.raises(stream.DataError, match="cannot tell when a text file is whole"):
        texts_of(file(b"words\n", "a.txt"), follow=True)
