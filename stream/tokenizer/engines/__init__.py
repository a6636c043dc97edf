"""What encodes, behind one `interface`. Every engine gives the ids of `tokenizers`.

`choice` takes the fastest: the `builtin` one or `fastokens` if it has passed the `probe`, and otherwise `tokenizers`,
the `reference`. What that makes of all `characters` is asked once, and `kept` in the cache with verdicts and tables.
`long_s` finds the texts on which fastokens is wrong all the same.
"""
