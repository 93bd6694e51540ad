"""Each case times vlmflow's own code path against a plain loop in the published style."""
