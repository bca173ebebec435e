"""How far past the given grid the solve must reach.

No rule at an edge can know of a cheaper path beyond it. So coarse solves look there first, on grids
that share their nodes and differ only in width. What changes between them is the edges' doing.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.history import History
from optcontrol.control.hjb.scheme import SCHEMES, Marcher
from optcontrol.integrate.errors import SolverError

_TOLERANCE = 0.01  # of the value's range
_COARSENING = 4
_FEWEST_CELLS = (64, 24, 10, 6)  # of a coarse axis, by the number of axes
_SHARES = (1, 1 / 2, 1 / 4, 1 / 8)  # of an axis's length, added at each of its ends
_FARTHEST = (8, 4, 1, 1)  # the largest share, by the number of axes
_MORE_STEPS = 30  # a wider grid that needs this many times the steps is given up
_CFL = 0.9


def margins(equation: Equation, dtype: np.dtype, threads: int, max_steps: int) -> list[int]:
    """The cells to add at both ends of each axis, so that the edges leave the value alone."""
    axes = equation.grid.axes
    if all(axis.periodic for axis in axes):
        return [0] * len(axes)
    shares = _Survey(equation, dtype, threads, max_steps).least_shares()
    return _cells(equation.grid, shares)


def _cells(grid: Grid, shares: list[float]) -> list[int]:
    pairs = zip(grid.axes, shares, strict=True)
    return [0 if axis.periodic else math.ceil(share * (axis.size - 1)) for axis, share in pairs]


class _Survey:
    def __init__(self, equation: Equation, dtype: np.dtype, threads: int, max_steps: int) -> None:
        self._equation, self._dtype, self._threads = equation, dtype, threads
        self._max_steps, axes = max_steps, equation.grid.axes
        fewest = _FEWEST_CELLS[len(axes) - 1] + 1
        sizes = (min(axis.size, max(axis.size // _COARSENING, fewest)) for axis in axes)
        self._grid = Grid(tuple(replace(x, size=n) for x, n in zip(axes, sizes, strict=True)))

    def least_shares(self) -> list[float]:
        """The narrowest grid that agrees with the widest on which the problem can be solved."""
        none = [0.0] * len(self._grid.axes)
        if (given := self._values(none)) is None:
            return none
        for widest in _SHARES:
            if (reference := self._values([widest] * len(none))) is not None:
                break
        if reference is None or self._agree(given, reference):
            return none
        for share in (x for x in reversed(_SHARES) if x < widest):
            if self._agree(self._values([share] * len(none)), reference):
                break
        else:
            share = widest
            if share == _SHARES[0]:
                share, reference = self._farther(share, reference)
        shares = [0 if axis.periodic else share for axis in self._grid.axes]
        for k in np.flatnonzero(shares):
            for less in (x for x in (0, *reversed(_SHARES)) if x < share):
                fewer = [*shares[:k], less, *shares[k + 1 :]]
                if sum(map(bool, shares)) > 1 and self._agree(self._values(fewer), reference):
                    shares = fewer
                    break
        return shares

    def _farther(self, share: float, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Double the margins until that changes nothing."""
        size, first = len(self._grid.axes), share
        while share <= _FARTHEST[size - 1]:
            wider = self._values([2 * share] * size)
            if wider is None and share > first:
                break
            if wider is None or self._agree(values, wider):
                return share, values
            share, values = 2 * share, wider
        raise SolverError(
            "The value is not known, since the optimal path from some states leaves the grid far "
            "behind. Widen the grid or shorten the span; if no grid is wide enough, the cost is "
            "unbounded below. If only states whose paths stay inside matter, pass widen=False."
        )

    def _values(self, shares: list[float]) -> np.ndarray | None:
        """At the shared nodes, at the first time and halfway; None if there is no solution."""
        cells = _cells(self._grid, shares)
        equation = replace(self._equation, grid=self._grid.widened(cells))
        try:
            marcher = Marcher(equation, SCHEMES["weno5"], self._dtype, self._threads)
            history = History(equation, marcher, _CFL, self._max_steps)
        except (SolverError, ValueError):  # it is not finite there, not convex or too fast
            return None
        if not any(cells):
            self._max_steps = min(self._max_steps, _MORE_STEPS * len(history.times))
        start, end = equation.t_span
        shared = self._grid.place_in(equation.grid)
        return np.array([history.at(s)[shared] for s in (start, (start + end) / 2)])

    def _agree(self, values: np.ndarray | None, reference: np.ndarray) -> bool:
        allowed = _TOLERANCE * max(map(np.ptp, reference))
        rounding = 100 * np.finfo(self._dtype).eps * abs(reference).max()
        return values is not None and abs(values - reference).max() <= allowed + rounding
