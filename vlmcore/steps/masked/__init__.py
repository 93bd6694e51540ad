"""Encoding, masking and unmasking rows for a masked diffusion model."""
