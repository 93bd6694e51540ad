"""Learning from rewards for the model's own samples."""
