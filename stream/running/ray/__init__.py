"""A folder's shards as tasks on a Ray cluster."""
