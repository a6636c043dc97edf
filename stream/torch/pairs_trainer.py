"""What TRL's `DPOTrainer` and `RewardTrainer` need to train on rows of pairs exactly."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from stream.dataset.indexed import BinDataset
from stream.dataset.mix import BinMix
from stream.errors import SettingsError, import_extra
from stream.model.bins import Bin
from stream.torch.collator import Batch, Row, collate_pairs
from stream.torch.datasets_view import as_dataset
from stream.torch.padded_view import PaddedView, scores_at
from stream.torch.token_loss import TokenLoss, divides_rows
from stream.torch.trainer import TrainerMixin

torch: Any = import_extra("torch", "torch")

# The mixin relies on how this release calls its models, scales its loss and keeps its metrics.
_TRL = "1.20"
# Each of these is a mean over pairs. `sft` is one over a batch's tokens, and `aot` sorts a batch.
_PAIRWISE_LOSSES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
)
# Options of TRL that must be off, and why.
_UNHONOURED = {
    "max_length": "the rows are not cut or filtered again; limit lengths when you pack",
    "precompute_ref_log_probs": "rows have no place for them",
    "chat_template_path": "the rows are already tokenized; choose the template when you pack",
    "eos_token": "the rows are already tokenized; choose it when you pack",
}


class PairsMixin(TrainerMixin):
    """Goes before TRL 1.20's `DPOTrainer` or `RewardTrainer`: `class Trainer(PairsMixin, trl.DPOTrainer)`.

    The trainer then takes rows of pairs, from a `BinDataset`, a `BinMix` or a `datasets.Dataset`, with the order and
    resuming of `TrainerMixin`. The loss of a step or an evaluation is the mean over all its pairs, on all ranks, and so
    are the logged accuracies, rewards and margins. Figures about tokens, such as `entropy`, are each batch's, averaged
    by its number of pairs.

    Only an answer and its end token are trained, while TRL's own preparation also trains what a template prints after
    that. A reward is the score at a sequence's last token that is not the pad token, as when the model is served.
    `RewardTrainer` subtracts each pair's `margin`, and DPO has no use for it.

    | Refused | Because |
    |---|---|
    | `max_length`, `chat_template_path`, `eos_token`, a `data_collator` | the rows are already tokenized and fitted |
    | `loss_type` of `sft`, `aot` or `aot_unpaired` | these depend on which pairs share a batch |
    | `precompute_ref_log_probs`, `compute_metrics`, `predict()` | a row has no place for each pair's results |
    | prompt or prefix tuning; context or sequence parallelism | they treat a row as one sequence |
    | a reward model without a `score` head, or with `torch_compile` | it gives one score for a whole row |
    | any other release of TRL | the mixin relies on how 1.20 calls its models |
    """

    _filler = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._is_dpo = _is_dpo(self)
        given = inspect.signature(super(TrainerMixin, self).__init__).bind_partial(*args, **kwargs)
        _check_arguments(given.arguments)
        data = given.arguments.get("train_dataset")
        if isinstance(data, BinDataset | BinMix):
            given.arguments["train_dataset"] = as_dataset(data)  # TRL accepts no other kind, but then works on any.
        given.arguments["data_collator"] = collate_pairs
        super().__init__(*given.args, **given.kwargs)
        self.train_dataset = data
        self._check_model()

    def _check_model(self) -> None:
        if divides_rows(self.accelerator.parallelism_config):
            raise SettingsError("context and sequence parallelism would cut pairs apart")
        if any(each.is_prompt_learning for each in getattr(self.model, "peft_config", {}).values()):
            raise SettingsError("prompt learning adds its tokens to a row, and not to each sequence; use LoRA")
        if not self._is_dpo and not hasattr(self.model, "score"):
            raise SettingsError("a reward model for packed pairs must be a decoder with a `score` head")
        if not self._is_dpo and self.args.torch_compile:
            raise SettingsError("set torch_compile=False: a compiled reward model gives one score for a whole row")

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset

    def _collator(self) -> Any:
        return _collate_filled

    def _check_boundaries(self, model: Any) -> None:
        if self._is_dpo:
            super()._check_boundaries(model)
            if self.ref_model is not None:
                super()._check_boundaries(self.ref_model)
        else:
            with scores_at(self.model.score, slice(None)):
                super()._check_boundaries(model)

    def _get_num_items_in_batch(self, batches: list[Batch], device: Any) -> Any:
        """The mean number of pairs in the batches of a step, since Trainer and DDP take the mean of their losses."""
        pairs = torch.tensor([sum(len(each["margins"]) for each in batches)], device=device)
        return self.accelerator.gather(pairs).float().mean() / max(len(batches), 1)

    def prediction_step(self, model: Any, inputs: Batch, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        if not prediction_loss_only:
            raise SettingsError("rows of pairs give a loss and TRL's metrics, but no predictions; use evaluate()")
        self._check_once(model)
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if return_outputs:
            raise SettingsError("rows of pairs give a loss, but no outputs; pair_log_probs gives those of each pair")
        pairs, view = len(inputs["margins"]), PaddedView(inputs)
        counts = self.accelerator.gather(torch.tensor([pairs], device=self.args.device)).tolist()
        metrics = self._metrics["train" if self.model.training else "eval"]
        with _replaced(self.accelerator, "gather", partial(_gather_pairs, self.accelerator, counts)):
            loss = self._dpo_loss(model, view) if self._is_dpo else self._reward_loss(model, view, metrics)
        # TRL logs the mean of these lists, so each batch's entry is to be there once for each of its pairs.
        for name, values in metrics.items():
            if name != "num_tokens":
                values[-1:] *= sum(counts)
        if self._totals is not None and pairs:
            self._totals += torch.tensor([loss.item() * pairs, pairs], dtype=torch.float64)
        return loss if num_items_in_batch is None else loss * pairs / num_items_in_batch

    def _dpo_loss(self, model: Any, view: PaddedView) -> Any:
        reference = self._without_training_adapter if self.ref_model is None else self.ref_model
        with _replaced(self, "ref_model", partial(view.token_outputs, reference)):
            return super(TokenLoss, self).compute_loss(partial(view.token_outputs, model), view.dpo_inputs())

    def _without_training_adapter(self, **inputs: Any) -> Any:
        """Under PEFT, TRL's reference is the copy that it made of a given adapter, or else the bare model."""
        model = self.accelerator.unwrap_model(self.model)
        with sys.modules["trl.trainer.utils"].use_adapter(model, "ref" if "ref" in model.peft_config else None):
            return self.model(**inputs)

    def _reward_loss(self, model: Any, view: PaddedView, metrics: dict[str, list[float]]) -> Any:
        rewards = partial(view.rewards, model, self.model.score, self.model.config.get_text_config().pad_token_id)
        loss, outputs = super(TokenLoss, self).compute_loss(rewards, view.reward_inputs(), return_outputs=True)
        # TRL takes these two as a mean of each rank's mean, but ranks differ in their numbers of pairs.
        chosen, rejected = outputs.logits[:, 0].chunk(2)
        leads = self.accelerator.gather(chosen - rejected)
        metrics["accuracy"][-1], metrics["margin"][-1] = (leads > 0).float().mean().item(), leads.mean().item()
        return loss


