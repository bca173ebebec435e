"""How many cells to add around a grid, so that its boundary does not affect the value.

The equation is solved on coarse grids that share their nodes and differ only in width. The padding
is the least whose value agrees with that on the widest.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from optcontrol._core.errors import SolverError
from optcontrol._solve import solve
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.far_minima import far_shares
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.history import History
from optcontrol.control.hjb.scheme import Marcher
from optcontrol.control.hjb.stencil import SCHEMES
from optcontrol.control.hjb.value import ValueFunction

_TOLERANCE = 0.01  # of the value's range
_COARSENING = 4
_FEWEST_CELLS = (64, 24, 10, 6)  # of a coarse axis, by the number of axes
_SHARES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)  # of an axis's length, added at each of its ends
_FARTHEST = (8, 4, 1, 1)  # the largest share, by the number of axes
_MORE_STEPS = 30  # a wider grid that needs this many times the steps is given up
_CFL = 0.9
_DRIFT_STEPS = 6
_TOO_FAR = (
    "The value is not known, since the optimal path from some states leaves the grid far behind. "
    "Widen the grid or shorten the span; if no grid is wide enough, the cost is unbounded below. "
    "If only states whose paths stay inside matter, pass widen=False."
)


class _Coarse(NamedTuple):
    function: ValueFunction
    values: np.ndarray
    """At the shared nodes, at the first time and halfway."""


def padding_cells(equation: Equation, dtype: np.dtype, threads: int, max_steps: int) -> list[int]:
    """The cells to add at both ends of each axis, so that the edges leave the value alone."""
    axes = equation.grid.axes
    if all(axis.periodic for axis in axes):
        return [0] * len(axes)
    shares = _PaddingSearch(equation, dtype, threads, max_steps).least_shares()
    return _cells(equation.grid, shares)


def _cells(grid: Grid, shares: list[float]) -> list[int]:
    pairs = zip(grid.axes, shares, strict=True)
    return [0 if axis.periodic else math.ceil(share * (axis.size - 1)) for axis, share in pairs]


class _PaddingSearch:
    def __init__(self, equation: Equation, dtype: np.dtype, threads: int, max_steps: int) -> None:
        self._equation, self._dtype, self._threads = equation, dtype, threads
        self._max_steps, axes = max_steps, equation.grid.axes
        fewest = _FEWEST_CELLS[len(axes) - 1] + 1
        sizes = (min(axis.size, max(axis.size // _COARSENING, fewest)) for axis in axes)
        self._grid = Grid(tuple(replace(x, size=n) for x, n in zip(axes, sizes, strict=True)))

    def least_shares(self) -> list[float]:
        """The narrowest margins that agree with the widest, and that hold any far path."""
        size = len(self._grid.axes)
        if (given := self._solve([0.0] * size)) is None:
            return [0.0] * size
        solved = ((share, self._solve([share] * size)) for share in reversed(_SHARES) if share <= 1)
        widest, reference = next(((share, x) for share, x in solved if x), (0.0, given))
        while 1 <= widest <= _FARTHEST[size - 1] and self._drifts_off_grid(reference):
            if not (wider := self._solve([2 * widest] * size)):
                break
            widest, reference = 2 * widest, wider
        shares = [0.0] * size
        if not self._agree(given, reference):
            shares, reference = self._narrowest(widest, reference)
        seen, dearest = reference.function.solved_grid, reference.values[0].max()
        far = far_shares(self._equation, seen, dearest, self._tolerance(reference))
        if far.max() > 2 * _FARTHEST[size - 1]:
            raise SolverError(_TOO_FAR)
        return np.maximum(shares, far).tolist()

    def _narrowest(self, widest: float, reference: _Coarse) -> tuple[list[float], _Coarse]:
        axes = self._grid.axes
        for share in (x for x in _SHARES if x < widest):
            if self._agree(self._solve([share] * len(axes)), reference):
                break
        else:
            share = widest
            if share >= 1:
                share, reference = self._farther(share, reference)
        shares = [0 if axis.periodic else share for axis in axes]
        for k in np.flatnonzero(shares):
            for less in (x for x in (0, *_SHARES) if x < share):
                fewer = [*shares[:k], less, *shares[k + 1 :]]
                if sum(map(bool, shares)) > 1 and self._agree(self._solve(fewer), reference):
                    shares = fewer
                    break
        return shares, reference

    def _drifts_off_grid(self, coarse: _Coarse) -> bool:
        """Whether the drift takes an optimal path off the grid, which a flat value would hide."""
        function, (start, end) = coarse.function, self._equation.t_span
        corners = np.array([*product(*((x.lower, x.upper) for x in self._grid.axes))])
        with np.errstate(all="ignore"):
            rough = solve(
                self._equation.drift,
                (start, end),
                corners,
                method="heun",
                dt=(end - start) / _DRIFT_STEPS,
                on_failure="status",
            )
        if rough.success and function.solved_grid.holds(rough.y.T):
            return False
        return not function.stays_inside(start, corners, margin=0).all()

    def _farther(self, share: float, coarse: _Coarse) -> tuple[float, _Coarse]:
        """Double the margins until that changes nothing."""
        size, first = len(self._grid.axes), share
        while share <= _FARTHEST[size - 1]:
            wider = self._solve([2 * share] * size)
            if wider is None and share > first:
                break
            if wider is None or self._agree(coarse, wider):
                return share, coarse
            share, coarse = 2 * share, wider
        if share > first and self._stays_within(coarse, first):  # a flat value differs by noise
            return first, coarse
        raise SolverError(_TOO_FAR)

    def _stays_within(self, coarse: _Coarse, share: float) -> bool:
        """Whether its optimal paths from the shared nodes keep within these narrower margins."""
        function, shares = coarse.function, [share] * len(self._grid.axes)
        spare = np.subtract(
            function.solved_grid.shape, self._grid.widened(_cells(self._grid, shares)).shape
        )
        start, points = self._equation.t_span[0], self._grid.points
        return bool(function.stays_inside(start, points, margin=spare.max() / 2).all())

    def _solve(self, shares: list[float]) -> _Coarse | None:
        """None if there is no solution."""
        cells = _cells(self._grid, shares)
        equation = replace(self._equation, grid=self._grid.widened(cells))
        try:
            marcher = Marcher(equation, SCHEMES["weno5"], self._dtype, self._threads)
            history = History(equation, marcher, self._grid, _CFL, self._max_steps)
        except (SolverError, ValueError):  # it is not finite there, not convex or too fast
            return None
        if not any(cells):
            self._max_steps = min(self._max_steps, _MORE_STEPS * len(history.times))
        start, end = equation.t_span
        shared = self._grid.place_in(equation.grid)
        values = np.array([history.at(s)[shared] for s in (start, (start + end) / 2)])
        return _Coarse(ValueFunction(self._grid, equation, history), values)

    def _agree(self, coarse: _Coarse | None, reference: _Coarse) -> bool:
        if coarse is None:
            return False
        return abs(coarse.values - reference.values).max() <= self._tolerance(reference)

    def _tolerance(self, reference: _Coarse) -> float:
        rounding = 100 * np.finfo(self._dtype).eps * abs(reference.values).max()
        return _TOLERANCE * max(map(np.ptp, reference.values)) + rounding
