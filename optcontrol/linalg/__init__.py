"""Jacobians, and the linear solves of implicit methods."""
