"""Shows a flat row of pairs to TRL as the padded batch that its losses expect. The models only ever run on the row."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from stream.errors import import_extra
from stream.model.records import IGNORED_LABEL
from stream.torch.collator import Batch, model_inputs

torch: Any = import_extra("torch", "torch")


class PaddedView:
    """A batch from `collate_pairs`, with a line for each sequence: first all the chosen, and then all the rejected."""

    def __init__(self, batch: Batch) -> None:
        self._batch, bounds = batch, batch["cu_seq_lens_q"].long()
        starts, ends = (torch.cat([each[0::2], each[1::2]])[:, None] for each in (bounds[:-1], bounds[1:]))
        places = starts + torch.arange(batch["max_length_q"], device=bounds.device)
        self._is_real = places < ends
        # Where each token of the view is in the row.
        self._places = torch.where(self._is_real, places, starts)
        self._ids, self._is_answer = (batch[name][0, self._places] for name in ("input_ids", "answer_mask"))

    def dpo_inputs(self) -> Batch:
        masks = {"attention_mask": self._is_real.long(), "completion_mask": self._is_answer.long()}
        return {"input_ids": self._ids, **masks}

    def reward_inputs(self) -> Batch:
        return {"attention_mask": self._is_real.long(), "margin": self._batch["margins"]}

    def token_outputs(self, model: Any, /, output_router_logits: bool = False, **_: Any) -> Any:
        """What TRL's fused head gives for each token. Entry i is about token i + 1, and is 0 outside the answers."""
        labels = self._batch["input_ids"].masked_fill(~self._batch["answer_mask"], IGNORED_LABEL)
        routers = {"output_router_logits": True} if output_router_logits else {}
        outputs = model(**model_inputs(self._batch), **routers, labels=labels, fused_lm_head=True)
        before, outside = (self._places[:, 1:] - 1).clamp(min=0), ~self._is_answer[:, 1:]
        viewed = {
            name: each.to(before.device)[0, before].masked_fill(outside, 0) if each.ndim == 2 else each
            for name, each in outputs.items()
        }
        return SimpleNamespace(**viewed)

    def rewards(self, model: Any, head: Any, pad_id: int, /, **_: Any) -> Any:
        """A reward model scores a sequence at its last token that is not the pad token, which may well be EOS."""
        last = torch.where(self._ids != pad_id, self._places, self._places[:, :1]).amax(1)
        with scores_at(head, last):
            return SimpleNamespace(logits=model(**model_inputs(self._batch)).logits.view(len(last), 1))


@contextmanager
def scores_at(head: Any, places: Any) -> Iterator[None]:
    """Makes the logits of a reward model its scores at these places of its one row.

    The model keeps its head's output at one token, so every token is given all the scores. They then leave through
    the model's own output, where the wrappers for several ranks look for what needs gradients.
    """
    with head.register_forward_hook(lambda _, __, scores: scores[0, places, 0].expand(*scores.shape[:2], -1)):
        yield
