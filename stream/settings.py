"""Every option, declared once for the Python API, the command line and the manifest."""

import dataclasses
import datetime
import operator
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import Any, Literal, get_args, get_origin

import msgspec

from stream.errors import SettingsError, unknown_name
from stream.functions import FileFunction

Shape = Literal["text", "input_ids", "completion", "alpaca", "messages", "sharegpt"]
Strategy = Literal["top-off", "first-fit", "sequential"]
FormatName = Literal["jsonl", "parquet", "megatron", "nemo", "bridge", "axolotl", "llama-factory"]
Overlong = Literal["split", "truncate", "drop", "error"]
EngineName = Literal["auto", "tokenizers", "fastokens", "builtin"]
TxtRecord = Literal["file", "line", "paragraph"]
Take = Literal["sample", "start"]
OnError = Literal["fail", "skip"]
TrainOn = Literal["assistant", "last", "all", "chosen", "pairs"]
LossWeights = Literal["data", "record"]
NormalizerName = Literal["nfc", "nfd", "nfkc", "nfkd", "lowercase", "strip-accents", "strip"]
NormalizerStep = str | Callable[[str], str]
StageName = Literal["read", "parse", "normalize", "tokenize", "fit", "pack"]
UserStage = Callable[[AsyncGenerator[Any, None]], AsyncIterable[Any]]
PathLike = str | os.PathLike[str]

DEFAULT_OPEN_BINS = 256
LARGEST_ID = 2**31 - 1
_MOST_WORKERS = 256


class Topic(Enum):
    """The headings of `--help`, in order."""

    MAIN = "Most runs need only these"
    RECORDS = "Finding the text"
    CHATS = "Chats, and what is trained"
    FAULTS = "Bad records"
    TOKENS = "Tokens"
    PACKING = "Filling bins"
    AMOUNT = "Mixing, budgets and splits"
    OUTPUT = "Output"
    RUNNING = "More cores, and long runs"


def option(
    topic: Topic,
    default: Any,
    help: str,
    metavar: str | None = None,
    *,
    least: float | None = None,
    most: int = LARGEST_ID,
    convert: Callable[[Any], Any] | None = None,
    pinned: bool = True,
    negatable: bool = False,
) -> Any:
    """Declare an option. `convert` stands in for the type check. A `pinned` option may not change on resuming.

    A `negatable` one has a second flag, which begins with --no- and sets it to False.
    """
    metadata = {"help": help, "metavar": metavar, "least": least, "most": most, "convert": convert, "pinned": pinned}
    return field(default=default, metadata=metadata | {"topic": topic, "negatable": negatable})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(annotation: Any) -> tuple[str, ...]:
    """The values of a Literal or optional Literal; none for any other type."""
    literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
    return get_args(literals[0]) if literals else ()


