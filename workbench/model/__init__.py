"""The decoder, its architectures and its weight files. `architecture` and `source` need no Paddle."""
