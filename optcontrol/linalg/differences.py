"""Jacobians by finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import count, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Scalar, Vector
from optcontrol.linalg.banded import Band
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.matrix_free import MatrixFreeJacobian, linear_tolerance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from scipy.sparse import sparray


def differenced_jacobian(
    ops: EagerOperations, function: Callable[[Any], Vector], y: Array, rtol: float
) -> Jacobian:
    """Stored if the state is small, and otherwise known by its products."""
    size = y.shape[-1]
    if size > DENSE_LIMIT:
        magnitude, root = _magnitude(ops, y), ops.epsilon ** (1 / 3)

        def product(v: Vector) -> Vector:
            step = ops.like_state(root * magnitude / ops.maximum(ops.largest(v), 1e-30))
            return (function(y + step * v) - function(y - step * v)) / (2 * step)

        return MatrixFreeJacobian(ops, product, linear_tolerance(rtol, 10 * root**2))

    return dense_differences(ops, function, y)


def dense_differences(
    ops: EagerOperations, function: Callable[[Any], Vector], y: Array
) -> DenseMatrix:
    """Of second order, with two calls for each column."""
    changes, steps = _differences(ops, function, y, ops.array(np.eye(y.shape[-1])))
    return DenseMatrix(ops, changes / steps[..., None, :])


def forward_jacobian(
    ops: EagerOperations, function: Callable[[Any], Any], y: np.ndarray, band: Band | None = None
) -> DenseMatrix:
    """By first-order differences, at a state (n,): half the calls, and half of float64's digits.

    If it is taken to be zero outside a band, there is one call for each diagonal.
    """
    steps = (y + outward_steps(ops, y, ops.epsilon**0.5)) - y
    moves = steps * (band.groups == np.arange(band.width)[:, None]) if band else np.diag(steps)
    changes = np.array([function(state) for state in y + moves]) - function(y)
    if band is None:
        return DenseMatrix(ops, changes.T / steps)
    (rows, columns), entries = band.places, np.zeros((len(y), len(y)))
    entries[rows, columns] = changes[band.groups[columns], rows] / steps[columns]
    return DenseMatrix(ops, entries)


class SparseDifferences:
    """Differences that move together the columns of a pattern that have no row in common.

    Curtis, Powell and Reid, IMA J. Appl. Math. 13, 1974.
    """

    def __init__(self, pattern: ArrayLike | sparray) -> None:
        from scipy.sparse import csc_array

        self._pattern = csc_array(pattern) != 0
        overlaps = (self._pattern.T @ self._pattern).tocsr()
        groups = np.full(overlaps.shape[0], -1)
        for j, (first, last) in enumerate(pairwise(overlaps.indptr)):
            taken = set(groups[overlaps.indices[first:last]].tolist())
            groups[j] = next(k for k in count() if k not in taken)
        self._groups = groups
        self._columns = np.repeat(np.arange(len(groups)), np.diff(self._pattern.indptr))

    def __call__(
        self, ops: EagerOperations, function: Callable[[np.ndarray], np.ndarray], y: np.ndarray
    ) -> sparray:
        """The Jacobian of a function at a real state (n,)."""
        groups, columns, jacobian = self._groups, self._columns, self._pattern.astype(float)
        directions = (groups == k for k in range(groups.max() + 1))
        changes, steps = _differences(ops, function, y, directions)
        jacobian.data[:] = changes[jacobian.indices, groups[columns]] / steps[columns]
        return jacobian


def _magnitude(ops: EagerOperations, y: Vector) -> Scalar:
    largest = ops.largest(y)
    return ops.like_state(ops.where(largest > ops.tiny, largest, 1.0))


def outward_steps(ops: EagerOperations, y: Array, share: float) -> Array:
    """Steps away from zero, each a share of its own component unless that is next to zero."""
    size = ops.maximum(ops.xp.abs(y), 1e-3 * ops.minimum(_magnitude(ops, y), 10.0))
    return share * ops.xp.where(y < 0, -size, size)


def _differences(
    ops: EagerOperations,
    function: Callable[[Any], Any],
    y: Array,
    directions: Iterable[Array],
) -> tuple[Array, Array]:
    """Return J (direction · steps) for each direction, as (…, n, directions), and the steps.

    Two steps away from zero give second order without crossing the edge of a domain such as y ≥ 0.
    """
    steps = (y + outward_steps(ops, y, ops.epsilon ** (1 / 3))) - y
    value, moves = function(y), (direction * steps for direction in directions)
    pairs = [(function(y + move), function(y + move + move)) for move in moves]
    near, far = (ops.xp.stack(x, -1) - value[..., None] for x in zip(*pairs, strict=True))
    return 2 * near - 0.5 * far, steps
