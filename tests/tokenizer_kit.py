"""The ids that a run gives, and those that `tokenizers` itself gives."""

import tokenizers
from support import sequences

import stream

# tokenizers 1.x compiles a tokenizer before use; 0.23 encodes with it directly.
COMPILES = hasattr(tokenizers.Tokenizer, "compile")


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
