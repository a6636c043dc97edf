"""fastokens is used only once it has passed a probe, whose verdict holds for one definition and pair of engines."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
from support import imported, run, sequences

import stream

fastokens = imported("fastokens")
RIGHT = [list(b"a b")]


def packed(tokenizer="bytes", engine="fastokens"):
    bins = stream.pack([{"text": "a b"}], tokenizer=tokenizer, engine=engine, no_eos=True, pack_size=9)
    return sequences(bins), bins.stats.engine


def verdicts_in(cache):
    return list((cache / "probes").iterdir())


def test_a_second_load_needs_neither_the_probe_nor_tokenizers(empty_cache, monkeypatch):
    assert packed() == (RIGHT, "fastokens")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert packed() == (RIGHT, "fastokens")


def test_another_definition_or_version_is_probed_anew(empty_cache, saved, file):
    folder, definition = saved()
    packed(folder)
    model = json.loads(definition)["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    assert packed(saved(model=model)[0])[0] == [list(b"b a")]
    assert len(verdicts_in(empty_cache)) == 2
    newer = file(b"Name: fastokens\nVersion: 99\n", "site/fastokens-99.dist-info/METADATA").parents[1]
    path = os.pathsep.join([str(newer), *sys.path])
    flags = "--tokenizer", folder, "--engine", "fastokens", "--no-eos", "--pack-size", 9
    done = run("pack", "-", *flags, input=b'{"text": "a"}', env=os.environ | {"PYTHONPATH": path})
    assert (done.returncode, len(verdicts_in(empty_cache))) == (0, 3), done.stderr


def test_an_engine_that_fails_the_probe_is_never_used_and_that_is_remembered(empty_cache, saved, monkeypatch):
    gives_no_ids = SimpleNamespace(encode_batch_flat=lambda texts, **_: (b"", bytes(8 * (len(texts) + 1))))
    with monkeypatch.context() as patch:
        patch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=lambda _: gives_no_ids))
        lowering = saved(normalizer={"type": "Lowercase"})[0]  # Which the built-in engine declines.
        assert packed(lowering, engine="auto") == (RIGHT, "tokenizers")
    with pytest.raises(stream.SettingsError, match=r"engine='fastokens' cannot run.*differ"):
        packed(lowering)


def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_a_probe(empty_cache, monkeypatch):
    packed()
    [verdict] = verdicts_in(empty_cache)
    whole = verdict.read_bytes()
    assert b"prefix\x90" in whole  # An empty list, in MessagePack.
    verdict.write_bytes(whole.replace(b"prefix\x90", b"prefix\x91\x07"))
    assert (packed(), verdict.read_bytes()) == ((RIGHT, "fastokens"), whole)
    monkeypatch.setenv("STREAMPACK_CACHE", str(verdict))
    assert packed() == (RIGHT, "fastokens")


@pytest.mark.parametrize(
    ("engine", "module", "step"),
    [
        ("builtin", "stream.tokenizer.engines.builtin.native", "C compiler"),
        ("fastokens", "fastokens", "install fastokens"),
    ],
)
def test_an_engine_that_is_not_installed_says_how_to_get_it(empty_cache, monkeypatch, engine, module, step):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(stream.SettingsError, match=f"to resume a run that did, .*{step}"):
        packed(engine=engine)
