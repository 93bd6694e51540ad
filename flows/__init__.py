"""Prefect flows: one for each recipe, and one to retry. Private."""
