"""From the arguments of `solve` to a checked problem."""
