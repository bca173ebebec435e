"""The path that truly minimises an action, as a boundary-value problem."""
