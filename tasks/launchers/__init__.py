"""How a run starts a step's nodes, asks whether they live, and stops them."""
