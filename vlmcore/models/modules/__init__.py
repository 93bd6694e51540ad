"""Layers that take the place of a stock network's, and finding them in it."""
