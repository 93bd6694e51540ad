"""Distillation: a small model learns a large one's distributions, which are stored once."""
