"""Radau collocation's nodes, and paths that are a polynomial on each interval of a mesh."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre, polynomial

from optcontrol._core.meshes import times_within
from optcontrol.control.trajectory.switches import Modes

DEGREE = 4
"""Of the states. The method has order 2·DEGREE − 1 at the mesh's edges."""

NODES = (1 + legendre.legroots([0] * (DEGREE - 1) + [-1, 1]).real) / 2
NODES[-1] = 1.0
"""The roots of Pₛ − Pₛ₋₁ on (0, 1]: those of Radau IIA."""


def basis(nodes: np.ndarray) -> np.ndarray:
    """The matrix that takes values at the nodes to coefficients of powers 0 to DEGREE."""
    return np.pad(
        np.linalg.inv(np.vander(nodes, increasing=True)), ((0, DEGREE + 1 - len(nodes)), (0, 0))
    )


FROM_NODES, FROM_EDGE_AND_NODES, FROM_ENDS = map(basis, (NODES, np.append(0, NODES), np.arange(2)))
WEIGHTS = 1 / np.arange(1, DEGREE + 2) @ FROM_NODES
SLOPES = polynomial.polyval(NODES, polynomial.polyder(FROM_EDGE_AND_NODES)).T
"""The derivative at each node, from the values at the left edge and at the nodes."""
TO_LINE = np.linalg.pinv(np.column_stack([1 - NODES, NODES]))
"""The ends of the line that best fits values at the nodes."""


def cell_borders(edges: np.ndarray, widths: np.ndarray = WEIGHTS) -> np.ndarray:
    """Of the cells that divide each interval in these shares. By default each holds one node."""
    return np.append(times_within(edges, np.cumsum(widths) - widths), edges[-1])


@dataclass(frozen=True, eq=False)
class Polynomials:
    """A path whose controls may jump at the edges, and are clipped to their bounds."""

    edges: np.ndarray
    coefficients: np.ndarray
    """(rows, powers, intervals), in the fraction of the interval that has passed."""
    multipliers: np.ndarray
    limits: np.ndarray
    """(2, rows, 1): what each row is clipped to."""
    modes: Modes | None = None
    """Those of the switches, if they were frozen."""
    spare: np.ndarray | None = None
    """Which intervals were far more accurate than they had to be."""
    riding: bool = False
    """Whether it is known to meet a constraint on the state."""

    def __call__(self, times: np.ndarray) -> np.ndarray:
        edges = self.edges
        interval = np.searchsorted(edges[1:-1], times, side="right")
        fraction = (times - edges[interval]) / (edges[interval + 1] - edges[interval])
        rows = self.coefficients[:, DEGREE, interval]
        for power in reversed(range(DEGREE)):
            rows = rows * fraction + self.coefficients[:, power, interval]
        return np.clip(rows, *self.limits)

    def at(self, fractions: np.ndarray) -> np.ndarray:
        """(rows, intervals, fractions), each interval from its own polynomial."""
        powers = fractions ** np.arange(DEGREE + 1)[:, None]
        return np.clip(self.coefficients.mT @ powers, *self.limits[..., None])
