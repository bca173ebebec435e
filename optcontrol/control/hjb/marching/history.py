"""The march from the final time to the first, and the values at each of its steps.

Only checkpoints are kept. Any other step is computed again from the one before it when asked for,
so that the value is as accurate at every time while the memory does not grow with the steps.
"""

from __future__ import annotations

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from threading import Lock

import numpy as np

from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.marching.marcher import Marcher
from optcontrol.control.hjb.marching.steps import March

CHECKPOINTS = 12
"""At most. As many recent steps are remembered, or more of a small grid."""
_RECENT_BYTES = 2**27
_CELLS_A_STEP = 4  # so that the steps shrink with the cells, even where nothing moves


class History:
    """The cells of `grid` bound the steps, so that solves which are compared can share them."""

    def __init__(
        self, equation: Equation, marcher: Marcher, grid: Grid, cfl: float, max_steps: int
    ) -> None:
        self._equation, self._marcher = equation, marcher
        self._recent: OrderedDict[int, np.ndarray] = OrderedDict()
        self._lock = Lock()
        with ThreadPoolExecutor(marcher.threads) as pool:
            march = March(equation, marcher, cfl, max_steps, pool)
            self._checkpoints = {0: marcher.values.copy()}
            self._run(march, grid)
        self.times = np.array(march.times)
        """Of each step's end, from the final time back."""
        self.arrivals = march.arrivals
        self._corners = np.searchsorted(-self.times, -equation.breakpoints[::-1])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_recent": OrderedDict(), "_lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=Lock())

    def _run(self, march: March, grid: Grid) -> None:
        equation, (start, t) = self._equation, self._equation.t_span
        longest = (t - start) * min(0.25, _CELLS_A_STEP / max(grid.shape))
        corners = equation.breakpoints
        stops = np.union1d(equation.resolving_times(longest), corners)
        # A piece between breakpoints needs three times to interpolate in.
        single = np.diff(np.searchsorted(stops, corners)) == 1
        stops = np.union1d(stops, (corners[:-1] + corners[1:])[single & (len(corners) > 2)] / 2)

        stride = 1
        for stop in stops[-2::-1].tolist():
            while t > stop:
                t, steps = march.step(longest, stop, start), len(march.times) - 1
                while stride * (CHECKPOINTS - 2) < steps + 1 + march.ahead:
                    stride *= 2
                    self._checkpoints = {
                        k: x for k, x in self._checkpoints.items() if not k % stride
                    }
                if steps % stride == 0 or t == start:
                    march.require_finite(f"By t = {t:g} the value is not finite")
                    self._checkpoints[steps] = self._marcher.values.copy()

    def __getitem__(self, step: int) -> np.ndarray:
        with self._lock:
            if step in self._checkpoints:
                return self._checkpoints[step]
            if step not in self._recent:
                self._replay(step)
            self._recent.move_to_end(step)
            return self._recent[step]

    def _replay(self, step: int) -> None:
        marcher, kept = self._marcher, self._checkpoints | self._recent
        first = max(k for k in kept if k < step)
        marcher.load(kept.pop(first), self.times[first])
        del kept
        capacity = max(CHECKPOINTS, _RECENT_BYTES // marcher.values.nbytes)
        with ThreadPoolExecutor(marcher.threads) as pool:
            for k in range(first + 1, step + 1):
                marcher.attempt(float(self.times[k - 1]), float(self.times[k]), pool)
                marcher.accept()
                if step - k < capacity:
                    if len(self._recent) >= capacity:
                        self._recent.popitem(last=False)
                    self._recent[k] = marcher.values.copy()

    def at(self, time: float) -> np.ndarray:
        """The fields at every node."""
        (steps,), (weights,) = self.weights(np.array([time]))
        pairs = zip(steps.tolist(), weights.tolist(), strict=True)
        return reduce(np.add, (weight * self[k] for k, weight in pairs if weight))

    def weights(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Three steps about each time (k, 3), between the same breakpoints, and their weights."""
        before = np.searchsorted(-self.times[1:-1], -times, side="left")
        piece = np.searchsorted(self._corners[1:-1], before, side="right")
        steps = np.minimum(before, self._corners[piece + 1] - 2)[:, None] + np.arange(3)
        nodes, weights = self.times[steps], np.ones(steps.shape)
        for shift in (1, 2):
            other = np.roll(nodes, shift, axis=1)
            weights *= (times[:, None] - other) / (nodes - other)
        return steps, weights
