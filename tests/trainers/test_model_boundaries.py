"""`check_boundaries` on real architectures. What is expected comes from a sequence that is run alone."""

import pytest
import torch
import transformers
from trainer_kit import (
    PACK_SIZE,
    VOCABULARY,
    BinTrainer,
    arguments_of,
    make_records,
    summed_loss,
    tiny_model,
    unpacked_loss,
)

import stream
from stream.torch import check_boundaries, collate

RECORDS = make_records(8)
BINS = list(stream.pack(RECORDS, pack_size=PACK_SIZE))


def model_of(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, pad_token_id=0, initializer_range=0.5)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def passes(model):
    try:
        check_boundaries(model)
    except stream.SettingsError:
        return False
    return True


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_exactly_the_models_whose_packed_logits_are_wrong_are_refused(precision):
    """gpt-oss and OLMoE are right under transformers 5 alone."""
    right, passed = set(), set()
    for kind in ("llama", "gpt2", "mixtral", "gpt_oss", "olmoe", "mpt", "mamba"):
        model = model_of(kind)
        with torch.no_grad():
            batch = collate(BINS) | {"labels": None}
            packed = model(**batch).logits[0].split(batch["cu_seq_lens_q"].diff().tolist())[-1]
            alone = model(batch["input_ids"][:, -len(packed) :]).logits[0]
        right |= {kind} if torch.allclose(packed, alone, atol=1e-2) else set()
        passed |= {kind} if passes(model.to(precision)) else set()
    assert passed == right >= {"llama", "gpt2", "mixtral"}
    assert not passed & {"mpt", "mamba"}


def test_the_check_changes_neither_the_model_nor_the_random_state():
    model = tiny_model().train()
    model.lm_head.eval()
    modes, random = [each.training for each in model.modules()], torch.get_rng_state()
    check_boundaries(model)
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random)
    assert summed_loss(model, [collate(BINS)]) == pytest.approx(unpacked_loss(tiny_model(), RECORDS))


@pytest.mark.parametrize("action", ["train", "evaluate"])
def test_the_mixin_refuses_such_a_model_unless_told_not_to(tmp_path, action):
    arguments = arguments_of(tmp_path, per_device_train_batch_size=1, max_steps=1)
    trainer = BinTrainer(model_of("mpt"), arguments, data_collator=collate, train_dataset=BINS, eval_dataset=BINS)
    with pytest.raises(stream.SettingsError, match=r"see those before it.*checks_boundaries = False"):
        getattr(trainer, action)()
    trainer.checks_boundaries = False
    assert getattr(trainer, action)()
