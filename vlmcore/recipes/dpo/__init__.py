"""Direct preference optimisation, on given pairs or on samples that a reward ranks."""
