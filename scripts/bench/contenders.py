"""What the benchmark runs, each in a process of its own: python contenders.py NAME ARGUMENTS...

Each prints one JSON object. Token counts include one EOS for each text, as streampack's do.
"""

import gc
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

PACK_SIZE = 2048
Result = dict[str, Any]


def _texts(file: str) -> Iterator[list[str]]:
    import msgspec
    import zstandard

    decode = msgspec.json.Decoder(msgspec.defstruct("Record", [("text", str)])).decode_lines
    rest = b""
    with zstandard.open(file, "rb") as source:
        while chunk := source.read(1 << 21):
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            yield [record.text for record in decode(lines)]


def yardstick(file: str, model: str) -> Result:
    """Reads and tokenizes with fastokens. It packs, checks and writes nothing."""
    import fastokens

    encode = fastokens.Tokenizer.from_file(f"{model}/tokenizer.json").encode_batch_flat
    return {"tokens": sum(len(encode(texts, split_special_tokens=True)[0]) // 4 + len(texts) for texts in _texts(file))}


def tokenize_only(file: str, model: str, added: str = "1") -> Result:
    """The same with `tokenizers`, of either line. `added` is the special tokens that each text would get."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    if hasattr(tokenizer, "compile"):
        encode, options = tokenizer.compile().encode_batch, {"encode_special_tokens": True}
    else:
        tokenizer.encode_special_tokens = True
        encode, options = tokenizer.encode_batch_fast, {}
    batches = (encode(texts, add_special_tokens=False, **options) for texts in _texts(file))
    return {"tokens": sum(sum(map(len, batch)) + int(added) * len(batch) for batch in batches)}


def gigatoken_only(file: str, model: str) -> Result:
    """The same with gigatoken. It always parses special tokens, so its count differs where the texts spell any."""
    import gigatoken

    encode = gigatoken.Tokenizer.from_json(Path(model, "tokenizer.json").read_bytes()).encode_batch
    return {"tokens": sum(len(encode(texts).layout.content) + len(texts) for texts in _texts(file))}


def async_for(file: str, model: str) -> Result:
    import asyncio

    import stream

    async def count() -> Result:
        run = stream.pack(file, tokenizer=model, pack_size=PACK_SIZE)
        return {"tokens": sum([len(packed.input_ids) async for packed in run]), "bins": run.stats.bins}

    return asyncio.run(count())


def datasets_trl(file: str, model: str) -> Result:
    import datasets
    import pyarrow.compute
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, model_max_length=10**9, split_special_tokens=True)

    def encode(batch: Result) -> Result:
        rows = tokenizer(batch["text"], return_attention_mask=False)["input_ids"]
        return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in rows]}

    with tempfile.TemporaryDirectory() as cache:
        data = datasets.Dataset.from_json(file, cache_dir=cache)
        data = data.map(encode, batched=True, remove_columns=data.column_names, num_proc=os.cpu_count())
        packed = trl.pack_dataset(data, PACK_SIZE, strategy="bfd_split")
        tokens = pyarrow.compute.sum(pyarrow.compute.list_value_length(packed.data["input_ids"])).as_py()
        return {"tokens": tokens, "bins": len(packed)}


def gigatoken_lightbinpack(file: str, model: str) -> Result:
    """A short script of the fastest parts that there are. It holds everything in memory, and writes the ids alone."""
    import awkward
    import gigatoken
    import lightbinpack
    import numpy as np

    tokenizer = gigatoken.Tokenizer.from_json(Path(model, "tokenizer.json").read_bytes())
    rows = tokenizer.encode_files(gigatoken.JsonlFileSource([file]))
    ends = np.cumsum(awkward.num(rows).to_numpy())
    ids = np.insert(awkward.flatten(rows).to_numpy(), ends, tokenizer.vocab_size - 1)
    records = np.split(ids, ends[:-1] + np.arange(1, len(ends)))
    pieces = [record[start : start + PACK_SIZE] for record in records for start in range(0, len(record), PACK_SIZE)]
    bins = lightbinpack.ffd([len(piece) for piece in pieces], PACK_SIZE)
    np.concatenate([pieces[place] for places in bins for place in places]).tofile("out.bin")
    return {"tokens": len(ids), "bins": len(bins)}


def datatrove(file: str, model: str) -> Result:
    """It tokenizes and writes, and does not pack. Small batches keep its memory down at no cost in time."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    with tempfile.TemporaryDirectory() as out:
        reader = JsonlReader(str(Path(file).parent), glob_pattern=Path(file).name)
        writer = DocumentTokenizer(
            out, f"{model}/tokenizer.json", eos_token="<|endoftext|>", shuffle_documents=False, batch_size=1000
        )
        LocalPipelineExecutor([reader, writer], logging_dir=f"{out}/logs").run()
        return {"tokens": sum(path.stat().st_size for path in Path(out).glob("*.ds")) // 2}


def zephon(file: str, model: str) -> Result:
    """A loader that also tokenizes and packs as it reads. Its rows are counted, and not written."""
    import transformers
    from msgspec.json import encode
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.observability import ExecutionTrackingMode
    from zephon.work import StaticMixtureWorkSource

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, model_max_length=10**9, split_special_tokens=True)
    cutting = {"max_length": PACK_SIZE, "split_long_samples": True, "special_tokens": "eos"}
    with tempfile.TemporaryDirectory() as folder:
        # It reads a JSONL file from its start for each few records, so it is given small ones.
        for number, texts in enumerate(_texts(file)):
            Path(folder, f"{number:05}.jsonl").write_bytes(b"".join(encode({"text": text}) + b"\n" for text in texts))
        # By default it would leave out the last records, which make no whole chunk.
        data = [Dataset.from_path("text", folder)]
        source = StaticMixtureWorkSource(data, {"text": 1.0}, exhausted_policy="redistribute", stop_after_passes=None)
        pipeline = (
            Pipeline(source)
            .tokenize(tokenizer, field="text", add_attention_mask=False, parallelism=os.cpu_count(), **cutting)
            .pack_sequences(PACK_SIZE, num_bins=64)
            .options(execution_tracking=ExecutionTrackingMode.OFF)
        )
        sizes = [sum(len(each["input_ids"]) for each in row.payload["packed_samples"]) for row in pipeline]
    return {"tokens": sum(sizes), "bins": len(sizes)}


def chat_template(file: str, model: str, template: str, rows: str) -> Result:
    """transformers' own masks on the first `rows` chats. Only the loop is timed, not the start-up."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model, model_max_length=10**9)
    options = {"chat_template": Path(template).read_text(), "return_dict": True, "return_assistant_tokens_mask": True}
    with open(file, "rb") as lines:
        chats = [json.loads(line)["messages"] for line in islice(lines, int(rows))]
    began = time.perf_counter()
    tokens = sum(len(tokenizer.apply_chat_template(chat, **options)["assistant_masks"]) for chat in chats)
    return {"tokens": tokens, "rows_per_second": len(chats) / (time.perf_counter() - began)}


def datasets_chats(file: str, model: str, template: str) -> Result:
    """The same masks for all chats, in a process for each core. It does not pack."""
    import datasets
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model, model_max_length=10**9)
    options = {"chat_template": Path(template).read_text(), "return_dict": True, "return_assistant_tokens_mask": True}
    with tempfile.TemporaryDirectory() as cache:
        data = datasets.Dataset.from_json(file, cache_dir=cache).map(
            lambda batch: dict(tokenizer.apply_chat_template(batch["messages"], **options)),
            batched=True,
            remove_columns="messages",
            num_proc=os.cpu_count(),
        )
        return {"tokens": len(data.data["input_ids"].combine_chunks().values)}


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def normalizers(file: str) -> Result:
    """Seconds for the same texts, with the alignments that tokenizers 0.23 builds and without."""
    import tokenizers

    import stream
    from stream.parsing.normalizer import Normalizer

    texts = [text for batch in islice(_texts(file), 8) for text in batch]
    result: Result = {"megabytes": sum(len(text.encode()) for text in texts) / 1e6}
    for name, aligned in {
        "lowercase": tokenizers.normalizers.Lowercase(),
        "nfkc": tokenizers.normalizers.NFKC(),
    }.items():
        steps = aligned.normalize_str, Normalizer(stream.Settings(pack_size=1, normalize=name)).text
        result[name] = [_timed(lambda step=step: list(map(step, texts)))[0] for step in steps]
    return result


def packers() -> Result:
    """For each case: seconds, items, bins, and the least number of bins possible."""
    import datasets
    import lightbinpack
    import trl

    import stream
    import stream.nemo

    sys.path.append(str(Path(__file__).parents[2] / "tests/trainers"))
    nemo = __import__("released").nemo_packing_utils()
    rng = random.Random(0)
    million = [rng.randint(1, 500) for _ in range(10**6)]
    wide = [rng.randint(1, 64_000) for _ in million]
    rows = datasets.Dataset.from_dict({"input_ids": [[0] * length for length in million[:50_000]]})

    def ours(**options: Any) -> Callable[[list[int], int], Any]:
        return lambda lengths, size: range(sum(1 for _ in stream.pack_lengths(lengths, size, **options)))

    cases: dict[str, tuple[Callable[[list[int], int], Any], list[int], int]] = {
        "lightbinpack ffd": (lightbinpack.ffd, million, 1024),
        "pack_lengths": (ours(), million, 1024),
        "pack_lengths, bins kept in a list": (lambda *given: list(stream.pack_lengths(*given)), million, 1024),
        "pack_lengths, sorted input": (ours(), sorted(million), 1024),
        "pack_lengths, 4,096 open bins": (ours(open_bins=4096), million, 1024),
        "pack_lengths, pack size 131,072": (ours(), million, 131_072),
        "the same, lengths to 64,000": (ours(), wide, 131_072),
        "sorted, 131,072 and 4,096 open at once": (ours(open_bins=4096), sorted(wide), 131_072),
        "TRL pack_dataset, which also moves tokens": (
            lambda _, size: trl.pack_dataset(rows, size),
            million[:50_000],
            1024,
        ),
        "NeMo first_fit": (nemo.first_fit, million[:10_000], 1024),
        "stream.nemo.first_fit": (stream.nemo.first_fit, million[:10_000], 1024),
        "stream.nemo.first_fit, a million": (stream.nemo.first_fit, million, 1024),
        "stream.nemo.first_fit, ten million": (stream.nemo.first_fit, million * 10, 1024),
    }
    result = {}
    for name, (pack, lengths, size) in cases.items():
        # Otherwise whichever packer makes lists would pay for collections that walk all of torch.
        gc.collect()
        gc.freeze()
        seconds, count = _timed(lambda: len(pack(lengths, size)))  # noqa: B023
        result[name] = [seconds, len(lengths), count, -(-sum(lengths) // size)]
    return result


def density(*samples: str) -> Result:
    """Excess on 200,000 draws from each sample, given as FILE:PACK_SIZE:drop or FILE:PACK_SIZE:split."""
    import lightbinpack

    import stream
    from stream.packing.shuffle import ShuffleBuffer

    result = {}
    for sample in ("uniform:1024:drop", *samples):
        file, given_size, overlong = sample.rsplit(":", 2)
        size = int(given_size)
        pool = range(1, 501) if file == "uniform" else map(int, Path(file).read_text().split())
        drawn = random.Random(0).choices([n for n in pool if n <= size or overlong == "split"], k=200_000)
        lengths = [min(size, length - start) for length in drawn for start in range(0, length, size)]
        shuffle = ShuffleBuffer(len(lengths), "0")
        packings = (
            stream.pack_lengths(lengths, size),
            stream.pack_lengths(lengths, size, strategy="first-fit"),
            lightbinpack.ffd(lengths, size),
            stream.pack_lengths(sorted(lengths), size),
            stream.pack_lengths(shuffle.exchange(sorted(lengths)) + shuffle.drain(), size),
        )
        least = -(-sum(lengths) // size)
        result[f"{Path(file).stem}, {size}"] = [sum(1 for _ in bins) / least - 1 for bins in packings]
    return result


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
