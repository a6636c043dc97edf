"""Megatron-core's `GPTDataset` keeps our documents apart, in its samples and in its splits."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import released
from trainer_kit import EOS, held_out, pack_file, pack_folder

import stream

SAMPLE_LENGTH = 64
DOCUMENTS = range(1, 121)
TOKENIZER = SimpleNamespace(eod=EOS, eos=EOS, vocab_size=EOS + 1, unique_identifiers={"class": "bytes"})


def corpus():
    """Each token of a document is its number. Many documents are several samples long."""
    draw = random.Random(0)
    return [{"text": chr(number) * draw.choice([draw.randint(5, 60), draw.randint(70, 400)])} for number in DOCUMENTS]


def samples_of(prefix, validation=None):
    """The training and the validation samples of one epoch, each with its last label."""
    paths = {"blend": ([str(prefix)], None), "split": "90,10,0"}
    if validation:
        paths = {"blend_per_split": [([str(prefix)], None), ([str(validation)], None), None]}
    return samples_in(paths)


def samples_in(paths):
    module = released.megatron_gpt_dataset()
    config = module.GPTDatasetConfig(
        random_seed=1234,
        sequence_length=SAMPLE_LENGTH,
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        **paths,
    )
    builder = released.megatron_dataset_builder().BlendedMegatronDatasetBuilder
    train, valid, _ = builder(module.GPTDataset, [None] * 3, lambda: True, config).build()
    splits = [[split[place] for place in range(len(split))] for split in (train, valid or ())]
    return [[[*each["tokens"].tolist(), each["labels"][-1].item()] for each in split] for split in splits]


def jumping(samples):
    """The samples that go from one document to another with no EOD between them."""
    return [sample for sample in samples if any(a != b and EOS not in (a, b) for a, b in pairwise(sample))]


def documents_in(samples):
    return {token for sample in samples for token in sample} - {EOS}


@pytest.mark.parametrize("name", ["corpus", "folder/part-00000"])
def test_whole_records_stay_apart(tmp_path, name):
    if name == "corpus":
        pack_file(corpus(), tmp_path / "corpus.bin", tokenizer="bytes", pack_size=None, pad_id=None)
    else:
        options = {"pack_size": None, "pad_id": None, "part_bins": None}
        pack_folder(corpus(), tmp_path / "folder", tokenizer="bytes", format="megatron", **options)
    train, valid = samples_of(tmp_path / name)
    assert not jumping(train + valid)
    assert not documents_in(train) & documents_in(valid)
    # Only the tokens that do not fill a split's last sample go unseen.
    unseen = sum(len(record["text"]) + 1 for record in corpus()) - len(train + valid) * SAMPLE_LENGTH
    assert train and valid and 0 <= unseen <= 2 * SAMPLE_LENGTH


def test_each_split_of_a_folder_has_its_own_path(tmp_path):
    options = {"pack_size": None, "pad_id": None, "part_bins": None, "validation": 0.2}
    held = held_out(pack_folder(corpus(), tmp_path, tokenizer="bytes", format="megatron", **options))
    train, valid = samples_of(tmp_path / "part-00000", tmp_path / "validation-00000")
    assert not jumping(train + valid)
    assert documents_in(valid) <= held and not documents_in(train) & held
    unseen = sum(len(record["text"]) + 1 for record in corpus()) - len(train + valid) * SAMPLE_LENGTH
    assert 0 <= unseen <= 2 * SAMPLE_LENGTH


def test_repeated_epochs_leak_through_megatrons_split_and_not_through_ours(tmp_path):
    recipe = stream.Recipe([stream.RecipeSource("web", corpus(), epochs=2)], tokenizer="bytes", format="megatron")
    with pytest.raises(stream.SettingsError, match="hold some out here with validation"):
        stream.pack_to_file_sync(recipe, tmp_path / "corpus.bin")
    stream.pack_to_file_sync(recipe, tmp_path / "corpus.bin", validation=0)
    train, valid = map(documents_in, samples_of(tmp_path / "corpus"))
    assert train & valid

    stream.pack_to_folder_sync(recipe, folder := tmp_path / "folder", validation=0.2)
    train, valid = map(documents_in, samples_of(folder / "part-00000", folder / "validation-00000"))
    assert valid and not train & valid


def test_records_cut_to_a_pack_size_are_joined_and_leak_into_validation(tmp_path):
    options = {"tokenizer": "bytes", "pack_size": SAMPLE_LENGTH, "pad_id": None}
    with pytest.raises(stream.DataError, match="unrelated documents"):
        pack_file(corpus(), tmp_path / "corpus.bin", **options)
    pack_file(corpus(), tmp_path / "corpus.bin", overlong="split", **options)
    train, valid = samples_of(tmp_path / "corpus")
    assert jumping(train)
    assert documents_in(train) & documents_in(valid)
