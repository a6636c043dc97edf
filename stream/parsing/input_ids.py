"""The names of `shapes.input_ids` that other folders use."""

from stream.parsing.shapes.input_ids import has_mask, read_input_ids

__all__ = ["has_mask", "read_input_ids"]
