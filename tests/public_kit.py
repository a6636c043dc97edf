"""Small templates and records, and ways to pack them and read the result, through the public API alone.

Files are written to the working directory.
"""

import asyncio
import json
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pytest
from support import EOS, imported, jsonl

import stream

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOOL_LIST = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"


def template_of(body=THOUGHT + "{{ m.content }}" + CALLS, opening=TOOL_LIST, end="{{ eos_token }}"):
    """By default it prints all that a conversation can hold."""
    turns = "{% for m in messages %}{{ m.role }}: " + body + end + "\n{% endfor %}"
    return opening + turns + "{% if add_generation_prompt %}assistant: {% endif %}"


TEMPLATE = template_of()


def stock_template(name):
    return (Path(imported("trl").__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*turns, **beside):
    return {"messages": list(turns), **beside}


def function(name, argument, kind="string"):
    schema = {"type": "object", "properties": {argument: {"type": kind, "description": "Which one."}}}
    return {"name": name, "description": f"Looks up a {name}.", "parameters": schema}


def wrapped(inner):
    """A tool or a call, as OpenAI's chat format nests it."""
    return {"type": "function", "function": inner}


def written(records, name="in.jsonl"):
    Path(name).write_bytes(jsonl(records))
    return name


def options_of(template=TEMPLATE, **options):
    if template is not None:
        Path("chat.jinja").write_text(template)
        options["chat_template"] = "chat.jinja"
    if "tokenizer" not in options:  # Naming the engine skips a probe that takes longer than these runs do.
        options |= {"tokenizer": "bytes", "engine": "tokenizers"}
    return {"pack_size": 4096} | options


class Packed(NamedTuple):
    """The ids and the mask of each record, in input order."""

    ids: list[list[int]]
    masks: list[list[bool]]
    stats: stream.Stats

    def shown(self, decode=None):
        """Each record as text, with what is trained in «». The EOS of the `bytes` tokenizer is ¶."""
        decode = decode or (lambda ids: b"".join("¶".encode() if i == EOS else bytes([i]) for i in ids).decode())
        texts = []
        for ids, mask in zip(self.ids, self.masks, strict=True):
            runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
            texts.append("".join(("«{}»" if on else "{}").format(decode([i for i, _ in run])) for on, run in runs))
        return texts


def packed(source, template=TEMPLATE, **options):
    run = stream.pack(source, **options_of(template, **options), max_sequences=1)
    bins = list(run)
    ids = [each.input_ids.tolist() for each in bins]
    masks = [[True] * len(b.input_ids) if b.loss_mask is None else list(map(bool, b.loss_mask)) for b in bins]
    return Packed(ids, masks, run.stats)


def shown(record, template=TEMPLATE, **options):
    [text] = packed([record], template, **options).shown()
    return text


def decoder_of(model):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def to_folder(source, folder, **options):
    return asyncio.run(stream.pack_to_folder(source, folder, **options))


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def stop_after(count, records, folder, **options):
    """Leave `folder` as a run that was cancelled after `count` records leaves it."""

    async def attempt(seconds):
        stalled = asyncio.Event()

        async def source():
            for record in records[:count]:
                yield record
            stalled.set()
            await asyncio.Future()

        task = asyncio.create_task(stream.pack_to_folder(source(), folder, **options))
        waiter = asyncio.create_task(stalled.wait())
        await asyncio.wait([task, waiter], timeout=60, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(seconds)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    # The reader runs ahead of the packer, so on a busy machine one attempt may stop short.
    for number in range(1, 50):
        asyncio.run(attempt(0.05 * number))
        with suppress(FileNotFoundError):
            if manifest_of(folder)["stats"]["records_read"] == count:
                return
    pytest.fail("the run never came that far")
