"""Making the shipped weights, from generated clips alone."""
