"""Which well of the Hamiltonian the control is in at each time.

The nonlinear program finds the best times for the leaps of an itinerary (Maurer, Büskens, Kim and
Kaya, Optimal Control Applications and Methods 26, 2005). A visit that it squeezes to nothing is
struck out, and one is added where another well is deeper.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol.control.trajectory.collocation.polynomials import NODES, WEIGHTS, Polynomials
from optcontrol.control.trajectory.collocation.wells import Rivals, Wells

_CELLS = 16  # in each interval, when other wells are looked for
_BRIEF = 1e-4  # of the span
_SHARE = 0.25  # of the time for which a well is the deeper, that a new visit to it takes
_MOST_VISITS = 8


def chatters(leaps: list[int]) -> bool:
    """From the number of leaps each time that a deeper well was found: whether they multiply."""
    growing = [4 <= before <= after / 1.5 for before, after in pairwise(leaps[-3:])]
    return growing == [True, True] or len(leaps) > _MOST_VISITS


@dataclass(frozen=True, eq=False)
class Itinerary:
    """A path whose control is constant on each of many cells, and so never between two wells."""

    path: Polynomials
    wells: Wells
    borders: np.ndarray
    times: np.ndarray
    points: np.ndarray
    """Rows (y, u, p) at the `times`, one in each cell."""

    @classmethod
    def of(cls, path: Polynomials, wells: Wells, fine: bool = False) -> Itinerary:
        """With a cell for each node, or if `fine`, more, which need a smooth path."""
        fractions, widths = NODES, WEIGHTS
        if fine:
            fractions, widths = (np.arange(_CELLS) + 0.5) / _CELLS, np.full(_CELLS, 1 / _CELLS)
        edges = path.edges
        borders = np.append(times_within(edges, np.cumsum(widths) - widths), edges[-1])
        times = times_within(edges, fractions).ravel() - 16 * np.spacing(abs(edges).max())
        return cls(path, wells, borders, times, path.at(fractions).reshape(-1, len(times)))

    @property
    def edges(self) -> np.ndarray:
        return self.path.edges

    @property
    def multipliers(self) -> np.ndarray:
        return self.path.multipliers

    @property
    def _controls(self) -> slice:
        n = len(self.wells.instance.problem.states)
        return slice(n, -n)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        rows = self.path(times)
        rows[self._controls] = self.points[
            self._controls, np.searchsorted(self.borders[1:-1], times)
        ]
        return rows

    def leaps(self) -> np.ndarray:
        """Their times, but for those at which the problem itself jumps."""
        following = self.points[self._controls, 1:]
        times = self.borders[1:-1][
            self.wells.parted(self.times[:-1], self.points[:, :-1], following)
        ]
        distances = abs(times[:, None] - self._set_times()).min(1)
        return times[distances > 1e-8 * np.ptp(self.edges)]

    def _set_times(self) -> np.ndarray:
        jumps = self.wells.instance.breakpoints(self.edges[-1], interpolated=False)
        return np.append(self.edges[[0, -1]], jumps)

    def rivals(self) -> Rivals:
        return self.wells.rivals(self.times, self.points)

    def pruned(self, leaps: np.ndarray, held: np.ndarray) -> Itinerary:
        """Without the brief visits that the leaps in `held` would have made briefer still."""
        marks, points = np.union1d(leaps, self._set_times()), self.points.copy()
        for k in np.flatnonzero(np.diff(marks) < _BRIEF * np.ptp(self.edges)):
            first, last = np.searchsorted(self.times, marks[k : k + 2])
            if (ends := np.isin(marks[k : k + 2], held)).any():
                beyond = first - 1 if ends[0] else last
                points[self._controls, first:last] = points[self._controls, beyond, None]
        return replace(self, points=points)

    def visiting(self, rivals: Rivals, whole: bool) -> Itinerary:
        """With a short visit in each stretch where another well is deeper, where it saves most.

        To take the `whole` stretch tends to overshoot, since the costate answers to the change.
        """
        points, widths = self.points.copy(), np.diff(self.borders)
        deeper = rivals.savings > 1e-3 * rivals.savings.max()
        for first, last in np.flatnonzero(np.diff(deeper, prepend=0, append=0)).reshape(-1, 2):
            peak = first + rivals.savings[first:last].argmax()
            distances = abs(self.times[first:last] - self.times[peak])
            reach = np.inf if whole else _SHARE * widths[first:last].sum() / 2
            cells = first + np.flatnonzero(distances <= reach)
            points[self._controls, cells] = rivals.controls[:, cells]
        return replace(self, points=points)
