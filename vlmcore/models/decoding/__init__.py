"""Writing answers a token at a time."""
