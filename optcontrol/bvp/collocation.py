"""The collocation equations on one mesh, and Newton's method for them.

The linear algebra follows Ascher, Mattheij and Russell, "Numerical Solution of Boundary Value
Problems for Ordinary Differential Equations": each interval's own unknowns are eliminated first,
which leaves a banded system in the values at the mesh. Time and memory are proportional to the
number of intervals.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from optcontrol._core.meshes import times_within
from optcontrol.bvp.polynomials import Spline
from optcontrol.bvp.problem import TwoPointProblem
from optcontrol.bvp.stages import stage_solver

_MOST_ITERATIONS = 60
_LEAST_DAMPING = 1e-4
_CHUNK = 2**19  # numbers in the right-hand sides that are solved at once


class Residuals(NamedTuple):
    collocation: np.ndarray
    """h (y′ − f) at the Gauss points."""
    continuity: np.ndarray
    initial: np.ndarray
    final: np.ndarray

    @classmethod
    def of(cls, problem: TwoPointProblem, path: Spline) -> Residuals:
        basis, shape = path.basis, path.rises.shape
        times = times_within(path.mesh, basis.points).ravel()
        rates = problem.rates(times, path.stages.reshape(len(times), -1)).reshape(shape)
        return cls(
            basis.slopes @ path.rises - np.diff(path.mesh)[:, None, None] * rates,
            np.diff(path.nodes, axis=0) - basis.at_end @ path.rises,
            problem.initial.values(path.nodes[0]),
            problem.final.values(path.nodes[-1]),
        )

    def largest(self) -> float:
        return float(np.max([abs(part).max(initial=0) for part in self]))


class Linearization:
    """The factorised Jacobian of the residuals.

    Raises:
        numpy.linalg.LinAlgError: If it is singular.
    """

    def __init__(self, problem: TwoPointProblem, path: Spline) -> None:
        self._mesh, self._basis = path.mesh, path.basis
        intervals, stages, n = path.rises.shape
        first, last = problem.initial.slopes(path.nodes[0]), problem.final.slopes(path.nodes[-1])
        self._lower, self._upper = len(first) + n - 1, n
        diagonal = self._lower + self._upper
        # Column j of node i is band[i, j], with its diagonal entry at `diagonal`.
        band = np.zeros((intervals + 1, n, diagonal + self._lower + 1))

        def place(nodes: int | slice, block: np.ndarray, first_row: int) -> None:
            row, column = np.arange(block.shape[-2])[:, None], np.arange(n)
            band[nodes, column, diagonal + first_row + row - column] = block

        place(0, first, 0)
        place(-1, last, len(first))
        band[1:, :, diagonal + len(first) - n] = 1

        basis = self._basis
        size = max(1, _CHUNK // (stages * n * n))
        self._chunks = [slice(i, min(i + size, intervals)) for i in range(0, intervals, size)]
        self._solvers = []
        times, states = times_within(path.mesh, basis.points), path.stages
        for chunk in self._chunks:
            jacobians = problem.jacobians(times[chunk].ravel(), states[chunk].reshape(-1, n))
            solver = stage_solver(basis, np.diff(path.mesh)[chunk], jacobians, n)
            place(chunk, (basis.at_end.sum() - 1) * np.eye(n) - solver.transfer(), len(first))
            self._solvers.append(solver)

        self._band, self._pivots, singular = lapack.dgbtrf(
            band.reshape(-1, band.shape[-1]).T, self._lower, self._upper, overwrite_ab=True
        )
        if singular:
            raise np.linalg.LinAlgError

    def _stages(self, right: np.ndarray) -> np.ndarray:
        pairs = zip(self._solvers, self._chunks, strict=True)
        return np.concatenate([solver.solve(right[chunk]) for solver, chunk in pairs])

    def correction(self, residuals: Residuals) -> Spline:
        """Newton's step."""
        gaps = residuals.continuity + self._basis.at_end @ self._stages(residuals.collocation)
        right = -np.concatenate([residuals.initial, gaps.ravel(), residuals.final])
        nodes, _ = lapack.dgbtrs(self._band, self._lower, self._upper, right, self._pivots)
        nodes = nodes.reshape(len(self._mesh), -1)
        stages = self._stages(self._basis.coupling * nodes[:-1, None] - residuals.collocation)
        return Spline(self._mesh, nodes, stages - nodes[:-1, None])


class Attempt(NamedTuple):
    path: Spline
    failure: str = ""
    """Why Newton's method stopped short, if it did."""


def collocate(problem: TwoPointProblem, path: Spline) -> Attempt:
    """Newton's method, damped until the next correction is smaller (Deuflhard's monotonicity test).

    A factorisation is kept for as long as the corrections shrink quickly.
    """
    residuals, damping = Residuals.of(problem, path), 1.0
    if not np.isfinite(residuals.largest()):
        return Attempt(path, "the field or a condition is not finite at the guess")
    linear = None
    for _ in range(_MOST_ITERATIONS):
        fresh = linear is None
        if linear is None:
            try:
                linear = Linearization(problem, path)
            except np.linalg.LinAlgError:
                return Attempt(path, "the linearised problem is singular")
            step = linear.correction(residuals)
        scale = problem.tolerance(np.maximum(path.largest(), path.moved(step, 1).largest()))
        size = step.norm(scale)
        if (step.largest() <= 0.1 * scale).all():
            return Attempt(path.moved(step, 1))
        while True:
            trial = path.moved(step, damping)
            trial_residuals = Residuals.of(problem, trial)
            following = linear.correction(trial_residuals)
            contraction = following.norm(scale) / size
            if contraction <= 1 - damping / 4 or not fresh:
                break
            if size <= 1:  # rounding, within the tolerance
                return Attempt(path)
            damping /= 2 if contraction < 2 else 4
            if damping < _LEAST_DAMPING:
                return Attempt(path, "Newton's method found no step that helps")
        if contraction < 1:
            path, residuals, step = trial, trial_residuals, following
        if damping < 1 or not contraction < 0.1:
            linear = None
        damping = min(1.0, 2 * damping)
    return Attempt(path, f"Newton's method did not converge in {_MOST_ITERATIONS} steps")
