"""The name of `shapes.reader` that other folders use."""

from stream.parsing.shapes.reader import ModelFacts

__all__ = ["ModelFacts"]
