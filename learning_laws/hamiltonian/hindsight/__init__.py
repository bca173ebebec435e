"""The best weights for a recorded stream: the problem, and two ways to its gradient."""
