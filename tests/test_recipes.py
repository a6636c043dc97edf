"""Recipes as people write them, and options that hold for one source alone."""

import gzip
import json
from pathlib import Path

import anyio
import pytest
from public_kit import assistant, chat, packed, template_of, user, written
from support import imported, jsonl, needs, run, sequences

import stream
from stream import Recipe, RecipeSource

HEAD = "tokenizer: bytes\nengine: tokenizers\npack_size: 64\n"
MIX = "mix:\n  - name: a\n    inputs: a.jsonl\n"
BYTES = {"tokenizer": "bytes", "engine": "tokenizers", "pack_size": 64}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written([{"text": "Aa", "body": "Bb"}], "a.jsonl")


def saved(text, name="mix.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def texts(bins):
    return sorted(bytes(each for each in ids if each < 256).decode() for ids in sequences(bins))


def printed(*arguments, **options):
    result = run("pack", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return sorted(
        bytes(each for each in json.loads(row)["input_ids"] if each < 256).decode()
        for row in result.stdout.splitlines()
    )


@pytest.mark.parametrize(
    "text",
    [
        (HEAD + MIX).encode("utf-8-sig"),
        (HEAD + MIX).encode("utf-16"),
        (HEAD + MIX).replace("\n", "\r\n"),
        (HEAD + MIX).replace("\n", "\t# größe\n").replace(": ", ":\t"),
        "---\n" + HEAD + MIX + "...\n",
        json.dumps(BYTES | {"mix": [{"name": "a", "inputs": ["a.jsonl"]}]}, indent="\t"),
    ],
)
def test_ways_to_save_a_recipe(text):
    assert texts(stream.pack(recipe=saved(text))) == ["Aa"]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("max_tokens", "1e9", 10**9),
        ("max_tokens", "2.5B", 25 * 10**8),
        ("max_tokens", "1_000", 1000),
        ("validation", "5e-3", 0.005),
        ("shuffle", "1e5", 100_000),
        ("seed", "010", 10),
        ("seed", "08", 8),
        ("template_date", "2024-01-31", "2024-01-31"),
        ("bos", "no", False),
        ("pack_size", "'256'", 256),
        ("max_wait", "'0.5'", 0.5),
        ("pad", "'false'", False),
        ("eos", "'256'", "256"),
    ],
)
def test_values(key, text, value):
    assert stream.load_recipe(saved(f"{key}: {text}\n{MIX}")).options == {key: value}


@pytest.mark.parametrize("name", ["no", "2024", "010", "1.10", "2024-01-31"])
def test_names_of_sources_and_folders_stay_text(name):
    [source] = stream.load_recipe(saved(f"mix:\n  - name: {name}\n    inputs: {name}\n")).mix
    assert (source.name, source.inputs) == (name, [name])


def test_a_source_may_merge_another():
    text = "mix:\n- &a {name: a, inputs: a.jsonl, normalize: lowercase}\n- <<: *a\n  name: b\n  text_field: body\n"
    assert texts(stream.pack(recipe=saved(HEAD + text))) == ["aa", "bb"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs the key 'mix'"),
        ("mix:\n  a:\n    inputs: a.jsonl\n", "needs the key 'mix'"),
        ("sources:\n  - name: a\n", "needs the key 'mix'"),
        ("mix: []", "one or more sources"),
        ("pack-size: 8\n" + MIX, "line 1: unknown key 'pack-size'; did you mean 'pack_size'"),
        (MIX + "    wieght: 1\n", "line 4: unknown key 'wieght'; did you mean 'weight'"),
        (MIX + "    inputs: b.jsonl\n", "line 4: the key 'inputs' comes twice"),
        (MIX + "    pack_size: 8\n", "source 'a': 'pack_size' is an option of the whole run"),
        (MIX + "    weight: 70:30\n", r"mix\[0\].weight"),
        (MIX + "    weight: 0\n", "source 'a': weight must be"),
        (MIX + "    eos: no\n", "source 'a': eos: Expected"),
        (MIX + "  - {name: a, inputs: x}\n", "2 sources are named 'a'"),
        (MIX + "  - {name: b, inputs: x, weight: 1}\n", "source 'a' has no weight"),
        (MIX.replace("a.jsonl", "''"), "line 3: inputs is empty"),
        (MIX.replace("a.jsonl", "*.jsonl"), "line 3: bad YAML.*needs quotes"),
        (MIX.replace("  -", "\t-"), "line 2: bad YAML"),
        ("tokenizer: 5\n" + MIX, "tokenizer: expected"),
        ("pack_size: many\n" + MIX, "pack_size: Expected"),
    ],
)
def test_a_mistake_gets_one_line(text, message):
    with pytest.raises(stream.SettingsError, match=f"^mix.yaml: .*{message}"):
        stream.load_recipe(saved(text))


