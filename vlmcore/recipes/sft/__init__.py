"""Supervised fine-tuning: next-token cross-entropy on every assistant turn."""
