"""A law as a torch optimiser."""