def levels_of_aliases(form):
    """Six levels of ten: past the limit, and yet harmless if they were spelled out."""
    levels = (f"k{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * 10) for n in range(6))
    return "{k0: &a0 {x: y}, " + ", ".join(levels) + "}"


@pytest.mark.parametrize("key", ["template_vars", "tokenizer", "<<"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (levels_of_aliases("[%s]"), "aliases stand for more than"),
        (levels_of_aliases("{<<: [%s]}"), "aliases stand for more than"),
        (f"{{a: &a {'x' * 20_000}, b: [{'*a, ' * 1000}]}}", "aliases stand for more than"),
        ("&a {a: *a}", "aliases stand for more than"),
        ("{a: " * 200 + "}" * 200, "nested more than"),
    ],
    ids=["lists", "merges", "a long text", "itself", "nesting"],
)
def test_a_small_recipe_cannot_stand_for_a_huge_one(key, value, cause):
    with pytest.raises(stream.SettingsError, match=f"^mix.yaml: line 4: .*{cause}"):
        stream.load_recipe(saved(f"{MIX}{key}: {value}\n"))


@pytest.mark.parametrize("inputs", ["a.jsonl", "'*.jsonl'", "../*/a.jsonl", "~/a.jsonl"])
@pytest.mark.parametrize("folder", ["my recipes", "v[1]"])
def test_paths_are_relative_to_the_recipe(folder, inputs, monkeypatch):
    monkeypatch.setenv("HOME", str(Path(folder).absolute()))
    path = saved(HEAD + MIX.replace("a.jsonl", inputs), f"{folder}/mix.yaml")
    written([{"text": "beside"}], f"{folder}/a.jsonl")
    assert texts(stream.pack(recipe=path)) == ["beside"]


def test_the_parent_of_a_linked_folder_is_its_real_one():
    saved(HEAD + MIX.replace("a.jsonl", "../a.jsonl"), "project/recipes/mix.yaml")
    written([{"text": "the project's"}], "project/a.jsonl")
    Path("link").symlink_to("project/recipes")
    assert texts(stream.pack(recipe="link/mix.yaml")) == ["the project's"]


def test_a_tokenizer_is_not_taken_from_the_working_folder():
    Path("model").mkdir()
    assert stream.load_recipe(saved("tokenizer: model\n" + MIX, "r/mix.yaml")).options == {"tokenizer": "r/model"}


def test_a_flag_overrides_the_recipe_but_not_a_source():
    saved(HEAD + "shape: messages\nout_dir: packed\n" + MIX + "  - {name: b, inputs: a.jsonl, text_field: text}\n")
    assert printed("--recipe", "mix.yaml", "--text-field", "body", "--max-sequences", 1, "-o", "-") == ["Aa", "Bb"]
    assert not Path("packed").exists()


def test_a_flag_at_its_default_overrides_the_recipe_and_is_held_to_on_resuming():
    saved(HEAD + "seed: 5\nshuffle: 4\nout_dir: packed\n" + MIX)
    assert run("pack", "--recipe", "mix.yaml", "--seed", 0).returncode == 0
    assert b"--seed was 0 and is now 5" in run("pack", "--recipe", "mix.yaml").stderr
    assert b"already finished" in run("pack", "--recipe", "mix.yaml", "--seed", 0).stderr


PAIR = {"prompt": "p", "completion": "c", "question": "q", "answer": "a"}
TALK = chat(user("u"), assistant("a"), user("v"), assistant("b"))


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        ({"completion_field": "answer"}, {"prompt_field": "question"}, "q«a¶»"),
        ({"text_field": "answer"}, {"shape": "text"}, "«a¶»"),
        ({"text_field": "answer"}, {"prompt_field": "question"}, "q«c¶»"),
        ({"no_eos": True}, {"eos": "<|endoftext|>"}, "p«c¶»"),
        ({"eos": "<|endoftext|>"}, {"no_eos": True}, "p«c»"),
    ],
)
def test_a_source_inherits_what_it_does_not_contradict(shared, own, expected):
    assert packed(Recipe([RecipeSource("a", [PAIR], **own)], **shared), None).shown() == [expected]


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("record", "own"),
    [
        (PAIR | {"text": "pc"}, {"shape": "text"}),
        (PAIR, {"text_field": "answer"}),
        (PAIR, {"prompt_field": "question", "completion_field": "answer"}),
        (PAIR, {"train_on": "all"}),
        (PAIR, {"as_chat": True}),
        (PAIR, {"eos": "!"}),
        (PAIR, {"no_eos": True}),
        (PAIR, {"prepare": lambda record: {"text": record["answer"]}}),
        ({"text": "Big"}, {"normalize": "lowercase"}),
        ({"text": "a<|endoftext|>b"}, {"parse_special": True}),
        ({"text": "x" * 99}, {"overlong": "truncate"}),
        (TALK, {"train_on": "last"}),
        (TALK, {"chat_template": "other.jinja"}),
        (TALK, {"template_vars": {"lead": "hi"}}),
    ],
)
def test_an_option_of_a_source_acts_on_it_alone(record, own, place):
    def shown(source, **options):
        return packed(source, None, **{"chat_template": "chat.jinja", "as_chat": False, **BYTES} | options).shown()

    saved(template_of(opening="{{ lead }}"), "chat.jinja")
    saved(template_of(opening="other "), "other.jinja")
    plain, changed = shown([record]), shown([record], **own)
    assert plain != changed
    mix = [RecipeSource(f"s{each}", [record], **own if each == place else {}) for each in (0, 1)]
    assert sorted(shown(Recipe(mix))) == sorted(plain + changed)


