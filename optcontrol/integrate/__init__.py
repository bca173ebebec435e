"""Solving initial-value problems: the loop around a stepper, and what goes in and out."""
