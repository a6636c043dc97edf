"""Following local files that come, grow and go."""

from stream.reading.following.feed import Feed

__all__ = ["Feed"]
