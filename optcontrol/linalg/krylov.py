"""Linear solves that need only products with the matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Vector

DENSE_LIMIT = 600
"""A callable with more unknowns than this is first tried without forming its Jacobian."""

_RESTART = 40
_CYCLES = 200
_MOST_STORED = 6000**2  # entries of a matrix that stands in for a slow GMRES


LinearMap = Callable[[Any], Any]
"""From vectors to vectors, in the arrays of one back end."""


class Inverse:
    """Solves with a linear map by GMRES, or by its matrix if GMRES is slow and that is small."""

    def __init__(self, ops: EagerOperations, system: LinearMap, tolerance: float) -> None:
        self._ops, self._system, self._tolerance = ops, system, tolerance
        self._direct: Callable[[Vector], Vector] | None = None

    def __call__(self, b: Array) -> Any:
        ops, size = self._ops, b.shape[-1]
        storable = math.prod(b.shape) * size <= _MOST_STORED
        if self._direct is None:
            x = gmres(ops, self._system, b, self._tolerance, 3 if storable else _CYCLES)
            if not storable or not ops.any(ops.finite(b) & ops.invert(ops.finite(x))):
                return x
            index = ops.array(np.arange(size), ops.xp.int64)
            columns = [self._system(ops.zeros_like(b) + (index == j)) for j in range(size)]
            self._direct = DenseMatrix(ops, ops.xp.stack(columns, -1)).solver()
        return self._direct(b)


def gmres(
    ops: EagerOperations, system: LinearMap, b: Array, tolerance: float, cycles: int
) -> Array:
    """Solve system(x) = b in each row by restarted GMRES (Saad and Schultz, 1986).

    A row whose residual does not fall to `tolerance` times |b| is NaN.
    """

    def product(rows: Array) -> Array:
        return system(rows.reshape(b.shape)).reshape(rows.shape)

    scale = ops.like_state(ops.maximum(ops.largest(b), 1e-30))
    target = (b / scale).reshape(-1, b.shape[-1])
    x, residual = ops.xp.zeros_like(target), target
    remaining = _length(ops, residual)
    goal = tolerance * remaining
    for _ in range(cycles):
        before = remaining
        correction, remaining = _cycle(ops, product, residual, goal)
        x = x + correction
        if not np.any((remaining > goal) & (remaining < 0.99 * before)):
            break
        residual = target - product(x)
    return (x + ops.array(np.where(remaining <= goal, 0, np.nan)[:, None])).reshape(b.shape) * scale


def _length(ops: EagerOperations, rows: Array) -> np.ndarray:
    return np.sqrt(ops.to_numpy((rows * rows).sum(-1)).astype(np.float64))


def _cycle(
    ops: EagerOperations, product: Callable[[Array], Array], residual: Array, goal: np.ndarray
) -> tuple[Array, np.ndarray]:
    """Minimise the residual over one Krylov space. Return the correction and what is left."""
    rows, size = residual.shape
    basis = ops.xp.empty((rows, _RESTART + 1, size), dtype=residual.dtype, device=residual.device)
    triangle = np.tile(np.eye(_RESTART), (rows, 1, 1))
    rotation = np.tile(np.eye(_RESTART + 1), (rows, 1, 1))  # takes the Hessenberg matrix to it
    projected = np.zeros((rows, _RESTART))
    vector, k = residual, 0
    initial = length = remaining = _length(ops, residual)
    while k < _RESTART and (active := remaining > goal).any():
        basis[:, k] = vector * ops.array(active / np.where(active, length, 1))[:, None]
        vector, known = product(basis[:, k]), basis[:, : k + 1]
        column = np.zeros((rows, k + 1))
        for _ in range(2):  # Gram–Schmidt twice keeps the basis orthogonal to rounding
            overlap = vector[:, None] @ known.mT
            vector = vector - (overlap @ known)[:, 0]
            column += ops.to_numpy(overlap[:, 0])
        length = _length(ops, vector)
        column = np.einsum("rij,rj->ri", rotation[:, : k + 1, : k + 1], column)
        radius = np.where(active, np.hypot(column[:, k], length), 1)
        cos, sin = column[:, k] / radius, length / radius
        rotation[:, k : k + 2] = (
            np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1) @ rotation[:, k : k + 2]
        )
        column[:, k] = np.where(radius > 0, radius, np.nan)
        triangle[active, : k + 1, k] = column[active]
        projected[active, k] = (initial * rotation[:, k, 0])[active]
        remaining = np.where(active, abs(initial * rotation[:, k + 1, 0]), remaining)
        k += 1
    weights = np.linalg.solve(triangle[:, :k, :k], projected[:, :k, None])
    return (ops.array(weights).mT @ basis[:, :k])[:, 0], remaining
