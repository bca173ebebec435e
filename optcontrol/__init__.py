"""Differential equations and optimal control."""
