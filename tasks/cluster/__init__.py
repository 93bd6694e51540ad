"""Steps on several nodes. A launcher starts an agent on each, and the flow gives it orders."""
