"""The costate policies: causal estimates of the costate."""
