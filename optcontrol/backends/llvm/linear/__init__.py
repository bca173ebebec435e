"""Matrices in compiled code, and the ways to solve with them."""
