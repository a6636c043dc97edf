"""The API as an editor, a type checker and a reader of its errors see it."""

import dataclasses
import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import anyio
import pytest
from support import jsonl, needs, of_lengths, rows, run, sequences

import stream

PROGRAM = """
from collections.abc import AsyncIterator
from typing import assert_type

import stream

async def stage(batches: AsyncIterator[stream.Batch[str]]) -> AsyncIterator[stream.Batch[str]]:
    async for batch in batches:
        yield batch.map(str.upper)

async def main(settings: stream.Settings, options: stream.Options) -> None:
    async with stream.pack("in", tokenizer="bytes", pack_size=8, after={"parse": stage}) as run:
        async for packed in run:
            assert_type(packed, stream.Bin)
    assert_type(next(stream.pack("in", settings, **options)), stream.Bin)
    assert_type(await stream.pack_to_file("in", "out", settings, pad=True), stream.Stats)
    assert_type(stream.pack_to_folder_sync("in", "out", strategy="sequential"), stream.Stats)
    stream.stages.parse(stream.stages.read("in", settings), settings)
    stream.pack("in", tokeniser="bytes")  # call-arg
    stream.pack("in", pack_size="8")  # arg-type
    stream.pakc("in")  # attr-defined
    stream.pack("in", after={"parsing": stage})  # dict-item
    await stream.pack_to_folder("in", "out", strategy="best")  # arg-type
    stream.pack_to_file_sync("in", "out", tokeniser="bytes")  # call-arg
"""


def test_options_are_the_fields_of_settings():
    assert typing.get_type_hints(stream.Options) == typing.get_type_hints(stream.Settings)
    assert stream.Options.__optional_keys__ == {each.name for each in dataclasses.fields(stream.Settings)}


