"""What `solve_hjb` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from optcontrol._core.arrays import as_float
from optcontrol._core.types import ArrayLike, Key, StateLike
from optcontrol._solve import step
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.history import History
from optcontrol.control.policies import closed_loop, times_and_states
from optcontrol.control.problem import ControlProblem
from optcontrol.systems.ode import as_written
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    import sympy as sp
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """V(s, y), the least cost from the state y at the time s to the end.

    Each method takes states (…, n) or a dict by state, and times that broadcast against (…).
    Between nodes it is cubic, and outside the grid or the span it raises `ValueError`.
    """

    grid: Grid
    """Its `axes`, its `shape` and its `points`."""
    _equation: Equation = field(repr=False)
    _history: History = field(repr=False)

    @property
    def problem(self) -> ControlProblem:
        return self._equation.problem

    @property
    def solved_grid(self) -> Grid:
        """`grid` with the margins that its paths needed, and the nodes that its terms did."""
        return self._equation.grid

    @property
    def t(self) -> np.ndarray:
        """The ends of the steps, increasing."""
        return self._history.times[::-1].copy()

    def __call__(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        return self._interpolate(*self._checked(s, y))[..., 0][()]

    def gradient(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """∇V (…, n), which along an optimal path is the costate."""
        return self._interpolate(*self._checked(s, y))[..., 1:]

    def policy(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The controls (…, m) that minimise the Hamiltonian."""
        return self._policy(*self._checked(s, y))

    def on_grid(self, s: float | None = None) -> np.ndarray:
        """The value at every node, by default at the first time."""
        time, _ = self._checked(
            self.t[0] if s is None else as_float(s, "s"), [x.lower for x in self.grid.axes]
        )
        return self._history.at(float(time))[self.grid.place_in(self.solved_grid)]

    def feedback(self) -> dict[sp.Expr, float | Signal | Feedback]:
        """The `params` with which `solve` runs `problem.system` under the policy."""
        return closed_loop(self.problem, self.problem.system, self._equation.values, self.policy)

    def stays_inside(self, s: float, y: StateLike, margin: float = 2) -> np.ndarray:
        """Whether the optimal path from each state never heads for an edge within `margin` cells.

        The edges are those of `solved_grid`. If it does, the value rests on extrapolation.
        """
        _, states = self._checked(s := as_float(s, "s"), y)
        equation, times = self._equation, [s, *self.t[self.t > s].tolist()]

        def rate(t: float, y: np.ndarray) -> np.ndarray:
            return equation.rates(t, y, self._policy(np.full(len(y), t), y))

        points = states.reshape(-1, states.shape[-1]).copy()
        inside = np.ones(len(points), bool)
        for t, following in pairwise(times):
            if inside.any():
                before = points[inside]
                points[inside] = after = step(rate, t, before, following - t, method="euler")
                inside[inside] = ~self.solved_grid.approached(before, after, margin)
        return inside.reshape(states.shape[:-1])[()]

    def plot(
        self,
        quantity: Key | None = None,
        *,
        s: float | None = None,
        at: Mapping[Key, float] | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the value; for a state, the gradient along it; or for a control, its policy.

        `s` is the time, by default the first. `at` holds states at given values, and any states
        past the first two that it leaves are held at the middle of their axes.
        """
        from optcontrol.control.hjb.plotting import plot_value

        return plot_value(self, quantity, self.t[0] if s is None else s, at, ax)

    def __repr__(self) -> str:
        shape = " × ".join(map(str, self.grid.shape))
        return f"<ValueFunction on {shape} nodes, in {len(self.t) - 1} steps>"

    def _checked(self, s: ArrayLike, y: StateLike) -> tuple[np.ndarray, np.ndarray]:
        s, y = times_and_states(s, y, self._equation.t_span, len(self.grid.axes), self.problem)
        self.grid.require(y.reshape(-1, y.shape[-1]))
        return s, y

    def _policy(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        costate = self._interpolate(s, y)[..., 1:]
        params = {as_written(x): value for x, value in self._equation.values.items()}
        return self.problem.pontryagin().control(s, y, costate, params)

    def _interpolate(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each step that is needed is visited once, in the order of the march."""
        points = y.reshape(-1, y.shape[-1])
        steps, weights = self._history.weights(s.ravel())
        rows, columns = np.nonzero(weights)
        order = np.argsort(steps[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        needed, starts = np.unique(steps[rows, columns], return_index=True)
        limited = self._equation.hamiltonian.switches
        result = np.zeros((len(points), 1 + y.shape[-1]))
        for k, first, last in zip(needed.tolist(), starts, [*starts[1:], None], strict=False):
            own = rows[first:last]
            values = self.solved_grid.interpolate(self._history[k], points[own], limited)
            result[own] += weights[own, columns[first:last], None] * values
        return result.reshape(*s.shape, 1 + y.shape[-1])
