"""From raw JSON to records of one shape, and their normalization."""
