"""The times of a mesh, which is given by the edges of its intervals."""

import numpy as np


def subdivided(edges: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Cut each interval into its number of equal pieces."""
    marks = np.append(0, np.cumsum(pieces))
    return np.interp(np.arange(marks[-1] + 1), marks, edges)


def times_within(edges: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The times at these fractions of each interval: (intervals, fractions)."""
    return edges[:-1, None] + np.diff(edges)[:, None] * fractions
