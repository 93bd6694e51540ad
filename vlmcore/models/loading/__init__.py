"""From a model's files to its weights, with any adapters and added tokens, and back."""
