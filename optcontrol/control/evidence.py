"""Checks of a path against the problem as stated, whichever method found it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.instance import Instance
from optcontrol.control.problem import ControlProblem, as_written
from optcontrol.control.search import spread

_TRIALS_PER_CONTROL = 6


class Pointwise(NamedTuple):
    """Arrays with a last axis for the points that were checked."""

    violations: np.ndarray
    """Of the bounds of each state and control, then of each path constraint; below 0 if slack."""
    gap: np.ndarray
    """ℋ(u) less the least ℋ among trial controls that are admissible."""
    local_gap: np.ndarray
    """The same, among the controls of the two neighbouring points alone."""


class _Checks:
    def __init__(self, problem: ControlProblem) -> None:
        pontryagin, data = problem.pontryagin(), (problem.time, *problem.parameters)
        path = (*map(sp.Abs, problem.path_equalities), *problem.path_inequalities)
        self.along = NativeFunction(
            [pontryagin.control_hamiltonian, *path],
            (*problem.states, *problem.controls, *pontryagin.costates, *data),
        )
        self.on_controls = [1 + k for k, c in enumerate(path) if c.has(*problem.controls)]
        final = (*map(sp.Abs, problem.final_equalities), *problem.final_inequalities)
        self.at_end = NativeFunction([problem.terminal_cost, *final], (*problem.states, *data), 1)
        self._trials: tuple[bytes, np.ndarray] = b"", np.empty(0)

    def trials(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        key, points = self._trials
        if key != lower.tobytes() + upper.tobytes():
            points = spread(lower, upper, _TRIALS_PER_CONTROL * len(lower)).T
            points = np.column_stack([points, *(x for x in (lower, upper) if np.isfinite(x).all())])
            self._trials = lower.tobytes() + upper.tobytes(), points
        return points


def check_points(instance: Instance, t: np.ndarray, points: np.ndarray) -> Pointwise:
    """Test the constraints and the minimum condition at points (y, u, p), in order of time."""
    checks, n = instance.derived(_Checks), len(instance.problem.states)
    lower, upper = instance.lower, instance.upper
    controls, u = slice(n, len(lower)), points[n : len(lower)]
    trials = checks.trials(lower[n:], upper[n:])
    columns = np.repeat(instance.columns(t, points)[:, None], 3 + trials.shape[1], axis=1)
    columns[controls, 1, 1:], columns[controls, 2, :-1] = u[:, :-1], u[:, 1:]
    columns[controls, 3:] = trials[..., None]
    results = checks.along(columns)
    savings = results[0, 0] - results[0]
    for row in checks.on_controls:
        savings[results[row] > np.maximum(results[row, 0], 0)] = 0
    bounded = points[: len(lower)]
    outside = np.maximum(lower[:, None] - bounded, bounded - upper[:, None])
    violations = np.concatenate([outside, results[1:, 0]])
    return Pointwise(violations, np.fmax.reduce(savings), np.fmax.reduce(savings[:3]))


def check_ends(
    instance: Instance, first: np.ndarray, end: float, last: np.ndarray
) -> tuple[float, np.ndarray]:
    """The terminal cost, and the miss of each initial value and then of each final constraint."""
    results = instance.derived(_Checks).at_end(instance.columns(end, last))
    least, greatest = instance.initial
    misses = np.concatenate([np.maximum(least - first, first - greatest), results[1:]])
    return float(results[0]), np.maximum(misses, 0)


def path_names(problem: ControlProblem) -> list[str]:
    """In the order of `Pointwise.violations`."""
    return [
        *(f"the bounds of {x}" for x in problem.bounds),
        *(f"the constraint {as_written(c)} = 0" for c in problem.path_equalities),
        *(f"the constraint {as_written(c)} ≤ 0" for c in problem.path_inequalities),
    ]


def end_names(problem: ControlProblem) -> list[str]:
    """In the order of the misses of `check_ends`."""
    return [
        *(f"the initial value of {x}" for x in problem.states),
        *(f"the final condition {as_written(c)} = 0" for c in problem.final_equalities),
        *(f"the final condition {as_written(c)} ≤ 0" for c in problem.final_inequalities),
    ]
