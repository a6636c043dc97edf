"""Bins for PyTorch's `DataLoader` and for the trainers of transformers and TRL."""

from stream.torch.batches import collate
from stream.torch.boundaries import check_boundaries
from stream.torch.iterables import LiveDataset, PackedDataset
from stream.torch.rows import as_dataset
from stream.torch.trainer import TrainerMixin

__all__ = ["LiveDataset", "PackedDataset", "TrainerMixin", "as_dataset", "check_boundaries", "collate"]
