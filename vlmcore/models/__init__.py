"""One adapter for each model family, over stock transformers classes."""
