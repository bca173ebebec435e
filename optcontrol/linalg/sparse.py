"""Sparse Jacobians on the eager back ends, which are solved on the host by a `LinearSolver`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import (
    UNIT_BLOCK,
    Block,
    BlockSolver,
    Mass,
    Pattern,
    Scalar,
    Vector,
    as_complex,
)
from optcontrol.backends.sparse.systems import ShiftedPattern
from optcontrol.linalg.solvers import LinearSolver, Solve, prepared, solver_for

if TYPE_CHECKING:
    from scipy.sparse import sparray


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsc")


class Structure:
    """A pattern, with what every Jacobian that has it shares: its systems and their solvers."""

    def __init__(
        self, size: int, pattern: Pattern, choice: LinearSolver | str, rtol: float
    ) -> None:
        self.size, self.pattern, self._choice, self._rtol = size, pattern, choice, rtol
        self._systems: dict[Block, tuple[ShiftedPattern, np.ndarray, LinearSolver]] = {}

    def factor(self, entries: np.ndarray, gamma: complex, block: Block, mass: Mass | None) -> Solve:
        """Prepare to solve with M − γ (J ⊗ block), where J has these entries."""
        from scipy.sparse import csc_array

        if block not in self._systems:
            system = ShiftedPattern.of(self.size, self.pattern, block, mass)
            solver = solver_for(self._choice, system.size, system.pattern, self._rtol)
            self._systems[block] = system, system.column_starts(), solver
        system, starts, solver = self._systems[block]
        values = np.zeros(starts[-1], type(gamma))
        for weight, targets in system.terms:
            values[targets] = (-weight * gamma) * entries
        values[system.mass_entries] += system.mass_values
        matrix = csc_array((values, system.pattern[0], starts), (system.size,) * 2, copy=True)
        return prepared(solver, matrix, gamma)


@dataclass(frozen=True)
class SparseJacobian:
    ops: EagerOperations
    structure: Structure
    entries: np.ndarray
    """For each row of the batch, those in the structure's pattern."""

    @property
    def matrix(self) -> sparray:
        """That of the first row."""
        from scipy.sparse import csc_array

        structure = self.structure
        return csc_array((self.entries[0], structure.pattern), (structure.size,) * 2)

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        def factor(row: int, gamma: complex, block: Block) -> Solve:
            return self.structure.factor(self.entries[row % len(self.entries)], gamma, block, mass)

        return row_by_row(self.ops, len(self.entries), h, block, factor)


def row_by_row(
    ops: EagerOperations,
    rows: int,
    h: Scalar,
    block: Block,
    factor: Callable[[int, complex, Block], Solve],
) -> BlockSolver:
    """`Jacobian.shifted` through `factor(row, γ, block)`. A complex pair becomes one system."""
    weight, stages = as_complex(block), len(block)
    steps = [h] if isinstance(h, float) else ops.to_numpy(h).ravel().tolist()
    solvers = [
        factor(row, steps[row % len(steps)] * (weight or 1.0), UNIT_BLOCK if weight else block)
        for row in range(max(rows, len(steps)))
    ]
    kind = complex if isinstance(weight, complex) else float

    def solve(vectors: Sequence[Any]) -> list[Vector]:
        x = np.empty((*vectors[0].shape, stages))
        for k, vector in enumerate(vectors):
            x[..., k] = ops.to_numpy(vector)
        for row, own in enumerate(x.reshape(-1, x.shape[-2] * stages).view(kind)):
            own[:] = solvers[row % len(solvers)](own)
        return [ops.array(x[..., k]) for k in range(stages)]

    return solve