def test_only_the_source_that_says_so_skips_bad_records():
    lax = RecipeSource("lax", [{"text": "a"}, {"text": 1}], on_error="skip")
    assert packed(Recipe([lax]), None).stats.by_source["lax"].records_dropped == {"wrong-type": 1}
    with pytest.raises(stream.DataError, match=r"bad\.jsonl: line 2"):
        packed(Recipe([lax, RecipeSource("strict", written([{"text": "a"}, {"text": 1}], "bad.jsonl"))]), None)


def test_files_of_every_kind_and_stdin():
    arrow, parquet = imported("pyarrow"), imported("pyarrow.parquet")
    parquet.write_table(arrow.table({"content": ["parquet"] * 9}), "p.parquet")
    saved(json.dumps([{"text": "array  "}] * 9, indent=1), "j.json")
    saved(gzip.compress(jsonl([{"text": "gzip   "}] * 9)), "g.jsonl.gz")
    mix = [{"name": name, "inputs": name, "weight": 1} for name in ("p.parquet", "j.json", "g.jsonl.gz", "-")]
    mix[0]["text_field"] = "content"
    saved(json.dumps(BYTES | {"max_sequences": 1, "max_tokens": 32, "mix": mix}))
    found = printed("--recipe", "mix.yaml", input=jsonl([{"text": "stdin  "}] * 9))
    assert found == ["array  ", "gzip   ", "parquet", "stdin  "]


def test_lists_generators_and_async_iterables():
    async def arriving():
        while True:
            yield {"text": "a"}

    async def main():
        inputs = {"a": arriving(), "g": ({"text": "g"} for _ in range(9)), "l": [{"text": "l"}] * 9}
        recipe = Recipe([RecipeSource(name, each, weight=1) for name, each in inputs.items()], max_tokens=12, **BYTES)
        async with stream.pack(recipe) as packing:
            return [each async for each in packing]

    assert "".join(texts(anyio.run(main))) == "aaggll"


@pytest.mark.parametrize("format", ["jsonl", "parquet", "megatron", "nemo", "bridge"])
def test_every_format(format):
    needs("pyarrow")
    mix = [RecipeSource("a", "a.jsonl"), RecipeSource("b", "a.jsonl", text_field="body")]
    stream.pack_to_folder_sync(Recipe(mix, **BYTES), "out", format=format)
    assert texts(stream.BinReader("out")) == ["Aa", "Bb"]


def test_by_file_counts_each_file_in_a_table():
    written([{"text": "abcdefgh"}, {"text": 1}], "b.jsonl")
    flags = "--tokenizer=bytes", "--pack-size=64", "--on-error=skip", "--by-file"
    assert [line.split() for line in run("pack", "a.jsonl", "b.jsonl", *flags).stderr.decode().splitlines()[-2:]] == [
        ["a.jsonl", "1", "3", "25.0%", "100.0%", "25.0%", "0"],
        ["b.jsonl", "1", "9", "75.0%", "100.0%", "75.0%", "1", "wrong-type"],
    ]


@pytest.mark.parametrize("flag", ["--stats", "--rejects"])
def test_no_output_replaces_the_recipe(flag):
    assert b"would be overwritten" in run("pack", "--recipe", saved(HEAD + MIX), flag, "mix.yaml").stderr
    assert Path("mix.yaml").read_text() == HEAD + MIX
