"""From raw JSON to records of a known shape: `str`, `Completion`, `Chat` or `Tokens`.

A batch passes `preparing`, `keeping`, `parser`, `normalizer` and `holding_out`, in that order. The parser reads each
record by its row in `shapes`, and `chat` makes a conversation of whatever has turns. `spellings` has every name under
which data sets store a field. The other modules read one kind of value.
"""
