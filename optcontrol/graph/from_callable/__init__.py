"""Python functions on numpy arrays as graphs, by running them on symbolic values.

A function runs on a copy of its surroundings, in which everything that is not known to be pure
refuses to be used. So tracing has no side effect, and patches nothing.
"""
