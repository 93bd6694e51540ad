"""Finding the fastest way to run a model that gives the stock model's results."""
