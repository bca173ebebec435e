"""The adjoint's atol, which follows the loss, so that the scale of that does not matter.

The size of a loss L is the largest |y ∂L/∂y| among its outputs. An error in λ changes it by about
δλ · y, and one in μ by δμ · p, where no parameter is taken to be smaller than 1.
"""

from __future__ import annotations

import numpy as np

from optcontrol.adjoint.compiled.stops import Impulses
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.systems.layout import FLOAT64

_ABSOLUTE = 0.01  # atol over rtol, as in a solve's defaults, for a state whose size is 1
_ROUNDING = 50 * FLOAT64.epsilon


class Tolerance:
    def __init__(
        self, problem: Problem, compiled: Compiled, columns: tuple[int, ...], impulses: Impulses
    ) -> None:
        self._settings, self._given = problem.settings, problem.options.atol is not None
        self._share, rows = _ABSOLUTE * problem.settings.rtol, problem.model.layout.rows
        weights, sizes = abs(impulses.vectors), abs(impulses.states)
        # An output near zero may be the difference of larger states, and is then mostly rounding.
        noise = np.minimum(_ROUNDING * sizes.max(1, keepdims=True), problem.settings.atol)
        sizes = np.maximum(sizes, noise / self._share)
        self.steepest, self._loss = np.zeros((2, rows))
        """For each row, the largest |∂L/∂y|, and the size of the loss."""
        np.maximum.at(self.steepest, impulses.rows, weights.max(1))
        np.maximum.at(self._loss, impulses.rows, (weights * sizes).max(1))
        values = [*map(compiled.parameters.__getitem__, columns)]
        if by_row := not {float}.issuperset(map(type, values)):
            values = [*np.broadcast_arrays(self._loss, *values)[1:]]
        self._magnitudes = (
            np.maximum(abs(np.array(values)), 1.0).reshape(-1, rows if by_row else 1).T
        )

    def absolute(self, rows: np.ndarray, peaks: np.ndarray, states: int) -> np.ndarray:
        """(rows, states), for λ, μ and the rest. `peaks` are the largest |y| on the way."""
        steepest, loss = self.steepest[rows, None], self._loss[rows, None]
        loss = np.maximum(loss, FLOAT64.epsilon * steepest * peaks.max(1, keepdims=True))
        loss, share = np.where(loss > 0, loss, steepest), self._share
        if self._given:  # as loose as that is for the state
            own = (self._settings.atol / peaks).min(1, keepdims=True)
            share = np.minimum(np.maximum(own, share), self._settings.rtol)
        magnitudes = self._magnitudes[rows] if len(self._magnitudes) > 1 else self._magnitudes
        size, scales = peaks.shape[1], np.ones((len(rows), states))
        scales[:, :size] = np.maximum(peaks, loss / steepest)
        scales[:, size : size + magnitudes.shape[1]] = magnitudes
        atol: np.ndarray = np.maximum(share * loss / scales, FLOAT64.tiny)
        return atol
