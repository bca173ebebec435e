"""Jacobians that are known only by their products with vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Block, BlockSolver, Jacobian, Mass, Scalar, Vector
from optcontrol.linalg.krylov import Inverse
from optcontrol.linalg.roots import differentiable_root
from optcontrol.linalg.solvers import LinearSolver, Solve, prepared
from optcontrol.linalg.sparse import row_by_row


@dataclass(frozen=True)
class MatrixFreeJacobian:
    """A Jacobian known by its products, whose shifted systems are solved to a tolerance."""

    ops: EagerOperations
    product: Callable[[Any], Vector]
    tolerance: float

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        ops = self.ops

        def apply(x: Sequence[Vector]) -> list[Vector]:
            products = [self.product(part) for part in x]
            own = [ops.sparse_product(mass, part) for part in x] if mass else x
            return [
                ops.combine(row, products, -h, part) for row, part in zip(block, own, strict=True)
            ]

        count = len(block)
        inverse = Inverse(ops, lambda x: ops.stack(apply(ops.unstack(x, count))), self.tolerance)

        def solve(b: Sequence[Vector]) -> Sequence[Vector]:
            return differentiable_root(
                ops,
                lambda: ops.unstack(inverse(ops.stack(b)), count),
                lambda x: [u - v for u, v in zip(apply(x), b, strict=True)],
            )

        return solve

    def solved_by(self, solver: LinearSolver, like: Array) -> Jacobian:
        """`like` is the state that the products were made for."""
        return _Operator(self, solver, tuple(like.shape))


@dataclass(frozen=True)
class _Operator:
    """A solver is given each row's M − γJ as a scipy `LinearOperator`."""

    jacobian: MatrixFreeJacobian
    solver: LinearSolver
    shape: tuple[int, ...]

    def _product(self, row: int, v: np.ndarray) -> np.ndarray:
        ops, whole = self.jacobian.ops, np.zeros(self.shape)
        if v.dtype.kind == "c":
            return self._product(row, v.real) + 1j * self._product(row, v.imag)
        whole.reshape(-1, len(v))[row] = v
        return ops.to_numpy(self.jacobian.product(ops.array(whole))).reshape(-1, len(v))[row]

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        from scipy.sparse import csr_array
        from scipy.sparse.linalg import LinearOperator

        *batch, size = self.shape
        weights = csr_array((mass[2], mass[:2]), (size, size)) if mass else None

        def factor(row: int, gamma: complex, block: Block) -> Solve:
            def apply(x: np.ndarray) -> np.ndarray:
                stages = x.reshape(size, -1)
                products = np.column_stack([self._product(row, v) for v in stages.T])
                own = stages if weights is None else weights @ stages
                return (own - gamma * products @ np.transpose(block)).ravel()

            operator = LinearOperator((size * len(block),) * 2, apply, dtype=type(gamma))
            return prepared(self.solver, operator, gamma)

        return row_by_row(self.jacobian.ops, math.prod(batch), h, block, factor)
