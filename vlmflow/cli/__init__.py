"""The commands. Heavy imports stay inside functions, so that the light ones start at once."""
