"""The sizes by which a nonlinear program is scaled, and against which its errors are measured."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path, evenly, magnitudes
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.program import Program


class Scales(NamedTuple):
    variables: np.ndarray
    """The size of each state and control."""
    floor: np.ndarray
    """Below this, a variable is taken to be zero but for noise."""
    cost: float = 0.0
    """Zero if it is yet to be judged from the derivatives at the start."""

    @classmethod
    def estimated(cls, instance: Instance, guess: Path) -> Scales:
        """From a guess, the values at both ends, the bounds and the dynamics."""
        n = len(instance.problem.states)
        times = evenly(guess, 8)
        points = guess(times)[:-n]
        if not np.isfinite(points).all():
            raise ValueError("The guess is not finite throughout the span.")
        points[:n, 0] = np.clip(points[:n, 0], *instance.initial)
        points[list(instance.targets), -1] = list(instance.targets.values())
        points[abs(points) < 1e-9 * abs(points).max()] = 0
        sizes, half = magnitudes(points), (instance.upper - instance.lower) / 2
        unknown = ~points.any(1) & (half > 0)
        unknown[list(instance.turns)] = False
        if unknown.any():
            needed = np.maximum(sizes, _needed(instance, times, points, unknown, sizes))
            sizes = np.where(unknown, np.minimum(needed, half), sizes)
        return cls(sizes, 1e-3 * sizes)


def with_finite_bounds(instance: Instance, guess: Path) -> Instance:
    """With every variable bounded by a few times its size, so that no iterate can run away."""
    reach = 4 * Scales.estimated(instance, guess).variables
    lower, upper = (np.clip(x, instance.lower, instance.upper) for x in (-reach, reach))
    return replace(instance, lower=lower, upper=upper)


def _needed(
    instance: Instance,
    times: np.ndarray,
    points: np.ndarray,
    unknown: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """How large each unknown variable must be, to carry a state over its range in the time.

    A state that carries none is as large as the controls can make it, but no larger than another.
    """
    n, count = len(instance.problem.states), len(points)
    places, entries = instance.derived(_jacobian)
    slopes = np.zeros((n, count))
    slopes[places] = abs(entries(instance.columns(times, points))).max(1)
    gains = np.where(slopes > 1e-12, slopes, 0) * (times[-1] - times[0])
    ranges = np.where(unknown, 0, np.ptp(points, axis=1))
    for _ in range(n):
        drives = (gains > 0) & (ranges[:n, None] > 0)
        least = np.divide(ranges[:n, None], gains, np.full_like(gains, np.inf), where=drives).min(0)
        if not (reached := unknown & (ranges == 0) & (least < np.inf)).any():
            break
        ranges[reached] = least[reached]
    idle = np.flatnonzero(unknown[:n] & (ranges[:n] == 0))
    ranges[idle] = np.minimum(gains[idle, n:] @ sizes[n:], sizes[:n].max())
    return ranges


def _jacobian(problem: ControlProblem) -> tuple[tuple[np.ndarray, np.ndarray], NativeFunction]:
    variables = (*problem.states, *problem.controls)
    symbols = (*variables, problem.time, *problem.parameters)
    rows, columns, entries = jacobian(from_sympy(problem.rates, symbols), range(len(variables)))
    return (rows, columns), NativeFunction(Program(entries), len(symbols))
