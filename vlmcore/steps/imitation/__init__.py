"""Learning a conversation's answers as they are, by cross-entropy."""
