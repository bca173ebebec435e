"""The cost-to-come with one Riccati equation for each layer, as a torch optimiser."""
