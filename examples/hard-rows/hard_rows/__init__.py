"""A whole recipe: score each row under the base model, then train on the hardest."""