def _tokenizer(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _steps(value: Any) -> tuple[NormalizerStep, ...]:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    steps = (value,) if callable(value) else tuple(value)
    for step in steps:
        if not callable(step) and step not in get_args(NormalizerName):
            raise ValueError(f"{step!r} is not one of {', '.join(get_args(NormalizerName))}")
    return steps


def _names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else msgspec.convert(list(value), list[str])
    return tuple(sorted({name.strip() for name in names} - {""}))


def _variables(value: Any) -> dict[str, Any]:
    encoded = value if isinstance(value, str) else msgspec.json.encode(dict(value))
    return msgspec.json.decode(encoded, type=dict[str, Any])


def _date(value: Any) -> str:
    return datetime.date.fromisoformat(str(value)).isoformat()


def _shard(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", value if isinstance(value, str) else "/".join(map(str, value)))
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"expected I/N with I from 0 to N - 1, such as 0/4, not {value!r}")
    return int(match[1]), int(match[2])


def _workers(value: Any) -> int | str:
    if value != "auto" and not (re.fullmatch("[0-9]{1,3}", str(value)) and int(value) <= _MOST_WORKERS):
        raise ValueError(f"expected auto or a number from 0 to {_MOST_WORKERS}, not {value!r}")
    return "auto" if value == "auto" else int(value)


def _function(value: Any) -> Any:
    if not callable(value):
        raise TypeError("expected a function")
    return value


def _named_function(value: Any) -> Any:
    return FileFunction(value) if isinstance(value, str) else _function(value)


def token_count(value: Any) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([kmbt]?)", re.sub(r"_|,(?=\d{3})", "", str(value)).lower())
    count = Fraction(match[1]) * 1000 ** " kmbt".index(match[2] or " ") if match else 0
    if not 1 <= count < 2**62 or count != int(count):
        raise ValueError(f"expected a number of tokens, such as 1000000, 500M or 2B, not {value!r}")
    return int(count)


def _fraction(value: Any) -> float:
    with suppress(ValueError):
        if 0 <= float(value) < 1:
            return float(value)
    raise ValueError(f"expected a fraction below 1, such as 0.005, not {value!r}")


def _user_stages(value: Any) -> dict[str, Any] | None:
    stages = dict(value)
    for name in stages.keys() - set(get_args(StageName)):
        raise ValueError(f"{name!r} is not one of {', '.join(get_args(StageName))}")
    return {name: _function(stage) for name, stage in stages.items()} or None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of a run, checked. Each keyword is a flag of `streampack pack`, in snake case."""

    pack_size: int | None = option(
        Topic.MAIN,
        None,
        "Tokens in a bin. Required, except that megatron without it keeps records whole.",
        "N",
        least=1,
        most=2**62,
    )
    tokenizer: Any = option(
        Topic.MAIN,
        None,
        "A hub id, model folder, tokenizer.json, or 'bytes'.",
        "NAME",
        convert=_tokenizer,
        pinned=False,
    )
    engine: EngineName = option(Topic.TOKENS, "auto", "What encodes.", pinned=False)

    prepare: Callable[[dict[str, Any]], Any] | str | None = option(
        Topic.RECORDS,
        None,
        "A function from the raw record to a record, or to None to drop it.",
        "FILE.py:NAME",
        convert=_named_function,
    )
    exclude: str | Sequence[str] | None = option(
        Topic.RECORDS,
        None,
        "Leave out the files and folders whose names match one of these globs.",
        "GLOB,GLOB",
        convert=_names,
        pinned=False,
    )
    txt_record: TxtRecord | None = option(
        Topic.RECORDS,
        None,
        "What one record of a .txt is; by default the file, where that is clear. It makes stdin plain text.",
    )
    shape: Shape | None = option(
        Topic.RECORDS, None, "The kind of record. By default a field flag or the first record decides."
    )
    text_field: str | None = option(Topic.RECORDS, None, "Name or dotted path of the text.", "PATH")
    prompt_field: str | None = option(Topic.RECORDS, None, "Name or dotted path of the prompt.", "PATH")
    completion_field: str | None = option(Topic.RECORDS, None, "Name or dotted path of the completion.", "PATH")
    reasoning_field: str | None = option(Topic.RECORDS, None, "Name or dotted path of the answer's reasoning.", "PATH")
    messages_field: str | None = option(Topic.RECORDS, None, "Name or dotted path of the conversation.", "PATH")
    ignore_fields: str | Sequence[str] | None = option(
        Topic.CHATS,
        None,
        "Fields such as label, weight or images that mean something else in this data.",
        "A,B",
        convert=_names,
    )
    as_chat: bool | None = option(
        Topic.CHATS,
        None,
        "Put prompts and answers through the chat template. By default they are, if there is one.",
        negatable=True,
    )
    on_error: OnError = option(Topic.FAULTS, "fail", "What a bad record does.")
    rejects: PathLike | None = option(
        Topic.FAULTS, None, "List each record left out, as JSONL.", "FILE", convert=os.fspath
    )
    max_record_bytes: int = option(Topic.FAULTS, 64 << 20, "The largest record accepted.", "N", least=1, most=2**40)
    # These two are for Python only: they have no help, so they have no flag.
    transform: Callable[[Any], Any] | None = option(Topic.RECORDS, None, "", convert=_function)
    after: Mapping[StageName, UserStage] | None = option(Topic.RECORDS, None, "", convert=_user_stages)

    normalize: NormalizerStep | Sequence[NormalizerStep] | None = option(
        Topic.TOKENS,
        None,
        f"Steps to apply in order, from: {', '.join(get_args(NormalizerName))}.",
        "A,B",
        convert=_steps,
    )
    bos: bool | None = option(
        Topic.TOKENS, None, "Start each record with the model's BOS. By default the model's files decide."
    )
    no_bos: bool = option(Topic.TOKENS, False, "Add no BOS.")
    eos: str | None = option(
        Topic.TOKENS,
        None,
        "The token that ends a text; eos_token is the one that the config calls so. By default end-of-text.",
        "TOKEN",
    )
    no_eos: bool = option(Topic.TOKENS, False, "Add no end token.")
    parse_special: bool | None = option(
        Topic.TOKENS,
        None,
        "Let special-token text in the data become its id. By default it stays text, and rendered data stops the run.",
        negatable=True,
    )
    add_tokens: bool | None = option(
        Topic.TOKENS,
        None,
        "Add the special tokens that tokenizer.json lacks, as transformers does. By default on.",
        negatable=True,
    )
    chat_template: PathLike | None = option(
        Topic.CHATS, None, "A Jinja template in place of the model's.", "FILE", convert=os.fspath, pinned=False
    )
    split_turns: bool | None = option(
        Topic.CHATS,
        None,
        "Make as many sequences of a conversation as it takes to train each answer as it is served. By default on.",
        negatable=True,
    )
    train_on: TrainOn = option(
        Topic.CHATS,
        "assistant",
        "The turns that count in the loss. Of a preference record, 'chosen' is the better answer, and 'pairs' both.",
    )
    loss_weights: LossWeights | None = option(
        Topic.CHATS, None, "Write a weight for each token: the data's own, or those that make every record count alike."
    )
    template_vars: Mapping[str, Any] | str | None = option(
        Topic.CHATS, None, "Variables for the chat template, as a JSON object.", "JSON", convert=_variables
    )
    template_date: str | datetime.date | None = option(
        Topic.CHATS,
        None,
        "The date that a chat template sees. By default the day the run began.",
        "YYYY-MM-DD",
        convert=_date,
    )

    overlong: Overlong | None = option(
        Topic.PACKING,
        None,
        "What to do with a record longer than a bin. By default it is split, a conversation between exchanges.",
    )
    strategy: Strategy = option(Topic.PACKING, "top-off", "How bins are filled. 'sequential' keeps input order.")
    open_bins: int = option(Topic.PACKING, DEFAULT_OPEN_BINS, "Bins held in memory; 0 is unbounded.", "N", least=0)
    max_sequences: int | None = option(Topic.PACKING, None, "The most sequences in a bin.", "N", least=1)
    align: int = option(Topic.PACKING, 1, "Pad each sequence to a multiple of N, without loss.", "N", least=1)
    pad: bool = option(Topic.PACKING, False, "Pad each bin to the pack size, without loss.")
    pad_id: int | None = option(
        Topic.PACKING, None, "The id to pad with. By default EOS, or 0 where there is none.", "ID", least=0
    )
    shuffle: int = option(Topic.PACKING, 0, "Shuffle through a buffer of N sequences.", "N", least=0)
    seed: int = option(Topic.PACKING, 0, "The seed of --shuffle and of samples.", "S", least=0, most=2**63 - 1)
    max_tokens: int | str | None = option(
        Topic.AMOUNT, None, "Stop at this many tokens to train on, such as 500M or 2B.", "N", convert=token_count
    )
    allow_short: bool = option(
        Topic.AMOUNT, False, "End with what there is if --max-tokens cannot be met, which else fails.", pinned=False
    )
    take: Take | None = option(
        Topic.AMOUNT,
        None,
        "What a budget takes of a source. By default a sample of all of it, and the start of a pipe or an iterator.",
    )
    validation: float | None = option(
        Topic.AMOUNT,
        None,
        "Hold this share of the records out, in a second split of --out-dir.",
        "FRACTION",
        convert=_fraction,
    )
    validation_by: str | None = option(
        Topic.AMOUNT,
        None,
        "Records that share this field fall on one side; 'record' is all of it. By default a text or opening prompt.",
        "FIELD",
    )
    validation_seed: int = option(Topic.AMOUNT, 0, "Moves the validation split.", "S", least=0, most=2**63 - 1)
    by_file: bool = option(Topic.OUTPUT, False, "Count each input file by itself in the summary.")

    format: FormatName | None = option(
        Topic.OUTPUT, None, "The output format. By default the suffix of -o decides, else jsonl."
    )
    labels: bool = option(Topic.OUTPUT, False, "Give every row labels, even if the first record has no mask.")
    sources: bool | None = option(
        Topic.OUTPUT,
        None,
        "Add each sequence's file, line and first token to its row. By default only if a packed input has them.",
        negatable=True,
    )
    keep: str | Sequence[str] | None = option(
        Topic.OUTPUT,
        None,
        "Fields such as id or meta.url to carry with each sequence's source. Implies --sources.",
        "A,B",
        convert=_names,
    )
    part_bins: int | None = option(
        Topic.OUTPUT,
        None,
        "Bins in each part of --out-dir. By default 2^25 tokens' worth, and at least 1,024; for nemo, all.",
        "N",
        least=1,
    )
    append: bool = option(Topic.RUNNING, False, "Add new inputs to a finished --out-dir.", pinned=False)

    workers: int | str | None = option(
        Topic.RUNNING,
        None,
        "Processes that tokenize or pack shards; 0 does it all in this one. By default auto, and in Python 0.",
        "N",
        convert=_workers,
        pinned=False,
    )
    follow: bool = option(Topic.RUNNING, False, "Keep reading as files grow and appear.", pinned=False)
    max_wait: float | None = option(
        Topic.RUNNING, None, "Emit a bin that has waited this long.", "SECONDS", least=0, pinned=False
    )
    shard: tuple[int, int] | str | None = option(
        Topic.RUNNING,
        None,
        "Pack share I of N, counting from 0. 0/1 keeps a large job in one stream.",
        "I/N",
        convert=_shard,
    )

    def __post_init__(self) -> None:
        for declared in dataclasses.fields(self):
            try:
                object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))
            except (TypeError, ValueError, msgspec.DecodeError) as error:
                raise SettingsError(f"{flag(declared.name)}: {error}") from None
        if self.keep is not None:
            object.__setattr__(self, "sources", True)
        if self.eos is not None and self.no_eos:
            raise SettingsError("--eos and --no-eos contradict each other")
        if self.append and self.max_tokens:
            raise SettingsError("--max-tokens ends a folder, so --append cannot add to it")
        if self.follow and self.take == "sample":
            raise SettingsError("--take sample needs the whole input, which --follow never has")
        if self.bos and self.no_bos:
            raise SettingsError("--bos and --no-bos contradict each other")
        if self.pack_size is not None and self.align > self.pack_size:
            raise SettingsError(f"--align {self.align} is larger than --pack-size {self.pack_size}")
        if len(flagged := self._flagged_shapes()) > 1:
            raise SettingsError(f"--shape and the field flags name different kinds of record: {', '.join(flagged)}")

    @classmethod
    def of(cls, options: Mapping[str, Any], base: "Settings | None" = None) -> "Settings":
        """Settings from a caller's keywords, which override `base`. A wrong name is a SettingsError too."""
        names = [declared.name for declared in dataclasses.fields(cls)]
        for name in options:
            if name not in names:
                raise SettingsError(unknown_name("option", name, names))
        return cls(**options) if base is None else dataclasses.replace(base, **options)

    def _flagged_shapes(self) -> list[Shape]:
        implied: dict[Shape, object] = {
            "text": self.text_field,
            "completion": self.prompt_field or self.completion_field,
            "messages": self.shape != "sharegpt" and self.messages_field,
        }
        return [shape for shape in get_args(Shape) if implied.get(shape) or shape == self.shape]

    @property
    def given_shape(self) -> Shape | None:
        """The shape that the flags decide, if they do."""
        return self.shape or (next(iter(self._flagged_shapes()), None) if self.field_paths else None)

    @property
    def field_paths(self) -> list[str]:
        """Those that the field flags name."""
        paths = self.text_field, self.prompt_field, self.completion_field, self.messages_field
        return [path for path in paths if path]

    @property
    def validation_field(self) -> str | None:
        return None if self.validation_by == "record" else self.validation_by

    @property
    def date(self) -> datetime.date:
        """The date that a chat template sees. A run fixes it at its start."""
        return datetime.date.fromisoformat(str(self.template_date or datetime.date.today()))

    @property
    def measured_sizes(self) -> tuple[int, ...]:
        """The pack sizes that are only to be reported on."""
        return ()

    @property
    def wants_bos(self) -> bool | None:
        """None leaves it to tokenizer.json or the chat template."""
        return False if self.no_bos else self.bos

    @property
    def functions(self) -> list[str]:
        """The options through which a user's own function sees the records."""
        given = {"prepare": self.prepare, "transform": self.transform}
        given["normalize"] = next(filter(callable, self.normalize or ()), None)  # type: ignore[arg-type]
        return [name for name, function in given.items() if function is not None]

    @property
    def share(self) -> tuple[int, int]:
        """This run's shard and the number of shards."""
        return _shard(self.shard) if self.shard else (0, 1)

    @property
    def budget(self) -> int | None:
        """This shard's part of `max_tokens`."""
        shard, shards = self.share
        return (int(self.max_tokens) + shards - 1 - shard) // shards if self.max_tokens else None

    def pinned(self) -> dict[str, Any]:
        """The options that a resumed run must repeat, as JSON values. A function stands as its name."""
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.metadata["pinned"]}
        values |= {"validation": self.validation or None, "sources": bool(self.sources)}  # Off is stored as unset is.
        encoded = msgspec.json.encode(values, enc_hook=lambda step: getattr(step, "__name__", type(step).__name__))
        return msgspec.json.decode(encoded, type=dict[str, Any])


DEFAULTS: dict[str, Any] = {declared.name: declared.default for declared in dataclasses.fields(Settings)}


def _checked(declared: dataclasses.Field[Any], value: Any) -> Any:
    rules = declared.metadata
    if value is declared.default:
        return value
    if rules["convert"]:
        return rules["convert"](value)
    if (allowed := choices(declared.type)) and value not in allowed:
        raise ValueError(f"{value!r} is not one of {', '.join(allowed)}")
    if hasattr(value, "__index__") and not isinstance(value, bool):
        value = operator.index(value)  # NumPy integers
    value = msgspec.convert(value, declared.type)
    if rules["least"] is not None and not rules["least"] <= value <= rules["most"]:
        raise ValueError(f"must be from {rules['least']} to {rules['most']}, not {value}")
    return value
