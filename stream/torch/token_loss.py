"""The part of `TrainerMixin` that makes a loss the mean over the tokens of a whole evaluation."""

from typing import TYPE_CHECKING, Any

from stream.errors import import_extra
from stream.model.records import IGNORED_LABEL

torch: Any = import_extra("torch", "torch")

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class TokenLoss(_Trainer):  # type: ignore[misc]
    # During an evaluation: the summed loss and the number of trained tokens, on this rank.
    _totals: Any = None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs.get("labels")  # Trainer may take them out.
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._totals is not None and labels is not None and (tokens := (labels != IGNORED_LABEL).sum().item()):
            divisor = tokens
            if num_items_in_batch is not None and self.args.average_tokens_across_devices:
                divisor = float(num_items_in_batch) / (self.accelerator.num_processes // self.get_tp_size())
            loss = result[0] if return_outputs else result
            self._totals += torch.tensor([loss.item() * divisor, tokens], dtype=torch.float64)
        return result

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Trainer's own loss is a mean of each batch's mean, which changes with the packing and the batch size."""
        self._totals = totals = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            self._totals = None
        loss, tokens = self.accelerator.gather(totals.float().to(self.args.device)[None]).sum(0).tolist()
        if tokens:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / tokens
        return output
