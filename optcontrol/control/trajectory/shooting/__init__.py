"""Indirect multiple shooting: Newton's method on the arcs of Hamilton's equations."""
