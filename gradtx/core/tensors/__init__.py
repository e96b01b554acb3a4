"""Single tensors: their devices, memory, shards and stored forms, and noise for them."""
