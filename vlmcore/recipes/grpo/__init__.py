"""Reinforcement learning on rewards, by group relative policy optimisation."""
