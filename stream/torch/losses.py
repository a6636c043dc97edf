"""What a loop of one's own needs for weights and pairs, which a model's own loss knows nothing of."""

from typing import Any

from stream.errors import SettingsError, import_extra
from stream.model.records import IGNORED_LABEL
from stream.torch.collator import model_inputs

torch: Any = import_extra("torch", "torch")


def weights_of(batch: dict[str, Any]) -> Any:
    """Each token's weight in a batch from `collate`. Without stored weights it is 1 for a trained token."""
    return batch["loss_weights"] if "loss_weights" in batch else (batch["labels"] != IGNORED_LABEL).float()


def weighted_loss(model: Any, batch: dict[str, Any]) -> Any:
    """The sum of weight times cross-entropy over a batch from `collate`. Divide it by the whole step's weight."""
    return weighted_sum(model(**model_inputs(batch)).logits, batch["input_ids"], weights_of(batch))


def pair_log_probs(model: Any, batch: dict[str, Any]) -> tuple[Any, Any]:
    """The summed log-probability of each chosen answer, and of each rejected one, in a batch from `collate_pairs`."""
    answers = batch["answer_mask"]
    losses = _cross_entropy(model(**model_inputs(batch)).logits, batch["input_ids"], answers)
    sums = losses.new_zeros(2 * len(batch["margins"])).index_add(0, batch["seq_idx"][answers], -losses)
    return sums[0::2], sums[1::2]


def weighted_sum(logits: Any, ids: Any, weights: Any) -> Any:
    trained = weights != 0
    return (_cross_entropy(logits, ids, trained) * weights[trained]).sum()


def _cross_entropy(logits: Any, ids: Any, trained: Any) -> Any:
    """That of each trained token, which the position before it predicts."""
    if logits.shape[:2] != ids.shape:
        raise SettingsError("this model does not give logits for exactly the batch's tokens, as with prompt tuning")
    predicting = logits[:, :-1][trained[:, 1:].to(logits.device)].float()
    targets = ids[trained].to(logits.device)
    return torch.nn.functional.cross_entropy(predicting, targets, reduction="none").to(ids.device)
