"""Bins for PyTorch's `DataLoader` and for the trainers of transformers and TRL."""

from stream.torch.boundaries import check_boundaries
from stream.torch.collator import collate, collate_pairs
from stream.torch.datasets_view import as_dataset
from stream.torch.iterables import LiveDataset, PackedDataset
from stream.torch.losses import pair_log_probs, weighted_loss, weights_of
from stream.torch.pairs_trainer import PairsMixin
from stream.torch.trainer import TrainerMixin

__all__ = [
    "LiveDataset",
    "PackedDataset",
    "PairsMixin",
    "TrainerMixin",
    "as_dataset",
    "check_boundaries",
    "collate",
    "collate_pairs",
    "pair_log_probs",
    "weighted_loss",
    "weights_of",
]
