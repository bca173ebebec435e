"""Errors, argument checks and small helpers that every other folder may use."""
