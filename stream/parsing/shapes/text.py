"""A record that is one text."""

from stream.parsing.fields import Record, required
from stream.parsing.shapes.reader import ShapeReader


class TextReader(ShapeReader):
    def read(self, record: Record, met: set[str]) -> str:
        text: str = required(record, self._settings.text_field or "text", str, flag="--text-field")
        return text
