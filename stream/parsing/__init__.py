"""From raw JSON to records of a known shape: `str`, `Completion`, `Chat` or `Tokens`.

A batch passes `prepare`, `kept_fields`, `parser`, `normalizer` and `validation_split`, in that order. The parser reads
each record by its row in `shapes`, and `chat` makes a conversation of whatever has turns. `spellings` has every name
under which data sets store a field. The other modules read one kind of value.
"""
