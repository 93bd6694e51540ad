"""ELBO-KTO: unpaired preferences for diffusion language models (arXiv 2510.23658)."""
