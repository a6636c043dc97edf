"""What encodes, behind one `interface`. Every engine gives the ids of `tokenizers`.

`choice` takes the fastest: the `builtin` one or `fastokens` if it has passed the `probe`, and otherwise `tokenizers`,
the `reference`. Both learn its `characters` from it. Verdicts and tables are `kept` in the cache. `long_s` finds the
texts on which fastokens is wrong all the same.
"""
