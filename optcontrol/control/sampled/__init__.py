"""Optimal control of torch callables on given steps."""
