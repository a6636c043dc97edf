"""How much of a source has been drawn as a fair sample, and how much to draw next.

Every record has a key from 0 to 1, which the seed decides. A sample is drawn in rounds, and each round takes the
records whose keys are in a range, from all over the source. So any number of whole rounds is fair, however the source
is sorted. Only the round in which a run ends is cut short, and that one is kept small.

Nobody knows in advance how many tokens a range holds. So the first round is small, and each later one aims just below
what is still wanted, judging by the rounds before it. For a tenth of a source they might end at 0.006, 0.092 and 0.107.
"""

import math

import msgspec

# The most that the last round adds to a sample, and so to one record's chance over another's.
_LAST_ROUND = 0.15
# So that a source which is too small is seen to be early.
_LARGEST_FIRST_ROUND = 1 / 16
# Even data that has a token for each byte, or that is much larger than was estimated, must not end in its first round.
_FIRST_ROUND_BYTES_PER_TOKEN = 1 / 4
_STANDARD_ERRORS = 2.5
_GROWTH_FROM_NOTHING = 3


class Sample(msgspec.Struct):
    """The round under way is from `start` to `stop`, which count epochs: 1.25 is the key 0.25 in the second one."""

    start: float
    stop: float
    # The keys of a file of this many bytes are spread over the whole range. Those of a smaller one lie closer together.
    file_bytes: int
    # The bytes of all records, and the sum of their squares. Estimates, until a round has been through every file.
    bytes_total: int
    squares_total: float = 0.0
    # Those beyond what the rounds that have ended stand for. They may be a few huge records.
    bytes_unseen: float = 0.0
    # Of the records that were taken: their bytes, their tokens, and the sum of the squares of those.
    bytes_taken: int = 0
    tokens: int = 0
    squares: float = 0.0

    @classmethod
    def first(cls, tokens: float | None, epochs: float, bytes_total: int, file_bytes: int) -> "Sample":
        """For about so many `tokens`. Without them, all the `epochs` are wanted."""
        stop = 1.0
        if tokens is not None:
            stop = min(tokens * _FIRST_ROUND_BYTES_PER_TOKEN / max(bytes_total, 1), _LARGEST_FIRST_ROUND)
        return cls(0.0, float(min(stop, epochs)), file_bytes, bytes_total)

    @property
    def doubt(self) -> float:
        """The part by which an estimate from the records so far may be wrong."""
        return _STANDARD_ERRORS * math.sqrt(self.squares) / self.tokens if self.tokens else 1.0

    @property
    def epoch_tokens(self) -> float:
        """An estimate, by bytes. They also show the few huge records that the sample may have missed so far."""
        return self.tokens * self.bytes_total / max(self.bytes_taken, 1)

    def end_round(self, bytes_total: int, squares_total: float) -> None:
        self.bytes_total, self.squares_total = bytes_total, squares_total
        self.bytes_unseen = max(bytes_total - self.bytes_taken / self.stop, 0.0)

    def count(self, tokens: int, size: int) -> None:
        self.bytes_taken += size
        self.tokens += tokens
        self.squares += tokens * tokens

    def next_round(self, growth: float, epochs: float, more_doubt: float = 0.0) -> None:
        """The round has ended, and the sample is to become about `growth` times as large."""
        done, width = self.stop, math.inf
        if not self.tokens:
            width = done * _GROWTH_FROM_NOTHING
        elif growth < math.inf:
            gap = max(growth - 1, 0) * self.tokens / max(self.tokens / done, self.epoch_tokens)
            # By chance, a round may have more than its share of the largest records.
            luck = _STANDARD_ERRORS * math.sqrt(self.squares_total / (gap or done)) / max(self.bytes_total, 1)
            wanted, doubt = done + gap, math.hypot(self.doubt, luck) + more_doubt
            width = max(gap / (1 + doubt), min(_LAST_ROUND * wanted, 3 * gap + doubt * wanted))
        self.start, self.stop = done, float(min(done + width, math.floor(done) + 1, epochs))
