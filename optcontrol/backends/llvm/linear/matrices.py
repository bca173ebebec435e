"""A sparse matrix whose entries a program computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.dense import UNROLL_LIMIT, DenseMatrix
from optcontrol.backends.llvm.linear.solvers import solver_for
from optcontrol.backends.llvm.values import Integer, Number
from optcontrol.backends.llvm.vectors import Vector, components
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
        compute: Callable[[Vector, Sequence[Number], Array], None],
        kind: str,
        lasting: bool,
    ) -> None:
        self._emitter, self._size, self._pattern = emitter, size, pattern
        self._compute, self._kind, self._lasting = compute, kind, lasting
        self._entries = Array.allocate(emitter, len(pattern[0]) or 1, size <= UNROLL_LIMIT, lasting)

    @cached_property
    def _tolerances(self) -> Array:
        return Array.allocate(self._emitter, self._size, on_stack=False)

    def form(self, y: Any, inputs: Sequence[Any], scale: Any = None) -> None:
        self._compute(y, inputs, self._entries)
        if scale is not None and self._size > UNROLL_LIMIT:
            for i, (value,) in components([scale]):
                self._tolerances[i] = value

    def solver(self, block: Block, mass: Mass | None = None) -> ShiftedSolver:
        system = ShiftedPattern.of(self._size, self._pattern, block, mass)
        rough = self._lasting and self._size > UNROLL_LIMIT and not mass
        tolerances = self._tolerances if rough else None
        return solver_for(system, self._entries, self._kind, self._lasting, tolerances)

    def shifted(self, h: Number, block: Block, mass: Mass | None = None) -> BlockSolver:
        solver = self.solver(block, mass)
        solver.setup(h)
        return solver.solve

    def __call__(self, y: Vector) -> Vector:
        return _product(self._pattern, self._entries.__getitem__, y)

    def full(self) -> DenseMatrix:
        matrix = DenseMatrix(self._emitter, self._size).clear()
        for i, j, k in _places(self._emitter, self._size, self._pattern):
            matrix[i, j] = self._entries[k]
        return matrix


def constant_product(matrix: Mass, y: Vector) -> Vector:
    emitter, values = y.emitter, matrix[2].astype(float)

    def entry(k: Integer) -> Number:
        return float(values[k]) if isinstance(k, int) else emitter.shared(emitter.table(values), k)

    return _product(matrix[:2], entry, y)


def _places(
    emitter: Emitter, size: int, pattern: Pattern
) -> Iterator[tuple[Integer, Integer, Integer]]:
    """The row, the column and the number of each entry."""
    (row, column), count = map(emitter.lookup, pattern), len(pattern[0])
    for k in emitter.each(0, count, size <= UNROLL_LIMIT):
        yield row(k), column(k), k


def _product(pattern: Pattern, entry: Callable[[Integer], Number], y: Vector) -> Vector:
    x, product = y.in_memory(), y.map(lambda: 0.0).in_memory()
    for i, j, k in _places(y.emitter, y.size, pattern):
        product[i] += entry(k) * x[j]
    return Vector.read(product, y.size)
