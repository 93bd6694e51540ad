"""What runs on a step's nodes. It needs the store alone."""
