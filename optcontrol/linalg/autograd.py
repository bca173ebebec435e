"""Jacobians by autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian
from optcontrol.linalg.differences import differenced_jacobian
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.matrix_free import MatrixFreeJacobian
from optcontrol.linalg.products import Function, Linearized
from optcontrol.linalg.solvers import linear_tolerance


def autograd_jacobian(ops: EagerOperations, function: Function, y: Tensor, rtol: float) -> Jacobian:
    """Stored if the state is small. Differences stand in for a function that detaches its input."""
    record = torch.is_grad_enabled() and function(y).requires_grad
    linearized = Linearized(function, y, record)
    if y.shape[-1] <= DENSE_LIMIT:
        if (matrix := linearized.matrix()) is not None:
            return DenseMatrix(ops, matrix.nan_to_num(0, 0, 0))
    elif linearized.transposition[0] is not None:
        return MatrixFreeJacobian(ops, linearized.product, linear_tolerance(rtol, 10 * ops.epsilon))
    return differenced_jacobian(ops, function, y, rtol)
