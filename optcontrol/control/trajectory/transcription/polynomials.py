"""Radau collocation's nodes, and paths that are a polynomial on each interval of a mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre, polynomial

from optcontrol._core.meshes import times_within
from optcontrol.control.trajectory.posing.switches import Modes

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
BENDING = np.eye(DEGREE) - np.column_stack([1 - NODES, NODES]) @ TO_LINE
"""What that line leaves of them."""
_HIGHEST = FROM_NODES[DEGREE - 1]
RIPPLE = np.outer(_HIGHEST, _HIGHEST) / (_HIGHEST @ _HIGHEST)
"""What a polynomial of one degree less leaves."""
LIFT = basis(np.append(1, 1 - NODES))[:, 0]
"""The polynomial that is 1 at the right edge, and 0 at the nodes' mirror images."""


def cell_borders(edges: np.ndarray, widths: np.ndarray = WEIGHTS) -> np.ndarray:
    """Of the cells that divide each interval in these shares. By default each holds one node."""
    return np.append(times_within(edges, np.cumsum(widths) - widths), edges[-1])


class Duals(NamedTuple):
    """The multipliers of the bounds and the constraints, which another mesh can start from."""

    shape: tuple[int, ...]
    """Tells the kinds of program apart."""
    borders: np.ndarray
    shares: np.ndarray
    """A row for each bound and constraint along the path, and a column for each cell."""
    at_start: np.ndarray
    at_end: np.ndarray

    def within(self, borders: np.ndarray) -> np.ndarray:
        """The shares of other cells. They keep their sum, which may all be at one time."""
        places = np.interp(borders, self.borders, np.arange(len(self.borders)))
        cells = np.minimum(places.astype(int), len(self.borders) - 2)
        return np.diff(
            self.shares.cumsum(1)[:, cells] - (cells + 1 - places) * self.shares[:, cells]
        )


@dataclass(frozen=True, eq=False)
class Polynomials:
    """A path whose controls may jump at the edges, and are clipped to their bounds."""

    edges: np.ndarray
    coefficients: np.ndarray
    """(rows, powers, intervals), in the fraction of the interval that has passed."""
    multipliers: np.ndarray
    limits: np.ndarray
    """(2, rows, 1): what each row is clipped to."""
    duals: Duals
    costate_steps: np.ndarray
    """(states, intervals): how far collocation's own costate ends from the more exact one."""
    switching: np.ndarray
    """The edges at which the control or a mode switches, which were free to move."""
    modes: Modes | None = None
    """Those of the switches, if they were frozen."""
    spare: np.ndarray | None = None
    """Which intervals were far more accurate than they had to be."""
    borders: np.ndarray | None = None
    """The times at which one polynomial gives way to the next, if those are not the edges."""

    def __call__(self, times: np.ndarray) -> np.ndarray:
        edges, borders = self.edges, self.edges if self.borders is None else self.borders
        interval = borders[1:-1].searchsorted(times, "right")
        fraction = (times - edges[interval]) / (edges[interval + 1] - edges[interval])
        powers = fraction ** np.arange(DEGREE + 1)[:, None]
        rows = np.einsum("rpk,pk->rk", self.coefficients.take(interval, 2), powers)
        return np.minimum(np.maximum(rows, self.limits[0]), self.limits[1])

    def at(self, fractions: np.ndarray, intervals: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(rows, intervals, fractions), each interval from its own polynomial."""
        powers = fractions ** np.arange(DEGREE + 1)[:, None]
        return np.clip(self.coefficients.mT[:, intervals] @ powers, *self.limits[..., None])
