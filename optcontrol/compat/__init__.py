"""torchdiffeq's calls, on `solve`."""
