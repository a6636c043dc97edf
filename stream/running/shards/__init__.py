"""All the shards of a folder as one job. `driver` decides and sums up; the shards run here, in processes or on Ray."""
