"""How the edges of a mesh move with the times that are unknown."""

from __future__ import annotations

import numpy as np

from optcontrol.control.trajectory.instance import Instance

NO_LEAPS = np.empty(0)
_REACH = 0.95  # of the way to a fixed edge, which is as far as a leap may go on one mesh


def fixed_edges(instance: Instance, leaps: np.ndarray, start: float, end: float) -> np.ndarray:
    """(2, leaps): the times that stay put on each side of a leap.

    Each is the next time that the problem sets, or half way to the next one that is unknown.
    """
    marks = np.unique([start, *instance.breakpoints(end, interpolated=False), *leaps, end])
    beside = marks[np.searchsorted(marks, leaps) + np.array([[-1], [1]])]
    unknown = np.isin(beside, leaps) | (instance.free_time & (beside == end))
    return np.where(unknown, (beside + leaps) / 2, beside)


class FreeTimes:
    """The final time, and then the time of each leap of the control from one well to another.

    The edges after `pivot` move with the final time, and those between a leap's fixed edges with
    that leap. So each interval depends on one time T, its `owner`, and has edges a + bT.
    """

    def __init__(
        self, instance: Instance, edges: np.ndarray, pivot: float, leaps: np.ndarray
    ) -> None:
        start, end = edges[0], edges[-1]
        self.times, self.sizes = np.append(end, leaps), np.full(1 + len(leaps), end - start)
        self.bounds = np.empty((2, len(self.times)))
        self.bounds[:, 0] = max(instance.end[0], pivot + 1e-6 * (end - pivot)), instance.end[1]
        self.owner = np.zeros(len(edges) - 1, int)
        self.stretch = np.maximum(edges - pivot, 0) / (end - pivot) * instance.free_time
        self.fixed_edges = NO_LEAPS
        if len(leaps):
            self.fixed_edges = around = fixed_edges(instance, leaps, start, end)
            self.bounds[:, 1:] = leaps + _REACH * (around - leaps)
            self.sizes[1:] = around[1] - around[0]
            middles = (edges[:-1] + edges[1:]) / 2
            for k, (before, leap, after) in enumerate(
                zip(around[0], leaps, around[1], strict=True)
            ):
                self.stretch += np.interp(edges, [before, leap, after], [0, 1, 0])
                self.owner[(before < middles) & (middles < after)] = k + 1
        self._of_edge = np.append(0, self.owner)
        self.anchor = edges - self.stretch * self.times[self._of_edge]

    def edges(self, times: np.ndarray) -> np.ndarray:
        return self.anchor + self.stretch * times[self._of_edge]

    def held(self, leaps: np.ndarray) -> np.ndarray:
        """Which of the leaps have gone as far as they may."""
        room = abs(leaps - self.bounds[:, 1:]) / abs(self.times[1:] - self.bounds[:, 1:])
        return room.min(0) < 0.05
