"""Optimal control: one statement of a problem, and the routes to its solution."""
