"""Tensors in, tensors out. No kernel knows a model, a row or the store."""
