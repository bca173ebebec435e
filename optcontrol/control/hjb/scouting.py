"""Looking for cheap places that lie too far past the grid for any coarse solve to cover.

The costs are sampled in ever wider boxes. Where one falls below all that is nearer, `optimize`
seeks a path to that place. A path that costs less than the value is proof that the value is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np

from optcontrol._core.spans import Free
from optcontrol.control.argmin import spread
from optcontrol.control.hjb.equation import Equation
from optcontrol.control.trajectory.path import Outcome, evenly
from optcontrol.systems.ode import as_written

_SHARES = np.array([0, 2, 4, 16, 64])  # of an axis's length, added at each of its ends
_SAMPLES = 2048  # in each box
_ITERATIONS = 300
_ROOM = 1.25  # times as far as a path goes


def shares_for_far_paths(
    equation: Equation, value: Callable[[np.ndarray], np.ndarray], tolerance: float
) -> np.ndarray:
    """The margins, as shares of each axis, that hold the paths found to cost less than `value`."""
    lower, upper = np.array([(x.lower, x.upper) for x in equation.grid.axes]).T
    bounded = np.array([not x.periodic for x in equation.grid.axes])

    def reach(initial: list[float | Free], place: np.ndarray) -> np.ndarray:
        cost, states = _path(equation, initial, np.clip(place, lower, upper), place)
        if not cost < np.inf or cost >= value(np.clip(states[0], lower, upper)) - tolerance:
            return np.zeros(len(lower))
        beyond = np.maximum(lower - states, states - upper).max(0).clip(0)
        return _ROOM * bounded * beyond / (upper - lower)

    shares = np.zeros(len(lower))
    for place in _cheap_places(equation, lower, upper, tolerance):
        starts = [[*np.clip(place, lower, upper)], [*map(Free, lower, upper)]]
        if np.any(found := [reach(start, place) for start in starts]):
            corners = product(*zip(lower, upper, strict=True))
            shares = np.max([shares, *found, *(reach([*x], place) for x in corners)], axis=0)
    return shares


def _cheap_places(
    equation: Equation, lower: np.ndarray, upper: np.ndarray, tolerance: float
) -> Iterator[np.ndarray]:
    """In each box, the state of least terminal or running cost, if that beats the boxes within."""
    (start, end), unit = equation.t_span, _unit_box(1 + len(lower))
    padding_cells = np.outer([not x.periodic for x in equation.grid.axes], _SHARES)[..., None]
    states = lower[:, None, None] + (upper - lower)[:, None, None] * (
        unit[1:, None] * (1 + 2 * padding_cells) - padding_cells
    )
    terminal, running = equation.costs(start + (end - start) * unit[0], states)
    for costs in (terminal, running * (end - start)):
        costs = np.nan_to_num(costs, nan=np.inf, posinf=np.inf, neginf=np.inf)
        least = np.minimum.accumulate(costs.min(1))
        for box in 1 + np.flatnonzero(least[1:] < least[:-1] - tolerance):
            yield states[:, box, costs[box].argmin()]


@cache
def _unit_box(size: int) -> np.ndarray:
    return spread(np.zeros(size), np.ones(size), _SAMPLES).T


def _path(
    equation: Equation, initial: list[float | Free], near: np.ndarray, place: np.ndarray
) -> tuple[float, np.ndarray]:
    """The cost and the states (k, n) of a local minimum, from a guess that goes to the place."""
    from optcontrol.control.trajectory.optimize import optimize

    problem = equation.problem
    with suppress(ValueError):  # the problem is not finite on the way
        best = optimize(
            problem,
            params={as_written(x): value for x, value in equation.values.items()},
            initial=initial,
            t_span=equation.t_span,
            guess={x: [a, b, b] for x, a, b in zip(problem.states, near, place, strict=True)},
            transcription="collocation",
            rtol=1e-3,
            max_iterations=_ITERATIONS,
            on_failure="status",
        )
        if best.status in (Outcome.OPTIMAL, Outcome.UNBOUNDED):
            return best.cost, best.state(evenly(best.path, 100))
    return np.inf, near[None]
