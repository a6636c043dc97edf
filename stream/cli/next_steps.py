"""What follows the summary: the lines that make a trainer take this very output. They are to be pasted as they are."""

import json
import os
import shlex
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from stream.dataset.outputs import SingleFile
from stream.errors import StreamError, io_errors
from stream.formats import files_of, format_of, layout_for
from stream.formats.nemo_metadata import metadata_name
from stream.model.layout import RowLayout
from stream.settings import FormatName, Settings
from stream.storage.paths import is_regular_or_new, is_url
from stream.storage.store import open_store
from stream.stored.codec import decode_totals
from stream.stored.manifest import SPLIT_FOLDER, Names
from stream.writing.file import with_format

_NEMO_PART = "part-00000.npy"
# For the trainers that run no code of ours, so that nothing tries the model.
_ATTENTION_ONLY = "# In a hybrid model, such as Qwen3.5 or LFM2, a layer without attention may still join sequences."
_KEEP_TEMPLATE = "# The rows are already rendered. Setting `{}` can save the model with another chat template."


@dataclass(frozen=True)
class _Output:
    path: str
    format: FormatName
    layout: RowLayout
    has_pairs: bool
    # What the folder holds, or None for a single file.
    entries: list[str] | None = None
    has_validation: bool = False
    # The user has said that no record is to be held out.
    trains_on_all: bool = False

    @property
    def folder(self) -> str:
        return self.path if self.entries is not None else os.path.dirname(self.path) or "."


def next_steps(settings: Settings, output: str | None, out_dir: str | None) -> str:
    """With a blank line before and a line end after. Empty for a pipe, and if the output cannot be looked at."""
    with suppress(StreamError):
        if found := _folder(out_dir, settings) if out_dir is not None else _file(output, settings):
            trainer = _PAIRS if found.has_pairs else _TRAINERS[found.format]
            waits = [f"all {settings.share[1]} shards have finished"] * (settings.share[1] > 1 and out_dir is not None)
            waits += ["it is copied to a disk, and the paths say where"] * (is_url(found.path) and trainer.needs_disk)
            heading = f"# Next, {trainer.where}{', once ' * bool(waits)}{' and '.join(waits)}:"
            return "\n".join(["", heading, *filter(None, trainer.lines(found)), ""])
    return ""


def _folder(location: str, settings: Settings) -> _Output | None:
    """Its manifest knows what a packed input has handed down, which the settings do not."""
    with io_errors(location, "read it"):
        entries = (store := open_store(location)).names()
        name = min((each for each in entries if Names.of_manifest(each)), default=None)
        if name is None or (stored := store.read(name)) is None:
            return None
    manifest = decode_totals(stored, name)
    is_expected = bool(settings.validation) and settings.share[1] > 1
    return _Output(
        location.rstrip("/") or "/",
        manifest.settings["format"],
        manifest.layout,
        manifest.layout.pairs,
        entries,
        has_validation=is_expected or any(each == SPLIT_FOLDER or each.startswith("validation-") for each in entries),
        trains_on_all=settings.validation == 0,
    )


def _file(path: str | None, settings: Settings) -> _Output | None:
    if path is None or not (is_url(path) or is_regular_or_new(path)) or path.startswith(("/dev/std", "/dev/fd/")):
        return None
    settings = with_format(settings, path)
    format, layout = settings.format or "jsonl", layout_for(settings)
    has_pairs = layout.pairs
    if format in ("jsonl", "parquet"):
        if format != (format_of(path) or "jsonl"):  # `BinDataset` goes by the suffix.
            return None
        if not is_url(path):  # A packed input may have brought pairs.
            with closing(SingleFile(path, format).read()) as bins:
                has_pairs = (first := next(bins, None)) is not None and first.margins is not None
    return _Output(path, format, layout, has_pairs, trains_on_all=settings.validation == 0)


def _quoted(path: str) -> str:
    """As a string of both Python and YAML, which has escapes only between double quotes."""
    quoted = json.dumps(path, ensure_ascii=False)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in quoted)


def _datasets(output: _Output, view: str = "{}") -> str:
    splits = {"train_dataset": ""} | ({"eval_dataset": ', split="validation"'} if output.has_validation else {})
    opened = {name: f"stream.BinDataset({_quoted(output.path)}{split})" for name, split in splits.items()}
    return "\n".join(f"{name} = {view.format(each)}" for name, each in opened.items())


def _python(output: _Output, mixin: str, base: str, config: str, keywords: str = "", view: str = "{}") -> list[str]:
    """A batch counts bins, and a trainer's default of 8 would make one row of them all."""
    batches = "per_device_train_batch_size=1" + ", per_device_eval_batch_size=1" * output.has_validation
    splits = "train_dataset=train_dataset" + ", eval_dataset=eval_dataset" * output.has_validation
    return [
        f"import stream.torch, {base.partition('.')[0]}",
        f"class Trainer(stream.torch.{mixin}, {base}): ..."
        + "  # Only the mixin applies the rows' loss weights." * output.layout.weighted,
        _datasets(output, view),
        f"args = {config.format(batches)}",
        f"Trainer(model, args=args, {keywords}{splits}).train()",
    ]


def _transformers(output: _Output) -> list[str]:
    config, collator = 'transformers.TrainingArguments("run", {})', "data_collator=stream.torch.collate, "
    return _python(output, "TrainerMixin", "transformers.Trainer", config, collator)


def _trl(output: _Output) -> list[str]:
    config = 'trl.SFTConfig("run", {}, packing=False, padding_free=True,\n'
    config += '    max_length=None, dataset_kwargs={{"skip_prepare_dataset": True}})'
    return _python(output, "TrainerMixin", "trl.SFTTrainer", config, view="stream.torch.as_dataset({})")


