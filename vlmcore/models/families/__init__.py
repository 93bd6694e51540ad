"""What each family of models needs of its own, and which class serves a model."""
