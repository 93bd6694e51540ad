"""Learning which of several answers is better, over a frozen model's log-probabilities."""
