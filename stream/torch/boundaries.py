"""Tries whether a model keeps the sequences of a bin apart. Some ignore the boundaries and say nothing."""

from typing import Any

import numpy as np

from stream.errors import SettingsError, import_extra
from stream.torch.collator import collate

torch: Any = import_extra("torch", "torch")

_LENGTH = 8
_TRIALS = 6
# Any vocabulary has these.
_IDS = (1, 10)
# A change counts if it is so many times that of rounding, and at least this share of the spread of the logits.
_MARGIN, _LEAST = 5, 1e-5


def check_boundaries(model: Any, device: Any = None) -> None:
    """Raise `SettingsError` if a transformers model lets one sequence of a `collate` batch affect the next.

    It runs a few tiny batches on `device`, by default the model's, and changes nothing. Call it on every rank.
    """
    device = next(model.parameters()).device if device is None else device
    draw = np.random.default_rng(0)
    first, middle, last = draw.integers(*_IDS, (3, _LENGTH))
    others = draw.integers(*_IDS, (_TRIALS, _LENGTH))

    def logits_between(before: Any, after: Any) -> Any:
        batch = collate({"input_ids": np.concatenate([before, middle, after]), "seq_lengths": [_LENGTH] * 3})
        inputs = {name: each.to(device) if torch.is_tensor(each) else each for name, each in batch.items()}
        return model(**inputs | {"labels": None}).logits[0, _LENGTH:-_LENGTH].float()

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            logits = logits_between(first, last)
            leak = min((logits_between(other, last) - logits).abs().mean().item() for other in others)
            # Later tokens can change only the rounding, as they do where tokens are grouped by expert.
            rounding = max((logits_between(first, other) - logits).abs().mean().item() for other in others)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if leak > max(_MARGIN * rounding, _LEAST * logits.std(-1).mean().item()):
        raise SettingsError(
            "this model lets each sequence of a bin see those before it. It may keep them apart with a newer "
            'transformers, with attn_implementation="flash_attention_2", or with the GPU kernels of its other layers'
        )
