"""The switching structure: the order of the control's local minima and of the switches' modes.

The nonlinear program finds the best switching times for a structure (Maurer, Büskens, Kim and Kaya,
Optimal Control Applications and Methods 26, 2005). A phase that it squeezes to nothing is struck
out, and one is added where another minimum is lower or another mode costs less.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol.control.trajectory.collocation.local_minima import LocalMinima, Rivals
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.switches import Modes, Switches
from optcontrol.control.trajectory.transcription.phase import Transcription
from optcontrol.control.trajectory.transcription.polynomials import (
    NODES,
    WEIGHTS,
    Polynomials,
    cell_borders,
)

_CELLS = 16  # in each interval, when other minima are looked for
_BRIEF = 1e-4  # of the span
_SHARE = 0.25  # of the time for which a minimum is the lower, that a new visit to it takes
_MOST_VISITS = 8


def chatters(jumps: list[int]) -> bool:
    """From the number of jumps each time that a lower minimum was found: whether they multiply."""
    growing = [4 <= before <= after / 1.5 for before, after in pairwise(jumps[-3:])]
    return growing == [True, True] or len(jumps) > _MOST_VISITS


@dataclass(frozen=True, eq=False)
class Structure:
    """A path whose control is constant on each of many cells, and so never between two minima."""

    instance: Instance
    switches: Switches
    path: Polynomials
    minima: LocalMinima | None
    borders: np.ndarray
    times: np.ndarray
    points: np.ndarray
    """Rows (y, u, p) at the `times`, one in each cell."""
    modes: Modes | None

    @classmethod
    def of(
        cls,
        program: Transcription,
        path: Polynomials,
        minima: LocalMinima | None,
        fine: bool = False,
    ) -> Structure:
        """With a cell for each node, or if `fine`, more, which need a smooth path."""
        fractions, widths = NODES, WEIGHTS
        if fine:
            fractions, widths = (np.arange(_CELLS) + 0.5) / _CELLS, np.full(_CELLS, 1 / _CELLS)
        edges = path.edges
        borders = cell_borders(edges, widths)
        times = times_within(edges, fractions).ravel() - 16 * np.spacing(abs(edges).max())
        points = path.at(fractions).reshape(-1, len(times))
        modes = path.modes and path.modes._replace(borders=borders, values=path.modes(times))
        return cls(
            program.instance, program.terms.switches, path, minima, borders, times, points, modes
        )

    @property
    def edges(self) -> np.ndarray:
        return self.path.edges

    @property
    def multipliers(self) -> np.ndarray:
        return self.path.multipliers

    @property
    def _controls(self) -> slice:
        n = len(self.instance.problem.states)
        return slice(n, -n)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        rows = self.path(times)
        rows[self._controls] = self.points[
            self._controls, np.searchsorted(self.borders[1:-1], times)
        ]
        return rows

    def switching_times(self) -> np.ndarray:
        """When the control jumps or the state crosses a surface."""
        times = self.modes.crossings if self.modes else self.times[:0]
        jumps = np.zeros(len(self.times) - 1, bool)
        if self.modes:
            columns = self.instance.columns(self.times, self.points[: self._controls.stop])
            jumps |= self.switches.jumps_between(columns, self.modes(self.times))
        if self.minima:
            following = self.points[self._controls, 1:]
            jumps |= self.minima.parted(self.times[:-1], self.points[:, :-1], following)
        return self.instance.off_breakpoints(
            np.union1d(times, self.borders[1:-1][jumps]), self.edges[-1]
        )

    def without(self, phases: np.ndarray, free: np.ndarray) -> Structure:
        """Each of these phases that is brief goes, as its ends that are `free` times pass over it.

        If both are, and different switches change there, those change in the other order.
        """
        points = self.points.copy()
        modes = self.modes and self.modes._replace(values=self.modes.values.copy())
        for ends in phases[np.diff(phases)[:, 0] < _BRIEF * np.ptp(self.edges)]:
            (first, last), moves = np.searchsorted(self.times, ends), np.isin(ends, free)
            if moves.any():
                before, after = np.where(moves, [first - 1, last], [last, first - 1])
                points[self._controls, first:last] = points[self._controls, before, None]
                if modes:
                    values = modes.values
                    late = modes.of_state & (values[:, first] == values[:, before])
                    values[:, first:last] = np.where(late, values[:, after], values[:, before])[
                        :, None
                    ]
        return replace(self, points=points, modes=modes)

    def visiting(self, rivals: Rivals, whole: bool) -> Structure:
        """With a short visit in each stretch where another minimum is lower, where it saves most.

        To take the `whole` stretch tends to overshoot, since the costate answers to the change.
        """
        points, widths = self.points.copy(), np.diff(self.borders)
        lower = rivals.savings > 1e-3 * rivals.savings.max()
        for first, last in np.flatnonzero(np.diff(lower, prepend=0, append=0)).reshape(-1, 2):
            peak = first + rivals.savings[first:last].argmax()
            distances = abs(self.times[first:last] - self.times[peak])
            reach = np.inf if whole else _SHARE * widths[first:last].sum() / 2
            cells = first + np.flatnonzero(distances <= reach)
            points[self._controls, cells] = rivals.controls[:, cells]
        if (switches := self.switches).of_state.all():
            return replace(self, points=points)
        modes = (self.modes or switches.modes_along(self.instance, self))(self.times)
        beyond = (points + 1e-12 * (points - self.points))[: self._controls.stop]  # if on a surface
        there = switches.modes_at(self.instance.columns(self.times, beyond))
        modes = np.where((points != self.points).any(0) & ~switches.of_state[:, None], there, modes)
        return replace(self, points=points, modes=Modes(self.borders, modes, switches.of_state))
