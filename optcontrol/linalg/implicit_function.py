"""Derivatives through the solution of an equation, on torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from optcontrol._core.autograd import differentiated
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.linalg.krylov import DENSE_LIMIT, Inverse
from optcontrol.linalg.products import Function, Linearized


def through_solution(ops: EagerOperations, residual: Function, x: Tensor) -> Tensor:
    """Give a root x of `residual` the derivatives that the implicit function theorem does.

    Each Newton step with the exact Jacobian leaves x as it is and makes one more order of its
    derivatives exact; two are taken.
    """
    value = residual(x)
    if not differentiated(value):
        return x
    linearized = Linearized(residual, x)
    if x.shape[-1] <= DENSE_LIMIT:
        matrix = DenseMatrix(ops, linearized.matrix())
        solve: Function = matrix.solver()
    else:
        products = linearized.product, linearized.transposed_product
        inverse, transposed = (Inverse(ops, f, ops.epsilon ** (2 / 3)) for f in products)

        def solve(b: Tensor) -> Tensor:
            return _Solve.apply(b, inverse, transposed)

    x = x - solve(value - value.detach())
    value = residual(x)
    return x - solve(value - value.detach())


class _Solve(torch.autograd.Function):
    """The inverse of a constant linear map, differentiable in its argument."""

    @staticmethod
    def forward(ctx: Any, b: Tensor, inverse: Inverse, transposed: Inverse) -> Tensor:
        ctx.inverses = transposed, inverse
        return inverse(b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x = _Solve.apply(gradient, *ctx.inverses)
        if gradient.isfinite().all() and not x.isfinite().all():
            raise RuntimeError(
                "The linear system for the gradient of an implicit step did not converge. "
                "Take shorter steps, with dt= or max_step=."
            )
        return x, None, None
