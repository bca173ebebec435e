"""Gradients of a solution, for torch's autograd."""
