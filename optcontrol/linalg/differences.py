"""Jacobians by finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Vector
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.matrix_free import MatrixFreeJacobian, linear_tolerance


def differenced_jacobian(
    ops: EagerOperations, function: Callable[[Any], Vector], y: Array, rtol: float
) -> Jacobian:
    """Stored if the state is small, and otherwise known by its products."""
    size, largest = y.shape[-1], ops.largest(y)
    magnitude = ops.like_state(ops.where(largest > ops.tiny, largest, 1.0))
    root = ops.epsilon ** (1 / 3)
    if size > DENSE_LIMIT:

        def product(v: Vector) -> Vector:
            step = ops.like_state(root * magnitude / ops.maximum(ops.largest(v), 1e-30))
            return (function(y + step * v) - function(y - step * v)) / (2 * step)

        return MatrixFreeJacobian(ops, product, linear_tolerance(rtol, 10 * root**2))

    # Two steps away from zero give second order without crossing the edge of a domain such as
    # y ≥ 0. Each suits its own component, unless that is next to zero.
    away = ops.like_state(ops.where(y < 0, -1.0, 1.0))
    steps = (y + away * root * ops.maximum(ops.xp.abs(y), 1e-3 * ops.minimum(magnitude, 10.0))) - y
    value, columns = function(y), []
    for j, unit in enumerate(ops.array(np.eye(size))):
        near, far = function(y + unit * steps), function(y + 2 * unit * steps)
        columns.append((4 * (near - value) - (far - value)) / (2 * steps[..., j : j + 1]))
    return DenseMatrix(ops, ops.xp.stack(columns, -1))
