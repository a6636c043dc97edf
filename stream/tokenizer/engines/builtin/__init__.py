"""Our own engine, for byte-level and SentencePiece-style BPE. It needs a compiled wheel.

The `engine` takes a definition of one of the known `forms`, and makes its `tables`. `native.c` encodes with those: it
divides texts into `stretches.h` and those into `pieces.h`, whose ids come from `cache.h` or else `merging.h`.
"""