def _is_dpo(trainer: PairsMixin) -> bool:
    trl = sys.modules.get("trl")
    if trl is not None and trl.__version__.split(".")[:2] != _TRL.split("."):
        raise SettingsError(f"PairsMixin needs TRL {_TRL}, not {trl.__version__}")
    if trl is None or not isinstance(trainer, trl.DPOTrainer | trl.RewardTrainer):
        raise SettingsError("PairsMixin must come before TRL's DPOTrainer or RewardTrainer")
    return isinstance(trainer, trl.DPOTrainer)


def _check_arguments(given: dict[str, Any]) -> None:
    if (config := given.get("args")) is None:
        raise SettingsError("PairsMixin needs a DPOConfig or RewardConfig with max_length=None")
    for name, reason in _UNHONOURED.items():
        if value := getattr(config, name, None):
            raise SettingsError(f"set {name}={False if value is True else None}: {reason}")
    for name in getattr(config, "loss_type", ()):
        if name not in _PAIRWISE_LOSSES:
            raise SettingsError(
                f"loss_type {name!r} is not a mean over pairs, so it would change with the packing; the choices are "
                f"{', '.join(_PAIRWISE_LOSSES)}"
            )
    if given.get("data_collator") not in (None, collate_pairs):
        raise SettingsError("PairsMixin has its own data_collator")
    if given.get("compute_metrics") is not None:
        raise SettingsError("rows of pairs give no predictions for compute_metrics")


def _collate_filled(rows: list[Row | None]) -> Batch:
    """A rank with only fillers still takes part in each gather, with two sequences that count as no pair."""
    if real := [each for each in rows if each is not None]:
        return collate_pairs(real)
    ids, lengths = np.zeros(4, np.int32), np.array([2, 2], np.int32)
    return collate_pairs(Bin(ids, lengths, lengths, ids != 0, None, margins=np.zeros(0, np.float32)))


def _gather_pairs(accelerator: Any, counts: list[int], values: Any) -> Any:
    """accelerate's own needs equal shapes on all ranks. TRL gathers one number, or one for each pair or sequence."""
    gather = partial(type(accelerator).gather, accelerator)
    if values.ndim == 0:
        return gather(values)
    each_pair = len(values) // max(counts[accelerator.process_index], 1)
    padded = values.new_zeros(each_pair * max(*counts, 1), *values.shape[1:])
    padded[: len(values)] = values.detach()
    return torch.cat([own[: each_pair * count] for own, count in zip(gather(padded[None]), counts, strict=True)])


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
