"""From a source to batches of raw records: list the inputs, fetch, decompress, frame."""