def test_mypy_rejects_the_marked_lines_and_no_others(tmp_path):
    needs("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "stream").symlink_to(Path(stream.__file__).parent)
    skipped = ["numpy", "tokenizers", "fastokens", "pyarrow", "tqdm", "fsspec", "ray", "torch", "huggingface_hub"]
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\ncache_dir = /dev/null\n"
        f"[mypy-{','.join(name + '.*' for name in skipped)}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    marked = [(str(at), line.split("# ")[1]) for at, line in enumerate(PROGRAM.splitlines(), 1) if "# " in line]
    assert re.findall(r":(\d+): error: .*\[([a-z-]+)\]$", result.stdout, re.M) == marked, result.stdout + result.stderr


@pytest.mark.parametrize(("keywords", "lengths"), [({}, [4, 4, 1]), ({"pack_size": 6}, [6, 3])])
@pytest.mark.parametrize("name", ["pack", "pack_to_file", "pack_to_file_sync", "pack_to_folder", "pack_to_folder_sync"])
def test_each_way_in_takes_settings_and_keywords_override_them(tmp_path, name, keywords, lengths):
    settings, out = stream.Settings(pack_size=4, strategy="sequential", overlong="split"), tmp_path / "out.jsonl"
    if name == "pack":
        bins = list(packing := stream.pack(of_lengths(9), settings, **keywords))
        stats = packing.stats
    else:

        def call():
            return getattr(stream, name)(of_lengths(9), out, settings, **keywords)

        stats, bins = call() if name.endswith("_sync") else anyio.run(call), stream.BinReader(out)
    assert list(map(len, sequences(bins))) == lengths
    assert (stats.bins, stats.tokens_out, settings.pack_size) == (len(lengths), 9, 4)


@pytest.mark.parametrize("write", [stream.pack_to_file_sync, stream.pack_to_folder_sync])
def test_a_sync_writer_works_inside_a_running_loop(tmp_path, write):
    async def main():
        return write(of_lengths(3, 2, 1), tmp_path / "out.jsonl", pack_size=4)

    assert anyio.run(main).bins == 2
    assert rows(stream.BinReader(tmp_path / "out.jsonl")) == rows(stream.pack(of_lengths(3, 2, 1), pack_size=4))


@pytest.mark.parametrize(
    ("record", "options"),
    [({"text": "ab"}, {}), ({"text": "ab"}, {"pad": True}), ({"prompt": "a", "completion": "b"}, {})],
)
def test_to_dict_is_the_row_of_jsonl(tmp_path, record, options):
    (source := tmp_path / "in.jsonl").write_bytes(jsonl([record] * 2))
    settings = stream.Settings(tokenizer="bytes", pack_size=8, sources=True, **options)
    stream.pack_to_file_sync(source, tmp_path / "out.jsonl", settings)
    [packed] = stream.pack(source, settings)
    assert json.loads(json.dumps(packed.to_dict())) == json.loads((tmp_path / "out.jsonl").read_text())


def test_every_exported_name_resolves():
    assert [name for name in stream.__all__ if not hasattr(stream, name)] == []
    assert dir(stream) == sorted(set(stream.__all__))
    assert not hasattr(stream, "pakc")


REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text()


def types_in(value):
    """The types of `value` and of all that its documented fields hold."""
    yield type(value)
    entry = REFERENCE.partition(f"### `stream.{type(value).__name__}`")[2].partition("###")[0]
    names = [name for name in re.findall(r"^(\w+): ", entry, re.M) if hasattr(value, name)]
    for each in value if isinstance(value, list | tuple) else [getattr(value, name) for name in names]:
        yield from types_in(each)


def test_the_types_that_users_receive_are_exported(tmp_path):
    received = set()

    async def stage(items):
        async for item in items:
            received.update(types_in([getattr(item, "columns", None)] if getattr(item, "vocabulary", None) else []))
            received.update(types_in(item))
            yield item

    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    options = {"tokenizer": "bytes", "pack_size": 8, "on_error": "skip", "chat_template": template, "as_chat": False}
    for record in [{"text": "a"}, {"input_ids": [1]}, {"prompt": "a", "completion": "b"}, {"messages": turns}]:
        after = dict.fromkeys(["read", "parse", "tokenize", "fit", "pack"], stage)
        packing = stream.pack([record, {"no": "shape"}], after=after, **options)
        received.update(types_in([packing, list(packing), packing.stats]))
    ours = {kind for kind in received if kind.__module__.startswith("stream.")}
    assert {stream.Chat, stream.Reject, stream.Source} <= ours
    assert ours - {getattr(stream, name) for name in stream.__all__} == set()


@pytest.mark.parametrize(
    ("records", "options", "in_python", "in_the_command"),
    [
        ([], {"align": 16}, "align 16 is larger than pack_size 8", "--align 16 is larger than --pack-size 8"),
        ([{"text": "a"}, {"text": 1}], {}, "(on_error='skip' leaves", "(--on-error skip leaves"),
        ([{"text": "a" * 9}], {"overlong": "error"}, "a larger pack_size;", "a larger --pack-size;"),
    ],
)
def test_errors_name_keywords_in_python_and_flags_in_the_command(records, options, in_python, in_the_command):
    options = {"tokenizer": "bytes", "pack_size": 8} | options
    with pytest.raises(stream.StreamError) as caught:
        list(stream.pack(records, **options))
    assert in_python in str(caught.value)
    assert "--" not in str(caught.value)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert in_the_command in run("pack", "-", *flags, input=jsonl(records)).stderr.decode()


@pytest.mark.parametrize(
    ("name", "record", "options", "kept"),
    [
        ("in.jsonl", {"--pack-size": 1}, {}, "--pack-size"),
        ("in.jsonl", {"text": ["it's --on-error skip"]}, {}, "it's --on-error skip"),
        ("in.jsonl", {"text": "a"}, {"eos": "a --no-eos b"}, "a --no-eos b"),
        ("run --pack-size 8.jsonl", {"text": 1}, {}, "run --pack-size 8.jsonl"),
        ("run --pack-size 8.jsonl", {"text": 1}, {"on_error": "skip"}, "run --pack-size 8.jsonl"),
    ],
)
def test_a_users_text_that_looks_like_a_flag_is_left_alone(tmp_path, name, record, options, kept):
    (tmp_path / name).write_bytes(jsonl([record]))
    with pytest.raises(stream.StreamError, match=re.escape(kept)):
        list(stream.pack(tmp_path / name, tokenizer="bytes", pack_size=8, **options))
