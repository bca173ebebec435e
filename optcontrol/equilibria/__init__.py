"""Steady states, their conservation laws and their stability."""
