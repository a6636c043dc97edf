"""The `streampack` command."""

from stream.cli.commands import main

__all__ = ["main"]
