"""Seeded records, a way to pack them, and a tiny model. What is expected always comes from the records."""

import random
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl
from support import jsonl, run

import stream
from stream.torch import TrainerMixin

VOCABULARY = 300
EOS = 256  # That of the `bytes` tokenizer.
PACK_SIZE = 64
PADDINGS = [{}, {"align": 8}, {"pad": True}, {"align": 8, "pad": True}]


def make_records(count=40, *, masked=True):
    """Each begins with its own number and ends with a trained EOS. A mask goes on and off at random in between."""
    draw, records = random.Random(0), []
    for number in range(count):
        ids = [number, *draw.choices(range(EOS), k=draw.randint(0, 30)), EOS]
        mask = [*draw.choices([0, 1], k=len(ids) - 1), 1]
        records.append({"input_ids": ids, "loss_mask": mask} if masked else {"input_ids": ids})
    return records


def mask_of(record):
    return record.get("loss_mask", [1] * len(record["input_ids"]))


def labels_of(record):
    return [token if trained else -100 for token, trained in zip(record["input_ids"], mask_of(record), strict=True)]


def pack_file(records, path, **options):
    stream.pack_to_file_sync(records, path, **{"pack_size": PACK_SIZE, "pad_id": EOS} | options)
    return str(path)


def pack_folder(records, folder, shards=1, **options):
    options = {"pack_size": PACK_SIZE, "pad_id": EOS, "part_bins": 3} | options
    for shard in range(shards):
        stream.pack_to_folder_sync(records, folder, shard=(shard, shards), **options)
    return str(folder)


def printed_for(records, *flags):
    """Packs them, or a path, by the command. Gives the lines that it then prints for the trainer."""
    if not isinstance(source := records, str):
        Path(source := "records.jsonl").write_bytes(jsonl(records))
    done = run("pack", source, *flags)
    assert done.returncode == 0, done.stderr
    return "# Next" + done.stderr.decode().split("\n\n# Next")[1]


def held_out(folder):
    """The numbers of the records in the validation split. Each split must have some."""
    train, held = (
        {int(each.input_ids[start]) for each in stream.BinReader(folder, split=split) for start in each.cu_seqlens[:-1]}
        for split in ("train", "validation")
    )
    assert train and held and not train & held
    return held


def tiny_model(attention="sdpa"):
    """Its weights are large, so that a token's loss depends plainly on what the token can see."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # At this size more threads only wait for one another.
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tiny_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def summed_loss(model, batches):
    with torch.no_grad():
        return sum(model(**{"use_cache": False} | batch, num_items_in_batch=1).loss.item() for batch in batches)


def unpacked_loss(model, records):
    singles = [{"input_ids": [each["input_ids"]], "labels": [labels_of(each)]} for each in records]
    return summed_loss(model, [{name: torch.tensor(row) for name, row in each.items()} for each in singles])


def go_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class BinTrainer(TrainerMixin, transformers.Trainer):
    pass


class BinSFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


def arguments_of(folder, **settings):
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return transformers.TrainingArguments(str(folder), **quiet | settings)


def targets_in(records):
    return sum(sum(mask_of(each)[1:]) for each in records)


def numbers_of(batch):
    """Those of the records in it."""
    return batch["input_ids"][batch["position_ids"] == 0].tolist()


def trainer_of(model, dataset, folder, validation=None, kind=trl.SFTTrainer, **settings):
    """The first four settings are those of docs/trainers.md."""
    config = trl.SFTConfig(
        packing=False,
        padding_free=True,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
        **{"per_device_train_batch_size": 2, "save_strategy": "no"} | settings,
    )
    return kind(model, config, train_dataset=dataset, eval_dataset=validation, processing_class=tiny_tokenizer())
