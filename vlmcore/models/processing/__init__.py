"""The half of a causal model that needs no weights: from turns to tokens, pixels and packs."""
