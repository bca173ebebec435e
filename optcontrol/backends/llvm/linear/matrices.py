"""A sparse matrix whose entries a program computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.dense import UNROLL_LIMIT, DenseMatrix
from optcontrol.backends.llvm.linear.solvers import solver_for
from optcontrol.backends.llvm.values import Integer, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector
from optcontrol.backends.operations import Block, BlockSolver, Mass, Pattern, ShiftedSolver
from optcontrol.backends.sparse.systems import ShiftedPattern


class SparseMatrix:
    """`compute(y, inputs, out)` writes the entries, and `kind` says how to solve with them.

    If it is `lasting`, they and their factors outlast the call of the kernel.
    """

    def __init__(
        self,
        emitter: Emitter,
        size: int,
        pattern: Pattern,
        compute: Callable[[Any, Any, Array], None],
        kind: str,
        lasting: bool,
    ) -> None:
        self._emitter, self._size, self._pattern = emitter, size, pattern
        self._compute, self._kind, self._lasting = compute, kind, lasting
        self._count, self._small = len(pattern[0]), size <= UNROLL_LIMIT
        self._entries = Array.allocate(emitter, self._count or 1, self._small, lasting)

    def form(self, y: Any, inputs: Sequence[Any]) -> None:
        self._compute(y, inputs, self._entries)

    def solver(self, block: Block, mass: Mass | None = None) -> ShiftedSolver:
        system = ShiftedPattern.of(self._size, self._pattern, block, mass)
        return solver_for(system, self._entries, self._kind, self._lasting)

    def shifted(self, h: Number, block: Block, mass: Mass | None = None) -> BlockSolver:
        solver = self.solver(block, mass)
        solver.setup(h)
        return solver.solve

    def _each(self) -> Iterable[tuple[Integer, Integer, Scalar]]:
        row, column = map(self._emitter.lookup, self._pattern)
        for k in range(self._count) if self._small else self._emitter.loop(0, self._count):
            yield row(k), column(k), self._entries[k]

    def __call__(self, y: Vector) -> Vector:
        x, product = y.in_memory(), y.map(lambda: 0.0).in_memory()
        for i, j, entry in self._each():
            product[i] += entry * x[j]
        return Vector.read(product, self._size)

    def full(self) -> DenseMatrix:
        matrix = DenseMatrix(self._emitter, self._size).clear()
        for i, j, entry in self._each():
            matrix[i, j] = entry
        return matrix
