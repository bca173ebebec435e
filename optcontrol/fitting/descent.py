"""Descending to a local minimum, with scipy's least squares.

MINPACK's Levenberg–Marquardt method goes first, on the logarithm of each unknown whose sign is
fixed. That suits sizes that are decades apart, and its iterations cost next to nothing. It knows no
other bounds, so the trust-region reflective method takes over wherever it stops short.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, leastsq

from optcontrol.fitting.objective import Decomposition, Objective, Point
from optcontrol.fitting.predictions import Effort

_ROUNDS = 4
_MOST_OUTSIDE = 3  # trial points beyond the bounds, after which MINPACK is not the method for it
_SLOW = 0.01  # the share of the cost gained in a step, below which the end may be near
_LEEWAY = 1e4  # on the tolerance, for a descent that the noise of the solves has stopped
_FAILED = 1e100


class Minimum(NamedTuple):
    point: Point
    converged: bool
    at_bound: np.ndarray
    """Which unknowns a bound holds back."""


class _StopError(Exception):
    """Ends scipy's iteration from inside."""


def descend(objective: Objective, start: np.ndarray) -> Minimum | None:
    """None if the residuals or their derivatives cannot be had."""
    point, before = objective.at(start, False, Effort.QUICK), math.inf
    if point.cost == math.inf:
        return None
    methods: list[Callable[[Objective, Point], Point]]
    methods = [_levenberg_marquardt, _trust_region_reflective] * _ROUNDS
    if objective.backend == "numpy":
        methods.insert(0, _with_quick_differences)
    for method in methods:
        point = method(objective, point)
        if point.jacobian is None:
            point = objective.at(point.values)
        if point.cost == math.inf:
            return None
        negligible = _LEEWAY * objective.negligible(point)
        point, held = _onto_bounds(objective, point, negligible)
        stalled = method is _trust_region_reflective and before - point.cost <= negligible
        if stalled or _promised_gain(objective, point, held) <= negligible:
            return Minimum(point, True, held)
        before = point.cost
    return Minimum(point, False, held)


class _Trials:
    """The objective in an optimiser's own coordinates, which all start at 1. It keeps the best.

    `values` gives None for a point beyond the bounds.
    """

    def __init__(
        self,
        objective: Objective,
        start: Point,
        values: Callable[[np.ndarray], np.ndarray | None],
        effort: Effort = Effort.FULL,
    ) -> None:
        self.best, self.origin = start, np.ones(len(start.values))
        self._objective, self._values, self._effort = objective, values, effort
        self._key, self._last = self.origin.tobytes(), start
        self._left, self._outside = 100 + 20 * len(start.values), 0
        tolerance = objective.tolerance if effort is Effort.FULL else 100 * objective.tolerance
        self.tolerances = {"ftol": tolerance, "xtol": tolerance, "gtol": 1e-14}

    def residuals(self, x: np.ndarray) -> np.ndarray:
        self._move(x)
        if self._last.cost < math.inf:
            return self._last.residuals.copy()
        return np.full(self._objective.count, _FAILED)

    def linearized(self, x: np.ndarray) -> Point:
        self._move(x)
        if self._last.jacobian is None:
            self._last = self._objective.at(self._last.values, effort=self._effort)
            self.best = min(self._last, self.best, key=attrgetter("cost"))
        if self._last.cost == math.inf:
            raise _StopError
        return self._last

    def _move(self, x: np.ndarray) -> None:
        if (key := x.tobytes()) == self._key:
            return
        objective, values, before = self._objective, self._values(x), self.best.cost
        self._key, self._left, self._outside = key, self._left - 1, self._outside + (values is None)
        if self._left < 0 or self._outside > _MOST_OUTSIDE:
            raise _StopError
        if values is None:
            self._last = replace(self.best, cost=math.inf)
            return
        self._last = point = objective.at(values, False, self._effort)
        if point.cost < before:
            self.best = point
            # The optimiser would take one more step, only to see that it gains nothing.
            slowing = before - point.cost < _SLOW * before and point.jacobian is not None
            if slowing and _promised_gain(objective, point) <= objective.negligible(point):
                raise _StopError


def _with_quick_differences(objective: Objective, start: Point) -> Point:
    """One solve for each derivative finds the minimum. Only judging it takes careful ones."""
    return replace(_levenberg_marquardt(objective, start, Effort.QUICK), jacobian=None)


def _levenberg_marquardt(objective: Objective, start: Point, effort: Effort = Effort.FULL) -> Point:
    box, first = objective.box, start.values
    if objective.count < len(first):
        return start
    logarithmic, units = box.is_logarithmic(first), box.units(first)
    bounds = list(zip(box.lower.tolist(), box.upper.tolist(), strict=True))

    def values(x: np.ndarray) -> np.ndarray | None:
        moved = np.where(logarithmic, first * np.exp(step := x - 1), first + units * step)
        pairs = zip(moved.tolist(), bounds, strict=True)
        return moved if all(lower <= value <= upper for value, (lower, upper) in pairs) else None

    def jacobian(x: np.ndarray) -> np.ndarray:
        point = trials.linearized(x)
        return point.jacobian * np.where(logarithmic, point.values, units)

    trials = _Trials(objective, start, values, effort)
    options = {"factor": 1.0, "diag": trials.origin, "maxfev": 10**6, **trials.tolerances}
    with suppress(_StopError):
        leastsq(trials.residuals, trials.origin, Dfun=jacobian, **options)
    return trials.best


def _trust_region_reflective(objective: Objective, start: Point) -> Point:
    """An unknown that has sunk to nothing gets a unit in which it can come back."""
    box, first, norm = objective.box, start.values, math.sqrt(start.cost)
    units = np.maximum(abs(first), np.fmin(norm / start.norms, box.scale))
    trials = _Trials(
        objective, start, lambda x: (first + units * (x - 1)).clip(box.lower, box.upper)
    )
    with suppress(_StopError):
        least_squares(
            lambda x: trials.residuals(x) / norm,
            trials.origin,
            lambda x: trials.linearized(x).jacobian * units / norm,
            [1 + (bound - first) / units for bound in (box.lower, box.upper)],
            max_nfev=10**6,
            **trials.tolerances,
        )
    return trials.best


def _onto_bounds(objective: Objective, point: Point, negligible: float) -> tuple[Point, np.ndarray]:
    """Put on its bound each unknown that is pushed toward one, and is as good as there."""
    box, values, jacobian = objective.box, point.values, point.jacobian
    assert jacobian is not None
    bounds = np.where(point.residuals @ jacobian > 0, box.lower, box.upper)
    distances = abs(values - bounds)
    held = distances <= 1e-4 * np.maximum(abs(values), box.scale)
    if not held.any():
        return point, held
    held &= (point.norms * distances) ** 2 <= negligible
    if distances[held].any():
        moved = objective.at(np.where(held, bounds, values))
        point = moved if moved.cost <= point.cost + negligible else point
    return point, held


def _promised_gain(objective: Objective, point: Point, held: np.ndarray | None = None) -> float:
    """By how much a Gauss–Newton step in the unknowns that are not held would lower the cost."""
    found = (
        Decomposition.of(point, held) if held is not None and held.any() else point.decomposition
    )
    gains = found.projections[found.singular > objective.accuracy]
    return float(gains.dot(gains))
