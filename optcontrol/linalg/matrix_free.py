"""Jacobians that are known only by their products with vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Block, BlockSolver, Scalar, Vector
from optcontrol.linalg.krylov import Inverse
from optcontrol.linalg.roots import differentiable_root


@dataclass(frozen=True)
class MatrixFreeJacobian:
    """A Jacobian known by its products, whose shifted systems are solved to a tolerance."""

    ops: EagerOperations
    product: Callable[[Any], Vector]
    tolerance: float

    def shifted(self, h: Scalar, block: Block) -> BlockSolver:
        ops = self.ops

        def apply(x: Sequence[Vector]) -> list[Vector]:
            products = [self.product(part) for part in x]
            return [
                ops.combine(row, products, -h, part) for row, part in zip(block, x, strict=True)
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


def linear_tolerance(rtol: float, attainable: float) -> float:
    """The relative residual that keeps a linear solve's error well within a step's tolerance."""
    return max(min(0.1 * rtol, 1e-4), attainable)
