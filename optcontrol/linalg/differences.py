"""Jacobians by finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Scalar, Vector
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.matrix_free import MatrixFreeJacobian
from optcontrol.linalg.solvers import linear_tolerance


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
    changes, steps = differences(ops, function, y, ops.array(np.eye(y.shape[-1])))
    return DenseMatrix(ops, changes / steps[..., None, :])


def _magnitude(ops: EagerOperations, y: Vector) -> Scalar:
    largest = ops.largest(y)
    return ops.like_state(ops.where(largest > ops.tiny, largest, 1.0))


def outward_steps(ops: EagerOperations, y: Array, share: float) -> Array:
    """Steps away from zero, each a share of its own component unless that is next to zero."""
    size = ops.maximum(ops.xp.abs(y), 1e-3 * ops.minimum(_magnitude(ops, y), 10.0))
    return share * ops.xp.where(y < 0, -size, size)


def differences(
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
