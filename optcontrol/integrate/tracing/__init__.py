"""Compiling the Python functions of a problem, and checking the result against them."""
