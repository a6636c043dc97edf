"""Bins for PyTorch's `DataLoader` and for the trainers of transformers and TRL."""

from stream.torch.boundaries import check_boundaries
from stream.torch.collator import collate
from stream.torch.datasets_view import as_dataset
from stream.torch.iterables import LiveDataset, PackedDataset
from stream.torch.trainer import TrainerMixin

__all__ = ["LiveDataset", "PackedDataset", "TrainerMixin", "as_dataset", "check_boundaries", "collate"]