def _pairs(output: _Output) -> list[str]:
    return _python(output, "PairsMixin", "trl.DPOTrainer", 'trl.DPOConfig("run", {}, max_length=None)')


def _specs(output: _Output, train: str, validation: str, *more: str) -> list[str]:
    return [
        "specs = PackedSequenceSpecs(",
        f"    packed_sequence_size={output.layout.pack_size},",
        f"    packed_train_data_path={_quoted(train)},",
        f"    packed_val_data_path={_quoted(validation)}," * output.has_validation,
        *(f"    {each}," for each in more),
        ")",
    ]


def _bridge(output: _Output) -> list[str]:
    train, validation = output.path, f"{output.path}/{SPLIT_FOLDER}"
    if any(each.startswith("validation-") for each in output.entries or ()):  # As an earlier release left them.
        train, validation = f"{output.path}/part-*.parquet", f"{output.path}/validation-*.parquet"
    aligned = [f"pad_seq_to_mult={output.layout.align}"] * (output.layout.align > 1)
    return [
        *_specs(output, train, validation, *aligned),
        f'dataset = GPTSFTDatasetConfig(dataset_root=".", seq_length={output.layout.pack_size}, do_test=False,',
        f"    do_validation={output.has_validation}, enable_offline_packing=True, offline_packing_specs=specs)",
        "# Train with a micro-batch size of 1.",
    ]


def _nemo(output: _Output) -> list[str]:
    size, folder = output.layout.pack_size, output.folder
    if output.entries is not None and [each for each in output.entries if each.startswith("part-")] != [_NEMO_PART]:
        return [f"# streampack pack {shlex.quote(folder)} --pack-size {size} --format nemo --out-dir joined/"]
    train = output.path if output.entries is None else f"{folder}/{_NEMO_PART}"
    metadata = f"packed_metadata_path={_quoted(f'{folder}/{metadata_name(size)}')}"
    return [
        *_specs(output, train, f"{folder}/validation-00000.npy", metadata),
        f"data = FineTuningDataModule({_quoted(folder)}, seq_length={size}, micro_batch_size=1,",
        "    packed_sequence_specs=specs)",
        "# It also needs a packed_val_data_path, which --validation with --out-dir makes."
        * (not output.has_validation),
    ]


def _megatron(output: _Output) -> list[str]:
    split = "--split " + ("100,0,0" if output.trains_on_all else "99,1,0")
    if output.entries is None:
        start, slash, name = output.path.rpartition("/")
        prefix = start + slash + files_of("megatron", Path(name))[0].stem
        return [f"DATA_ARGS=(--data-path {shlex.quote(prefix)} {split})"]
    folder = shlex.quote(output.path)
    if not output.has_validation:
        return [f"train=({folder}/part-*.idx)", f'DATA_ARGS=(--data-path "${{train[@]%.idx}}" {split})']
    return [
        f"train=({folder}/part-*.idx) valid=({folder}/validation-*.idx)",
        'DATA_ARGS=(--train-data-path "${train[@]%.idx}" --valid-data-path "${valid[@]%.idx}")',
    ]


def _axolotl(output: _Output) -> list[str]:
    return [
        f"datasets: [{{path: {_quoted(output.path)}}}]",
        f"test_datasets: [{{path: {_quoted(f'{output.path}/{SPLIT_FOLDER}')}}}]" * output.has_validation,
        "val_set_size: 0",
        "skip_prepare_dataset: true",
        f"sequence_len: {output.layout.pack_size}",
        "sample_packing: false",
        "batch_flattening: false  # It would let the sequences of a row attend to one another.",
        "micro_batch_size: 1  # For a larger step, raise gradient_accumulation_steps.",
        _KEEP_TEMPLATE.format("chat_template"),
        _ATTENTION_ONLY,
    ]


def _llama_factory(output: _Output) -> list[str]:
    return [
        "stage: sft",
        f"tokenized_path: {_quoted(output.path)}",
        "dataset: unused  # It asks for a name, and then reads tokenized_path.",
        "eval_dataset: unused" * output.has_validation,
        "val_size: 0",
        f"cutoff_len: {output.layout.pack_size}",  # It cuts no row, but sizes RoPE scaling and Unsloth's model.
        "neat_packing: true  # Without it, the sequences of a row attend to one another.",
        "per_device_train_batch_size: 1",
        "per_device_eval_batch_size: 1" * output.has_validation,
        _KEEP_TEMPLATE.format("template"),
        _ATTENTION_ONLY,
    ]


@dataclass(frozen=True)
class _Trainer:
    where: str
    lines: Callable[[_Output], list[str]]
    needs_disk: bool = False


_PAIRS = _Trainer("to train your model with TRL's DPOTrainer, or likewise its RewardTrainer", _pairs)
_TRAINERS: dict[FormatName, _Trainer] = {
    "jsonl": _Trainer("to train your model with transformers' Trainer", _transformers),
    "parquet": _Trainer("to train your model with TRL", _trl),
    "bridge": _Trainer("in your recipe for Megatron-Bridge", _bridge, needs_disk=True),
    "nemo": _Trainer("in your recipe for NeMo, which takes one file for each split", _nemo, needs_disk=True),
    "megatron": _Trainer("in the Bash script that starts Megatron-LM", _megatron, needs_disk=True),
    "axolotl": _Trainer("set these in your config for axolotl", _axolotl),
    "llama-factory": _Trainer("set these in your config for LLaMA-Factory", _llama_factory, needs_disk=True),
}
