"""Shifted solves with a Jacobian that the user gives as a scipy sparse matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Block, BlockSolver, Scalar, Vector

if TYPE_CHECKING:
    from scipy.sparse import sparray


def is_sparse(matrix: sparray) -> bool:
    return hasattr(matrix, "tocsc")


@dataclass(frozen=True)
class SparseJacobian:
    ops: EagerOperations
    matrix: sparray

    def shifted(self, h: Scalar, block: Block) -> BlockSolver:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        coupled = sparse.kron(h * np.array(block), self.matrix, format="csc")
        try:
            factors = splu(sparse.eye_array(coupled.shape[0], format="csc") - coupled)
        except RuntimeError:  # singular
            return lambda vectors: [vector * np.nan for vector in vectors]

        def solve(vectors: Sequence[Vector]) -> list[Vector]:
            b = self.ops.to_numpy(self.ops.stack(vectors)).astype(float)
            return self.ops.unstack(self.ops.array(factors.solve(b)), len(block))

        return solve
