"""Trajectory optimisation, by collocation and by shooting."""
