"""The ids that a run gives, and those that `tokenizers` itself gives."""

import importlib.util
import os

import pytest
import tokenizers
from support import sequences

import stream

# tokenizers 1.x compiles a tokenizer before use; 0.23 encodes with it directly.
COMPILES = hasattr(tokenizers.Tokenizer, "compile")
BPE_SEEDS = int(os.environ.get("STREAMPACK_BPE_SEEDS", "5"))
needs_c = pytest.mark.skipif(
    os.environ.get("STREAMPACK_EXPECT_BUILD") != "compiled"
    and not importlib.util.find_spec("stream.tokenizer.engines.builtin.native"),
    reason="this build has no C",
)


def added(id, content, **flags):
    off = dict.fromkeys(("special", "single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, **off, **flags}


def reference(definition, texts, parse_special=False):
    loaded = tokenizers.Tokenizer.from_str(definition)
    if COMPILES:
        options = {"encode_special_tokens": not parse_special, "truncation": None, "padding": None}
        return [encoding.ids for encoding in loaded.compile().encode_batch(texts, **options)]
    loaded.no_truncation()
    loaded.no_padding()
    loaded.encode_special_tokens = not parse_special
    return [encoding.ids for encoding in loaded.encode_batch(texts)]


def encoded(tokenizer, texts, **options):
    records = [{"text": text} for text in texts]
    return sequences(stream.pack(records, tokenizer=tokenizer, pack_size=1 << 20, strategy="sequential", **options))


def packed(folder, texts, parse_special=False, **options):
    """Each text's ids, and the engine that gave them."""
    records = [{"text": text} for text in texts]
    options |= {"no_eos": True, "parse_special": parse_special, "strategy": "sequential"}
    run = stream.pack(records, tokenizer=folder, pack_size=1 << 20, **options)
    return sequences(run), run.stats.engine


def check(tokenizer, texts, parse_special=False):
    folder, definition = tokenizer
    expected = reference(definition, texts, parse_special)
    found, engine = packed(folder, texts, parse_special, engine="builtin")
    assert engine == "builtin"
    for text, ids, right in zip(texts, found, expected, strict=True):
        assert ids == right, text
