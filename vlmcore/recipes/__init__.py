"""The recipes. Each is a folder that says what it precomputes, trains and evaluates."""
