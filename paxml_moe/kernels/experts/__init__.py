"""The operations that mixture-of-experts dispatches are made of. They run inside `shard_map`."""
