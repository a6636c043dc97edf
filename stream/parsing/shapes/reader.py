"""What the parser asks of each shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from stream.model.records import Chat, Completion, Pair, Tokens
from stream.parsing.fields import Record
from stream.parsing.token_finder import TokenFinder
from stream.settings import Settings

Parsed = str | Completion | Chat | Tokens | Pair


class ModelFacts(NamedTuple):
    """What the reading of a prompt depends on. It is known only once the tokenizer has loaded."""

    has_template: bool = False
    special: TokenFinder = TokenFinder(())


class ShapeReader(ABC):
    """`keys` are those of its row in `SHAPES`. `model` may wait for the tokenizer, so only records that need it ask."""

    def __init__(self, keys: tuple[str, ...], settings: Settings, model: Callable[[], ModelFacts]) -> None:
        self._keys = keys
        self._settings = settings
        self._model = model

    @abstractmethod
    def read(self, record: Record, met: set[str]) -> Parsed:
        """Raises BadRecord. `met` grows as `Batch.met` does."""
