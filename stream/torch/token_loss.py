"""The part of `TrainerMixin` that makes a loss the weighted mean over the tokens of a whole step or evaluation.

Trainer divides a summed loss by the step's number of trained tokens. So the weights of a step are scaled to add up to
that number, and Trainer's own handling of ranks and accumulation stays as it is.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

from stream.errors import SettingsError, import_extra
from stream.model.records import IGNORED_LABEL
from stream.torch.collator import Batch, Row, collate, is_ordinary
from stream.torch.losses import weighted_sum, weights_of

torch: Any = import_extra("torch", "torch")

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# These take the loss from the model's output. Another might work out its own from the labels.
_KNOWN_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")


class TokenLoss(_Trainer):  # type: ignore[misc]
    # What this step's weights are multiplied by. It is None if no bin of the step, on any rank, has weights.
    _weight_scale: float | None = None
    # This batch's weights, until `compute_loss` takes them. Among the inputs, DeepSpeed would round them to 16 bits.
    _weights: Any = None
    # During an evaluation: the summed loss and the summed weight, on this rank.
    _totals: Any = None

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.data_collator
        self.data_collator: Any = self._collator()
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.data_collator = given

    def _collator(self) -> Any:
        return partial(_keeping_weights, self.data_collator)

    def _get_num_items_in_batch(self, batches: list[Batch], device: Any) -> Any:
        return super()._get_num_items_in_batch([_labelled(each) for each in batches], device)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        own = torch.zeros(3, device=self.args.device)
        for batch in batches:
            if "labels" in batch or "loss_weights" in batch:
                weights = weights_of(batch).to(own.device)
                own += torch.stack([weights.count_nonzero(), weights.sum(), own.new_tensor("loss_weights" in batch)])
        tokens, weight, weighted = self.accelerator.gather(own[None]).sum(0).tolist()
        self._weight_scale = tokens / weight if weighted and weight else None
        return batches, count

    def training_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        has_weights = self._weight_scale is not None or "loss_weights" in inputs
        return self._step(super().training_step, has_weights, model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().prediction_step, "loss_weights" in inputs, model, inputs, *args, **kwargs)

    def _step(self, step: Any, has_weights: bool, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        self._weights = None
        if has_weights:
            self._require_plain_loss()
            self._weights = weights_of(inputs).to(self.args.device)
        result = step(model, _labelled(inputs), *args, **kwargs)
        if self._weights is not None:
            raise SettingsError("this trainer's compute_loss ignored the rows' loss weights; it must call the mixin's")
        return result

    def _require_plain_loss(self) -> None:
        args, parallel = self.args, getattr(self.accelerator, "parallelism_config", None)
        obstacles = {
            "a trainer that has its own compute_loss": super().compute_loss.__module__ not in _KNOWN_LOSSES,
            'a loss_type other than "nll"': getattr(args, "loss_type", "nll") != "nll",
            "compute_loss_func": self.compute_loss_func is not None,
            "label_smoothing_factor": args.label_smoothing_factor,
            "average_tokens_across_devices=False": args.world_size > 1 and not args.average_tokens_across_devices,
            "a model that does not take num_items_in_batch": not self.model_accepts_loss_kwargs,
            "context or sequence parallelism": divides_rows(parallel),
        }
        for name, is_present in obstacles.items():
            if is_present:
                raise SettingsError(f"these rows have loss weights, which cannot be applied with {name}")

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        weights, self._weights = self._weights, None
        if "loss_weights" in inputs:
            raise SettingsError("loss weights are applied within train() and evaluate(); otherwise use weighted_loss")
        labels = inputs.get("labels")  # Trainer may take them out.
        is_counted = labels is not None and (weights is not None or self._totals is not None)
        weight = tokens = (inputs["labels"] != IGNORED_LABEL).sum().item() if is_counted else 0
        if weights is not None and tokens:
            weight = weights.sum().item()
            scale = self._weight_scale if self.model.training and self._weight_scale else tokens / weight
            model = partial(self._weighted_forward, model, weights * scale)
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._totals is not None and tokens:
            divisor = tokens
            if num_items_in_batch is not None and self.args.average_tokens_across_devices:
                divisor = float(num_items_in_batch) / (self.accelerator.num_processes // self.get_tp_size())
            loss = result[0] if return_outputs else result
            self._totals += torch.tensor([loss.item() * divisor / tokens * weight, weight], dtype=torch.float64)
        return result

    def _weighted_forward(self, model: Any, weights: Any, /, **inputs: Any) -> Any:
        if "labels" not in inputs:  # TRL asks for the logits apart.
            return model(**inputs)
        if inputs.get("fused_lm_head"):  # TRL then sums these, and builds no logits.
            outputs = model(**inputs)
            outputs["log_probs"] = outputs.log_probs * weights[:, 1:].to(outputs.log_probs.device)
            outputs["loss"] = None
            return outputs
        inputs.pop("skip_logits", None)
        labels = inputs.pop("labels")
        count = inputs["num_items_in_batch"] = inputs.get("num_items_in_batch", weights.count_nonzero())
        config = self.model.config.get_text_config()
        if inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            # With no token to train, the model's own loss is just that which balances its experts.
            inputs["labels"] = torch.full_like(labels, IGNORED_LABEL)
        outputs = model(**inputs)
        loss = weighted_sum(outputs.logits, inputs["input_ids"], weights) / count
        outputs["loss"] = loss + outputs.loss.to(loss.device) if "labels" in inputs else loss
        return outputs

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Trainer's own loss is a mean of each batch's mean, which changes with the packing and the batch size."""
        self._totals = totals = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            self._totals = None
        loss, weight = self.accelerator.gather(totals.float().to(self.args.device)[None]).sum(0).tolist()
        if weight:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / weight
        return output


def divides_rows(parallelism: Any) -> bool:
    """Whether accelerate's `ParallelismConfig` gives each rank a stretch of the same row."""
    return any(getattr(parallelism, name, 1) > 1 for name in ("cp_size", "sp_size"))


def _keeping_weights(collator: Any, rows: list[Row]) -> Any:
    if all(map(is_ordinary, rows)):
        return collator(rows)
    # TRL's default lays rows out as ours does, but drops every column that it does not know.
    is_trls = type(collator).__module__ == "trl.trainer.sft_trainer"
    batch = (collate if is_trls else collator)(rows)
    if "loss_weights" not in batch or "labels" in batch:
        raise SettingsError(
            "this data_collator would lose the rows' weights or pairs; give stream.torch.collate, or for pairs use "
            "PairsMixin"
        )
    return batch


def _labelled(batch: Batch) -> Batch:
    """The batch with `labels` in place of any weights, which is how Trainer knows that it has a loss."""
    if "loss_weights" not in batch:
        return batch
    others = {name: each for name, each in batch.items() if name != "loss_weights"}
    return others | {"labels": batch["input_ids"].masked_fill(batch["loss_weights"] == 0, IGNORED_LABEL)}
