"""Small tokenizers of each family, and ways to read a result, for the fine-tuning tests."""

import asyncio
import json
from array import array
from collections import Counter
from functools import cache
from itertools import count, groupby, pairwise

import tokenizers

import stream
from stream import Reject, stages

HAS_OFFSETS = not hasattr(tokenizers.Tokenizer, "compile")
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SENTENCEPIECE = ["metaspace-first", "metaspace-always", "legacy", "stripping"]
LOSSLESS = ["byte-level", "prefix-space", *SENTENCEPIECE]
KINDS = [*LOSSLESS, "nfc", "unigram", "wordpiece"]

# How a byte-level vocabulary spells each byte.
_STAND_INS = map(chr, count(256))
BYTE_NAMES = [chr(byte) if chr(byte).isprintable() and byte != 32 else next(_STAND_INS) for byte in range(256)]

_CORPUS = "user\nhello there\n\nassistant\n\nthe answer is four. A: hello  Q: what is it? caf\u00e9 " * 2
_LETTERS = [chr(code) for code in range(33, 127)] + ["\u00e9"]


def _bpe(alphabet, words):
    """Merge the commonest pairs of `words`, which are cut coarsely so that merges cross spaces and newlines."""
    words, vocab, merges = [list(word) for word in words], [*SPECIALS, *alphabet], []
    while len(merges) < 45:
        pairs = Counter(pair for word in words for pair in pairwise(word) if set(pair) <= set(vocab))
        if not pairs:
            break
        best = pairs.most_common(1)[0][0]
        merges.append(list(best))
        vocab.append("".join(best))
        for word in words:
            i = 0
            while i < len(word) - 1:
                if (word[i], word[i + 1]) == best:
                    word[i : i + 2] = ["".join(best)]
                i += 1
    return {"type": "BPE", "vocab": {token: i for i, token in enumerate(dict.fromkeys(vocab))}, "merges": merges}


@cache
def definition(kind):
    """The tokenizer.json of a kind. Each adds a BOS."""
    normalizer = None
    words = [" " + word for word in _CORPUS.split(" ")] + _CORPUS.split(" ") + ["  ", "\n\n"] * 3
    pre_tokenizer = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
    if kind in ("byte-level", "prefix-space", "nfc"):
        model = _bpe(BYTE_NAMES, [[BYTE_NAMES[byte] for byte in word.encode()] for word in words])
        spaced = kind == "prefix-space"
        pre_tokenizer = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": False, "use_regex": True}
        normalizer = {"type": "NFC"} if kind == "nfc" else None
    elif kind in SENTENCEPIECE:
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *_LETTERS]
        model = _bpe(alphabet, [word.replace(" ", "▁") for word in words])
        model |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
        if kind == "metaspace-first":
            pre_tokenizer["prepend_scheme"] = "first"
        elif kind != "metaspace-always":
            replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
            pre_tokenizer = None
    elif kind == "unigram":
        pieces = [[token, 0.0] for token in SPECIALS] + [[piece, -5.0] for piece in ["▁", "\n", *_LETTERS, "▁hello"]]
        model = {"type": "Unigram", "unk_id": 0, "vocab": pieces, "byte_fallback": False}
        normalizer = {"type": "NFKC"}
        pre_tokenizer["split"] = True
    else:
        vocab = [*SPECIALS, *_LETTERS, *("##" + letter for letter in _LETTERS), "hello", "the", "##re"]
        model = {"type": "WordPiece", "vocab": {token: i for i, token in enumerate(vocab)}, "unk_token": "<unk>"}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        normalizer, pre_tokenizer = {"type": "Lowercase"}, {"type": "BertPreTokenizer"}
    flags = {"single_word": False, "lstrip": False, "rstrip": kind == "stripping", "normalized": False, "special": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    post_processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    added = [{"id": i, "content": token, **flags} for i, token in enumerate(SPECIALS)]
    parts = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "post_processor": post_processor}
    return json.dumps({"version": "1.0", "added_tokens": added, **parts, "decoder": None, "model": model})


def model_in(folder, template=CHATML, kind="bytes", config=None, **options):
    """The options for a tokenizer and a template, whose files are written to `folder`."""
    if template is not None:
        options["chat_template"] = folder / "given.jinja"
        options["chat_template"].write_text(template, encoding="utf-8")
    if kind == "bytes":
        return {"tokenizer": "bytes", "engine": "tokenizers"} | options
    (folder / "tokenizer.json").write_text(definition(kind))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | (config or {})))
    return {"tokenizer": folder} | options


def _through(chain, records, options):
    """For each record, its Reject or the list of what the stages of `chain` make of it."""
    settings = stream.Settings(pack_size=1 << 20, **{"on_error": "skip"} | options)
    results = [[] for _ in records]

    async def collect():
        batches = stages.read(records, settings)
        for stage in chain:
            batches = stage(batches, settings)
        async for batch in batches:
            for line, record in zip(batch.lines, batch.records, strict=True):
                results[line - 1].append(record)
            for reject in batch.rejects:
                results[reject.line - 1] = reject

    asyncio.run(collect())
    return results


def parsed(record, **options):
    """The record as the stages before `tokenize` leave it, or its Reject."""
    [result] = _through([stages.parse, stages.normalize], [record], options)
    return result if isinstance(result, Reject) else result[0]


def encode(options, records):
    """The sequences of each record, or its Reject."""
    return _through([stages.parse, stages.tokenize], records, options)


def record_of(turns, tools=None, **beside):
    return {"messages": turns, "tools": tools, **beside}


def dialogue(*contents):
    """Turns that alternate between user and assistant."""
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def calling(arguments, content="", **more):
    call = {"type": "function", "id": "call12345", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call], **more}


def ids_of(tokens):
    return array("i", tokens.ids).tolist()


def shown(result):
    """A result of the `bytes` tokenizer as text with the trained parts in «», or the reason for having none."""
    return result.reason if isinstance(result, Reject) else " + ".join(map(_marked, result))


def show(options, turns, tools=None):
    return shown(encode(options, [record_of(turns, tools)])[0])


def _marked(tokens):
    runs = groupby(zip(ids_of(tokens), tokens.mask or bytes(len(tokens)), strict=True), lambda pair: pair[1])
    spelled = [(bit, b"".join(b"<|endoftext|>" if i == 256 else bytes([i]) for i, _ in run)) for bit, run in runs]
    return "".join(f"«{text.decode()}»" if bit else text.decode() for bit, text in spelled)
