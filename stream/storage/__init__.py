"""Files and objects as bytes: listing, reading, decompressing and storing them.

Inputs are found by `listing` and opened by `opening`, and a folder is written through `store`. Each of those passes a
URL on to a `remote` module, which makes attempts with `web` or `buckets` for as long as `retry` allows.
"""
