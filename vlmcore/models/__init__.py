"""Stock transformers models behind one interface, each on the fastest route that is right."""
