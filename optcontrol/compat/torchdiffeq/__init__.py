"""torchdiffeq's functions, with its signatures."""
