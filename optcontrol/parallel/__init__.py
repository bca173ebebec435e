"""Solving the rows of a batch in chunks, on an executor."""
