"""Checks of a path against the problem as stated, whichever method found it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.argmin import spread
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.graph.from_sympy import to_program
from optcontrol.systems.ode import as_written

_TRIALS_PER_CONTROL = 8
_ROUNDING = 1e-12


class Pointwise(NamedTuple):
    """Arrays with a last axis for the points that were checked."""

    violations: np.ndarray
    """Of the bounds of each state and control, then of each path constraint; below 0 if slack."""
    savings: np.ndarray
    """ℋ(u) less ℋ at each trial control, or zero where that control is not admissible."""


class _Checks:
    def __init__(self, problem: ControlProblem) -> None:
        pontryagin, data = problem.pontryagin(), (problem.time, *problem.parameters)
        path = (*map(sp.Abs, problem.path_equalities), *problem.path_inequalities)
        along = (*problem.states, *problem.controls, *pontryagin.costates, *data)
        program = to_program([pontryagin.control_hamiltonian, *path], along)
        self.along = NativeFunction(program, len(along))
        self.on_controls = [1 + k for k, c in enumerate(path) if c.has(*problem.controls)]
        self.of_state = np.array([not c.has(*problem.controls) for c in (*problem.bounds, *path)])
        final = (*map(sp.Abs, problem.final_equalities), *problem.final_inequalities)
        at_end = (*problem.states, *data)
        program = to_program([problem.terminal_cost, *final], at_end)
        self.at_end = NativeFunction(program, len(at_end), lanes=1)
        self._trials: tuple[bytes, np.ndarray] = b"", np.empty(0)

    def trials(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        key, points = self._trials
        if key != lower.tobytes() + upper.tobytes():
            points = spread(lower, upper, _TRIALS_PER_CONTROL * len(lower)).T
            self._trials = lower.tobytes() + upper.tobytes(), points
        return points


def check_points(
    instance: Instance, t: np.ndarray, points: np.ndarray, trials: Sequence[np.ndarray] = ()
) -> Pointwise:
    """Test the constraints and the minimum condition at points (y, u, p).

    The trial controls are the given ones, and then others that are spread over the bounds.
    """
    checks, n = instance.derived(_Checks), len(instance.problem.states)
    lower, upper = instance.lower, instance.upper
    everywhere, own = checks.trials(lower[n:], upper[n:]), 1 + len(trials)
    columns = instance.columns(t, points)[:, None].repeat(own + everywhere.shape[1], axis=1)
    controls = columns[n : len(lower)]
    controls[:, own:] = everywhere[..., None]
    for k, trial in enumerate(trials, 1):
        controls[:, k] = trial
    results = checks.along(columns)
    savings = np.fmax(results[0, 0] - results[0, 1:], 0)
    for row in checks.on_controls:
        savings[results[row, 1:] > np.maximum(results[row, 0], 0)] = 0
    bounded = points[: len(lower)]
    outside = np.maximum(lower[:, None] - bounded, bounded - upper[:, None])
    return Pointwise(np.concatenate([outside, results[1:, 0]]), savings)


def hamiltonians(
    instance: Instance, t: np.ndarray, points: np.ndarray, controls: np.ndarray
) -> np.ndarray:
    """ℋ at points (y, u, p) with other controls (m, …, points); ∞ where those are barred."""
    checks, n = instance.derived(_Checks), len(instance.problem.states)
    own = instance.columns(t, points)
    columns = own[:, None].repeat(controls[0].size // len(t), axis=1)
    columns[n : len(instance.lower)] = controls.reshape(len(controls), -1, len(t))
    results = checks.along(columns)
    barred = np.isnan(results[0])
    if rows := checks.on_controls:
        barred |= (results[rows] > np.maximum(checks.along(own)[rows, None], 0) + _ROUNDING).any(0)
    return np.where(barred, np.inf, results[0]).reshape(controls.shape[1:])


def check_ends(
    instance: Instance, first: np.ndarray, end: float, last: np.ndarray
) -> tuple[float, np.ndarray]:
    """The terminal cost, and the miss of each initial value and then of each final constraint."""
    results = instance.derived(_Checks).at_end(instance.columns(end, last))
    least, greatest = instance.initial
    misses = np.concatenate([np.maximum(least - first, first - greatest), results[1:]])
    return float(results[0]), np.maximum(misses, 0)


def peaks(samples: np.ndarray) -> np.ndarray:
    """The maximum along the last axis, allowing for a parabola's top between even samples."""
    left, middle, right = samples[..., :-2], samples[..., 1:-1], samples[..., 2:]
    with np.errstate(all="ignore"):
        slope, bend = (right - left) / 2, 2 * middle - left - right
        near = 2 * abs(slope) <= bend
        near[..., 0] |= (slope[..., 0] < 0) & (-slope[..., 0] < bend[..., 0])
        near[..., -1] |= (slope[..., -1] > 0) & (slope[..., -1] < bend[..., -1])
        tops = np.where(near, middle + slope**2 / (2 * bend), -np.inf)
    return np.fmax(np.fmax.reduce(samples, -1), np.fmax.reduce(tops, -1))


def of_state_alone(instance: Instance) -> np.ndarray:
    """Which rows of `Pointwise.violations` no control enters."""
    return instance.derived(_Checks).of_state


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
