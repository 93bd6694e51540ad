"""Monet: reasoning in latent visual space (arXiv 2511.21395)."""
