"""The one training loop, and the strategies that it runs under. It knows no recipe."""
