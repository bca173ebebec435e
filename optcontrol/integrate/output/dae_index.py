"""Which of a DAE's equations fail to determine which of its states."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.posing.problem import Problem

_LARGEST = 2000  # states, each of which costs a call of the field
_STEP, _SINGULAR, _INVOLVED = 1e-6, 1e-7, 1e-4
_MOST_NAMES = 6


def diagnosis(problem: Problem, row: int, t: float, y: np.ndarray) -> str | None:
    """A DAE has index 1 where M − QJ is regular. This names what is singular, if that is so
    at a point in general position near y, and therefore everywhere."""
    if len(y) != problem.model.y0.shape[-1] or len(y) > _LARGEST:
        return None
    jitter = np.random.default_rng(0).uniform(0.01, 0.02, len(y))
    if names := _undetermined(problem, row, t, y + jitter * (abs(y) + jitter)):
        return (
            "{} cannot determine {}. Algebraic equations must be independent, and between them "
            "hold every algebraic state. If one holds only differential states, the index is above "
            "1: differentiate it by time until an algebraic state appears."
        ).format(*names)
    return None


def _undetermined(problem: Problem, row: int, t: float, y: np.ndarray) -> tuple[str, str] | None:
    model = problem.model
    assert model.mass_matrix is not None
    mass, projector = np.zeros((2, len(y), len(y)))
    mass[model.mass_matrix.entries[:2]] = model.mass_matrix.entries[2]
    projector[model.mass_matrix.projector[:2]] = model.mass_matrix.projector[2]
    slopes = _jacobian(problem, row, t, y)
    constraints = projector @ slopes
    constraints[abs(constraints) < _SINGULAR * (abs(projector) @ abs(slopes))] = 0
    if not np.isfinite(constraints).all():
        return None
    # Within the null space of M, so that the states' units and the size of M do not matter.
    _, values, right = np.linalg.svd(_scaled(mass))
    free = right[values <= 1e-13 * values[0]].T
    free[abs(free) < 1e-13] = 0
    reduced = _scaled(constraints @ free)
    reduced = _scaled(reduced.T).T
    left, values, right = np.linalg.svd(reduced, full_matrices=False)
    lost = values <= _SINGULAR
    if not lost.any():
        return None
    determined = left[:, ~lost]
    idle = projector - projector @ determined @ determined.T
    equations = np.flatnonzero(abs(idle).max(1) > _INVOLVED).tolist()
    states = np.flatnonzero(abs(free @ right[lost].T).max(1) > _INVOLVED).tolist()
    return _listed(equations, model.equation_name), _listed(states, model.state_name)


def _scaled(matrix: np.ndarray) -> np.ndarray:
    largest = abs(matrix).max(1, keepdims=True)
    return matrix / np.where(largest > 0, largest, 1.0)


def _jacobian(problem: Problem, row: int, t: float, y: np.ndarray) -> np.ndarray:
    """By central differences, with every row of the batch at this point."""
    driver, model = EagerDriver(problem), problem.model
    ops, dynamics, times = driver.ops, model.eager()[0], np.full(model.layout.rows, t)
    terms: list[Any] = []
    if problem.segments:
        index = problem.segments.entered(times, problem.settings.t1 < problem.settings.t0)
        terms = driver.ports().segments.read(ops.precise(index).reshape(-1, 1))[2:]
        terms = terms if model.layout.batch else [ops.to_numpy(x).item() for x in terms]
    time = ops.precise(times[:, None]) if model.layout.batch else t

    def rate(x: np.ndarray) -> np.ndarray:
        states = ops.array(np.broadcast_to(x, model.y0.shape).copy())
        return ops.to_numpy(dynamics.rate(time, states, terms)).reshape(-1, len(y))[row]

    steps = _STEP * (abs(y) + _STEP)
    with np.errstate(all="ignore"):
        return np.transpose([rate(y + h) - rate(y - h) for h in np.diag(steps)]) / (2 * steps)


def _listed(indices: list[int], name: Callable[[int], str]) -> str:
    more = [f"{len(indices) - _MOST_NAMES} more"] * (len(indices) > _MOST_NAMES)
    return " and ".join([*map(name, indices[:_MOST_NAMES]), *more])
