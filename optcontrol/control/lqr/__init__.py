"""Linear-quadratic problems and their regulators."""
