"""CHAIR-DPO: preference training on which of a model's own answers hallucinates least."""
