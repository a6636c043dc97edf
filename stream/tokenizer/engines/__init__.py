"""What encodes, behind one `interface`. Every engine gives the ids of `tokenizers`.

`choice` takes the fastest: the `builtin` one or `fastokens` if it has passed the `probe`, whose `verdicts` are kept,
and otherwise `tokenizers`, the `reference`. `long_s` finds the texts on which fastokens is wrong all the same.
"""
