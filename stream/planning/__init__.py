"""What is settled before any record is packed, so that no stage or shard decides it for itself."""
