"""What `solve_hjb` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.ndimage import distance_transform_edt

from optcontrol._core.arrays import as_float
from optcontrol._core.spans import within_span
from optcontrol._core.types import ArrayLike, Floats, Key, StateLike
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.hjb.grid import Grid
from optcontrol.control.hjb.marching.history import History
from optcontrol.control.hjb.marching.steady import SteadyState
from optcontrol.control.hjb.minimax import Minimax
from optcontrol.control.hjb.sets import HAIR
from optcontrol.control.policies import closed_loop, times_and_states
from optcontrol.control.problem import ControlProblem
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    import sympy as sp
    from matplotlib.axes import Axes


_LEVEL, _VALUE = 0, -1
_PATH_STEPS = 256  # the fewest that follow a path, if the march took as many
_CLEARANCE = 0.75  # cells from the set's boundary, within which the policy steers away from it


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """V(s, y), the least cost from the state y at the time s, or a set's level-set function.

    `meaning` says which. Each method takes states (…, n) or a dict by state, and times that
    broadcast against (…). Between nodes it is cubic, and outside the grid or the span it raises
    `ValueError`. Only a dozen checkpoints are stored, and a time between them is computed again
    when it is first asked for.

    >>> x, u = sp.symbols("x u")
    >>> walk = oc.ControlProblem({x: u}, [u], 1, bounds={u: (-1, 1)}, t_span=(0, np.inf))
    >>> least_time = oc.solve_hjb(walk, {x: (-2, 2, 41)}, target=x >= 1)
    >>> least_time.policy(0, [-0.5]).round(3)
    array([1.])
    """

    grid: Grid
    """Its `axes`, its `shape` and its `points`."""
    _equation: Equation = field(repr=False)
    _history: History | SteadyState = field(repr=False)

    @property
    def t_span(self) -> tuple[float, float]:
        start, end = self._equation.t_span
        return start, np.inf if self._equation.infinite else end

    @property
    def problem(self) -> ControlProblem:
        return self._equation.game.given

    @property
    def meaning(self) -> str:
        """What its values are, in words."""
        game = self._equation.game
        goals = {"target": "reach the target", "avoid": "keep out of avoid"}
        goal = " and ".join(goals[name] for name in game.sets)
        against = ", against the worst disturbance" * bool(game.disturbances)
        if not game.has_cost:
            return f"at most 0 where the control can {goal}{against}"
        cost = "the least " + "discounted " * bool(self._equation.discount) + "cost"
        return f"{cost} to {goal}{against}; inf where it cannot" if goal else cost + against

    @property
    def solved_grid(self) -> Grid:
        """`grid` with the margins that its paths needed, and the nodes that its terms did."""
        return self._equation.grid

    @property
    def t(self) -> np.ndarray:
        """The ends of the steps, increasing. On an infinite horizon, those it took to settle."""
        times = self._history.times[::-1]
        return times + (self.t_span[0] - times[0])

    def __call__(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        s, y = self._checked(s, y)
        if not self._equation.game.has_cost:
            return self._level(s, y)[..., 0][()]
        return self._cost(s, y)[..., 0][()]

    def gradient(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """∇V (…, n), which along an optimal path is the costate. It is NaN where V is infinite."""
        quantity = self._cost if self._equation.game.has_cost else self._level
        return quantity(*self._checked(s, y))[..., 1:]

    def level(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The level-set function, which is at most 0 where the value is finite."""
        return self._level(*self._checked(s, y))[..., 0][()]

    def contains(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """Whether the control can reach the target from there in time, and keep out of `avoid`."""
        return self.level(s, y) <= 0

    def volume(self, s: float | None = None) -> float:
        """Of the states on the grid that it `contains`, by default at the first time."""
        self._require_sets()
        level = self._history.at(self._time(s))[_LEVEL]
        return self.grid.volume_below_zero(level[self._place])

    def policy(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The best controls (…, m). Outside the set, they are those that come nearest to it."""
        return self._choices(*self._checked(s, y))[..., : len(self.problem.controls)]

    def disturbance(self, s: ArrayLike, y: StateLike) -> np.ndarray:
        """The worst disturbances (…, k) against the policy, in the order they were given."""
        return self._choices(*self._checked(s, y))[..., len(self.problem.controls) :]

    def on_grid(self, s: float | None = None) -> np.ndarray:
        """The value at every node, by default at the first time."""
        equation, fields = self._equation, self._history.at(self._time(s))
        value = fields[_VALUE]
        if equation.has_level and equation.game.has_cost:
            value = value if equation.has_value else self._cost_of_time(self._arrivals)
            value = np.where(fields[_LEVEL] <= 0, value, np.inf)
        return value[self._place]

    def feedback(self) -> dict[sp.Expr, float | Signal | Feedback]:
        """The `params` with which `solve` runs `problem.system` under the policy.

        Each disturbance is the worst one, unless its entry is replaced. Past the edges of
        `solved_grid`, the gradient is that at the nearest edge.
        """
        equation = self._equation
        return closed_loop(equation.problem, self.problem.system, equation.values, self._feedback)

    def stays_inside(self, s: float, y: StateLike, margin: float = 2) -> np.ndarray:
        """Whether the optimal path from each state never heads for an edge within `margin` cells.

        The edges are those of `solved_grid`. If it does, the value rests on extrapolation.
        """
        _, states = self._checked(s := as_float(s, "s"), y)
        equation, target = self._equation, self._equation.sets.target
        later = self.t[self.t > s] if self.t_span[1] < np.inf else self.t[1:] + (s - self.t[0])
        times, grid, k = np.append(s, later), self.solved_grid, 0
        longest = 1 + equation.autonomous * len(times) // _PATH_STEPS
        points = states.reshape(-1, states.shape[-1]).copy()
        inside, going = np.ones((2, len(points)), bool)
        while k < len(later):
            t = times[k]
            if target:
                going &= evaluate(target, equation.known(t, points.T))[:, 0] > 0
            if not len(before := points[going]):
                break
            rates = equation.rates(t, before, self._choices(np.full(len(before), t), before))
            # A step spans several of the march's, if the paths move under half a cell in them.
            ahead = times[k + 1 : k + 1 + longest] - t
            k += max(1, int((ahead * (abs(rates) / grid.spacings).sum(1).max() <= 0.5).sum()))
            points[going] = after = before + (times[k] - t) * rates
            inside[going] = ~grid.approached(before, after, margin)
            going &= inside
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

        The target, the set to avoid and the boundary of what it `contains` are outlined.
        `s` is the time, by default the first. `at` holds states at given values, and any states
        past the first two that it leaves are held at the middle of their axes.
        """
        from optcontrol.control.hjb.plotting import Slice

        return Slice(self, self._time(s), at).plot(quantity, self._outlines, ax)

    def plot_set(
        self,
        *,
        s: float | None = None,
        at: Mapping[Key, float] | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Shade the states that it `contains`, in the slice that `plot` would draw."""
        from optcontrol.control.hjb.plotting import Slice

        self._require_sets()
        return Slice(self, self._time(s), at).plot_set(self._outlines, ax)

    def __repr__(self) -> str:
        shape = " × ".join(map(str, self.grid.shape))
        return f"<ValueFunction on {shape} nodes, in {len(self.t) - 1} steps: {self.meaning}>"

    @property
    def _place(self) -> tuple[slice, ...]:
        return self.grid.place_in(self.solved_grid)

    def _time(self, s: float | None) -> float:
        return float(within_span(self.t_span[0] if s is None else as_float(s, "s"), *self.t_span))

    def _checked(self, s: ArrayLike, y: StateLike) -> tuple[np.ndarray, np.ndarray]:
        s, y = times_and_states(s, y, self.t_span, len(self.grid.axes), self.problem)
        self.grid.require(y.reshape(-1, y.shape[-1]))
        return s, y

    def _require_sets(self) -> None:
        if not self._equation.has_level:
            raise ValueError("There is no set. Give solve_hjb a target=, an avoid= or both.")

    def _known(self, s: ArrayLike, y: np.ndarray) -> list[Floats]:
        return self._equation.known(np.asarray(s), np.moveaxis(y, -1, 0))

    def _outlines(self, s: float, y: np.ndarray) -> dict[str, np.ndarray]:
        """By name, what is at most 0 in each set."""
        sets, known = self._equation.sets, self._known(s, y)
        given = ("target", sets.target, 1), ("avoid", sets.avoid, -1)
        levels = {name: sign * evaluate(x, known)[..., 0] for name, x, sign in given if x}
        return levels and {"set": self.level(s, y)} | levels

    def _level(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        """W and its gradient (…, 1 + n)."""
        self._require_sets()
        level = self._interpolate(s, y, _LEVEL)
        level[..., 0] = self._equation.sets.imposed(level[..., 0], self._known(s, y))
        return level

    def _cost(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        """V and its gradient (…, 1 + n)."""
        equation, value = self._equation, self._guide(s, y)
        if not equation.has_value:
            rate = float(self.problem.running_cost) * np.exp(-equation.discount * value[..., :1])
            value[..., 0], value[..., 1:] = self._cost_of_time(value[..., 0]), rate * value[..., 1:]
        if target := equation.sets.target:
            arrived = evaluate(target, known := self._known(s, y))[..., 0] <= 0
            final = evaluate(equation.hamiltonian.terminal, known)[..., 0]
            value[..., 0] = np.where(arrived, final, value[..., 0])
        if equation.has_level:
            value[self._level(s, y)[..., 0] > 0] = np.inf, *[np.nan] * y.shape[-1]
        return value

    def _cost_of_time(self, times: np.ndarray) -> np.ndarray:
        return float(self.problem.running_cost) * np.asarray(self._equation.duration(times))

    def _guide(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        """What the policy lowers inside the set: the cost, or else the time to the target."""
        if self._equation.has_value:
            return self._interpolate(s, y, _VALUE)
        points = y.reshape(-1, y.shape[-1])
        return self.solved_grid.interpolate(self._arrivals, points, True).reshape(*s.shape, -1)

    @cached_property
    def _arrivals(self) -> np.ndarray:
        """For interpolation, a node that never arrives takes the time of the nearest that does."""
        times = self._history.arrivals
        assert times is not None
        if (never := np.isinf(times)).all() or not never.any():
            return np.nan_to_num(times, posinf=0)
        return times[tuple(distance_transform_edt(never, None, False, True))]

    def _feedback(self, s: ArrayLike, y: np.ndarray) -> np.ndarray:
        return self._choices(*times_and_states(s, y, self.t_span, y.shape[-1], None))

    def _choices(self, s: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The controls, and then the disturbances."""
        equation, grid, known = self._equation, self.solved_grid, self._known(s, y)
        cost, level = equation.hamiltonian.cost, equation.hamiltonian.level

        def best(minimax: Minimax, field: np.ndarray) -> np.ndarray:
            return evaluate(minimax.choices, [*known, *np.moveaxis(field, -1, 0)[1:]])

        if level is None:
            return best(cost, self._guide(s, grid.nearest(y)))
        cell = grid.spacings
        y = grid.nearest(y + cell * HAIR[: len(cell)])
        field = self._interpolate(s, y, _LEVEL)
        if not (equation.has_value or equation.has_arrivals):
            return best(level, field)
        clearance = _CLEARANCE * np.linalg.norm(field[..., 1:] * cell, axis=-1, keepdims=True)
        inside = best(cost if equation.has_value else level, self._guide(s, y))
        return np.where(field[..., :1] > -clearance, best(level, field), inside)

    def _interpolate(self, s: np.ndarray, y: np.ndarray, field: int) -> np.ndarray:
        """Each step that is needed is visited once, in the order of the march."""
        points = y.reshape(-1, y.shape[-1])
        steps, weights = self._history.weights(s.ravel())
        rows, columns = np.nonzero(weights)
        order = np.argsort(steps[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        needed, starts = np.unique(steps[rows, columns], return_index=True)
        limited = self._equation.hamiltonian.switches or self._equation.has_level
        result = np.zeros((len(points), 1 + y.shape[-1]))
        for k, first, last in zip(needed.tolist(), starts, [*starts[1:], None], strict=False):
            own = rows[first:last]
            values = self.solved_grid.interpolate(self._history[k][field], points[own], limited)
            result[own] += weights[own, columns[first:last], None] * values
        return result.reshape(*s.shape, 1 + y.shape[-1])
