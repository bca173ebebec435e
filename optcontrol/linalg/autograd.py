"""Jacobians by autograd, and derivatives through the solutions of equations."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian
from optcontrol.linalg.differences import differenced_jacobian
from optcontrol.linalg.krylov import DENSE_LIMIT, Inverse, MatrixFreeJacobian, linear_tolerance

Function = Callable[[Tensor], Tensor]


def differentiated(x: Tensor) -> bool:
    """Whether it carries a derivative, in reverse or in forward mode."""
    return x.requires_grad or unpack_dual(x).tangent is not None


def require_reverse_mode(x: Tensor) -> None:
    """For a value that is about to leave torch, and whose derivative only autograd can restore."""
    detached = x.detach()
    if unpack_dual(x).tangent is not None or torch.func.debug_unwrap(detached) is not detached:
        raise RuntimeError(
            "Forward-mode derivatives and torch.func transforms do not pass through compiled code, "
            "times or events. Use backward(), or torch.autograd.functional.jacobian(f, x, "
            "vectorize=True), which solves only once."
        )


class _Linearized:
    """A function's graph at one point. With `record`, its products are differentiable too."""

    def __init__(self, function: Function, y: Tensor, record: bool = False) -> None:
        self._record = record
        with torch.inference_mode(False), torch.enable_grad():
            self._x = (
                y.clone() if record and y.requires_grad else y.detach().clone().requires_grad_()
            )
            self.value = function(self._x)

    def _pull_back(self, output: Tensor, x: Tensor, v: Tensor, **options: Any) -> Tensor | None:
        options.setdefault("create_graph", self._record and torch.is_grad_enabled())
        if not output.requires_grad:
            return None
        return torch.autograd.grad(output, x, v, True, allow_unused=True, **options)[0]

    def matrix(self) -> Tensor | None:
        """All rows of a batch at once, as they do not interact. None if autograd sees nothing."""
        size, value = self.value.shape[-1], self.value
        units = torch.eye(size, dtype=value.dtype, device=value.device)
        units = units if value.ndim == 1 else units[:, None].expand(size, *value.shape)
        rows = self._pull_back(value, self._x, units, is_grads_batched=True)
        return None if rows is None else rows.movedim(0, -2)

    def transposed_product(self, v: Tensor) -> Tensor:
        product = self._pull_back(self.value, self._x, v)
        return torch.zeros_like(v) if product is None else product

    @cached_property
    def transposition(self) -> tuple[Tensor | None, Tensor]:
        """Jᵀu as a graph in u. Its own pull-back is the product with J."""
        with torch.inference_mode(False), torch.enable_grad():
            u = torch.zeros_like(self.value, requires_grad=True)
            return self._pull_back(self.value, self._x, u, create_graph=True), u

    def product(self, v: Tensor) -> Tensor:
        transposed, u = self.transposition
        product = None if transposed is None else self._pull_back(transposed, u, v)
        return torch.zeros_like(v) if product is None else product


def autograd_jacobian(ops: EagerOperations, function: Function, y: Tensor, rtol: float) -> Jacobian:
    """Stored if the state is small. Differences stand in for a function that detaches its input."""
    record = torch.is_grad_enabled() and function(y).requires_grad
    linearized = _Linearized(function, y, record)
    if y.shape[-1] <= DENSE_LIMIT:
        if (matrix := linearized.matrix()) is not None:
            return DenseMatrix(ops, matrix.nan_to_num(0, 0, 0))
    elif linearized.transposition[0] is not None:
        return MatrixFreeJacobian(ops, linearized.product, linear_tolerance(rtol, 10 * ops.epsilon))
    return differenced_jacobian(ops, function, y, rtol)


def through_solution(ops: EagerOperations, residual: Function, x: Tensor) -> Tensor:
    """Give a root x of `residual` the derivatives that the implicit function theorem does.

    Each Newton step with the exact Jacobian leaves x as it is and makes one more order of its
    derivatives exact; two are taken.
    """
    value = residual(x)
    if not differentiated(value):
        return x
    linearized = _Linearized(residual, x)
    if x.shape[-1] <= DENSE_LIMIT:
        matrix = DenseMatrix(ops, linearized.matrix())
        solve = matrix.solver()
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
