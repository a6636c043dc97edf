"""The libraries that encode. Every engine gives the ids of `tokenizers`.

`choice` takes the fastest of the `libraries`, and `fastokens` only once it has passed the `probe`, whose `verdicts` are
kept. `long_s` finds the texts on which it is known to be wrong all the same.
"""
