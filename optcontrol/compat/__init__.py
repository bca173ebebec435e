"""scipy's and torchdiffeq's calls, on `solve`."""
