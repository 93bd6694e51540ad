"""Settings: the one definition behind YAML files, overrides and the reference page."""
