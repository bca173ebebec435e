"""Traced band matrices and their LU factorisation, with pivots chosen lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from optcontrol.backends.bands import band_of
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.values import Integer, Mask, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector, components
from optcontrol.backends.operations import Block, BlockSolver, Pattern

_UNROLL_LIMIT = 8
_PIVOT_THRESHOLD = 4.0  # rows are exchanged only for a pivot this much larger, so seldom

_Indices = TypeVar("_Indices", "Integer", np.ndarray)


class Matrix:
    """A square matrix with `lower` and `upper` diagonals beside the main one, stored by column.

    The same code emits straight-line arithmetic for a small matrix and loops for a large one.
    Component i of a vector belongs to row and column `rank(i)`.
    """

    def __init__(
        self,
        emitter: Emitter,
        size: int,
        lower: int,
        upper: int,
        rank: Callable[[Integer], Integer] = lambda i: i,
        lasting: bool = False,
    ) -> None:
        self.emitter, self.size, self.rank = emitter, size, rank
        self.lower, self.upper = min(lower, size - 1), min(upper, size - 1)
        self._stride = min(size, self.lower + self.upper)
        self._length = (size - 1) * self._stride + size
        self._small = size <= _UNROLL_LIMIT
        self.entries = self.allocate(self._length, lasting)

    def allocate(self, count: int, lasting: bool) -> Array:
        if lasting and self._small:
            return Array(self.emitter, self.emitter.reserve(count))
        return Array.allocate(self.emitter, count, on_stack=self._small)

    @classmethod
    def for_pattern(
        cls, emitter: Emitter, size: int, pattern: Pattern, lasting: bool = False
    ) -> tuple[Matrix, np.ndarray]:
        """A matrix with room for these entries, and their positions in it."""
        rows, columns = (np.append(0, indices) for indices in pattern)
        rank: Callable[[Integer], Integer] = lambda i: i  # noqa: E731
        lower, upper, ranks = band_of(size, pattern)
        if ranks is not None:
            rows, columns, rank = ranks[rows], ranks[columns], emitter.lookup(ranks)
        matrix = cls(emitter, size, lower, upper, rank, lasting)
        return matrix, matrix.position(rows, columns)[1:]

    def position(self, i: _Indices, j: _Indices) -> _Indices:
        """Where the entry in row i and column j lies in `entries`."""
        return j * self._stride + i

    def __getitem__(self, place: tuple[Integer, Integer]) -> Scalar:
        return self.entries[self.position(*place)]

    def __setitem__(self, place: tuple[Integer, Integer], value: Number) -> None:
        self.entries[self.position(*place)] = value

    def each(self, start: Any, stop: Any) -> Iterable[Integer]:
        """The indices from start to stop: Python's for a small matrix, and else a traced loop."""
        return range(start, stop) if self._small else self.emitter.loop(start, stop)

    def after(self, k: Integer, count: int) -> Iterable[Integer]:
        """The `count` indices after k, or as many as there are."""
        return self.each(k + 1, self.emitter.lesser(k + 1 + count, self.size))

    def band(self, j: Integer, below: int | None = None) -> Iterable[Integer]:
        """The rows of column j that are stored, down to `below` under the diagonal."""
        stop = j + 1 + (self.lower if below is None else below)
        return self.each(
            j - self.emitter.lesser(j, self.upper), self.emitter.lesser(stop, self.size)
        )

    def unless_zero(self, factor: Scalar) -> AbstractContextManager[None]:
        """Skip the block, in a large matrix, if the factor is zero in every lane."""
        return nullcontext() if self._small else self.emitter.branch(factor != 0)

    def clear(self) -> Matrix:
        for i in self.each(0, self._length):
            self.entries[i] = 0.0
        return self

    def blank(self) -> Matrix:
        """A full matrix of this size, not yet written."""
        return Matrix(self.emitter, self.size, self.size, self.size, self.rank)

    def add(self, other: Matrix, factor: Number = 1.0) -> Matrix:
        """Add a multiple of another matrix in place."""
        for j in self.each(0, self.size):
            for i in other.band(j):
                self[i, j] += factor * other[i, j]
        return self

    def __add__(self, other: Matrix) -> Matrix:
        return self.blank().clear().add(self).add(other)

    def __mul__(self, factor: Number) -> Matrix:
        return self.blank().clear().add(self, factor)

    def __matmul__(self, other: Matrix) -> Matrix:
        product = self.blank().clear()
        for j in self.each(0, self.size):
            for k in other.band(j):
                factor = other[k, j]
                with self.unless_zero(factor):
                    for i in self.band(k):
                        product[i, j] += self[i, k] * factor
        return product

    def __call__(self, y: Vector) -> Vector:
        x, product = self._interleaved([y]), y.map(lambda: 0.0).in_memory()
        for j in self.each(0, self.size):
            factor = x[j]
            for i in self.band(j):
                product[i] += self[i, j] * factor
        return self._separated(product, 1)[0]

    def _interleaved(self, vectors: Sequence[Vector]) -> Array:
        """The vectors in the matrix's order, with their components side by side."""
        x = Array.allocate(self.emitter, len(vectors) * self.size, on_stack=self._small)
        for i, values in components(vectors):
            for r, value in enumerate(values):
                x[self.rank(i) * len(vectors) + r] = value
        return x

    def _separated(self, x: Array, count: int) -> list[Vector]:
        def vector(r: int) -> Vector:
            return Vector.of(self.emitter, self.size, lambda i: x[self.rank(i) * count + r])

        return [vector(r) for r in range(count)]

    def identity(self) -> Matrix:
        identity = Matrix(self.emitter, self.size, 0, 0, self.rank)
        for i in self.each(0, self.size):
            identity[i, i] = 1.0
        return identity

    def norm(self) -> Scalar:
        sums = Array.allocate(self.emitter, 2)
        sums[0] = 0.0
        for j in self.each(0, self.size):
            sums[1] = 0.0
            for i in self.band(j):
                sums[1] += abs(self[i, j])
            sums[0] = self.emitter.where(sums[1] > sums[0], sums[1], sums[0])
        return sums[0]

    def shifted(self, h: Number, block: Block) -> BlockSolver:
        solver = Shifted(self, block, lasting=False)
        solver.setup(h)
        return solver.solve


class Shifted:
    """I − h (J ⊗ block). The stages of a component are adjacent, to keep the band."""

    def __init__(self, matrix: Matrix, block: Block, lasting: bool) -> None:
        self._matrix, self._block, stages = matrix, block, len(block)
        lower, upper = (stages * (width + 1) - 1 for width in (matrix.lower, matrix.upper))
        size = stages * matrix.size
        self._system = Matrix(matrix.emitter, size, lower, lower + upper, lasting=lasting)
        self._factors = _Factors(self._system, lasting)

    def setup(self, h: Any) -> None:
        matrix, system, stages = self._matrix, self._system.clear(), len(self._block)
        for j in matrix.each(0, matrix.size):
            for i in matrix.band(j):
                entry = h * matrix[i, j]
                for r, row in enumerate(self._block):
                    for c, weight in enumerate(row):
                        system[i * stages + r, j * stages + c] = -weight * entry
        for i in system.each(0, system.size):
            system[i, i] += 1.0
        self._factors.factor()

    def solve(self, vectors: Sequence[Any]) -> list[Any]:
        x = self._matrix._interleaved(vectors)
        self._factors.solve(x)
        return self._matrix._separated(x, len(self._block))


class _Factors:
    """Gaussian elimination in place. The diagonal keeps the reciprocals of the pivots."""

    def __init__(self, a: Matrix, lasting: bool) -> None:
        self._a, self._pivots = a, a.allocate(a.size, lasting)

    def factor(self) -> None:
        a, emitter = self._a, self._a.emitter
        best = Array.allocate(emitter, 1)
        for k in a.each(0, a.size):
            self._pivots[k], best[0] = k, _PIVOT_THRESHOLD * abs(a[k, k])
            for i in a.after(k, a.lower):
                larger = abs(a[i, k]) > best[0]
                self._pivots[k] = emitter.where(larger, i, self._pivots[k])
                best[0] = emitter.where(larger, abs(a[i, k]), best[0])

            def exchange_rows(i: Integer, chosen: Mask, k: Integer = k) -> None:
                for j in a.after(k - 1, a.upper + 1):
                    _exchange(a.entries, a.position(k, j), a.position(i, j), chosen)

            self._for_pivots(k, exchange_rows)
            a[k, k] = reciprocal = 1 / a[k, k]
            for i in a.after(k, a.lower):
                a[i, k] *= reciprocal
            for j in a.after(k, a.upper):
                factor = a[k, j]
                with a.unless_zero(factor):
                    for i in a.after(k, a.lower):
                        a[i, j] -= a[i, k] * factor

    def _for_pivots(self, k: Integer, exchange: Callable[[Integer, Mask], None]) -> None:
        """Call back with each row that some lane chose as its k-th pivot, and with those lanes."""
        emitter, pivot = self._a.emitter, self._pivots[k]
        with emitter.branch(pivot != k):
            for i in self._a.after(k, self._a.lower):
                chosen = pivot == i
                with emitter.branch(chosen):
                    exchange(i, chosen)

    def solve(self, x: Array) -> None:
        a = self._a
        for k in a.each(0, a.size):

            def exchange_entries(i: Integer, chosen: Mask, k: Integer = k) -> None:
                _exchange(x, k, i, chosen)

            self._for_pivots(k, exchange_entries)
            factor = x[k]
            for i in a.after(k, a.lower):
                x[i] -= a[i, k] * factor
        for from_end in a.each(0, a.size):
            k = a.size - 1 - from_end
            x[k] = factor = x[k] * a[k, k]
            for i in a.band(k, below=-1):
                x[i] -= a[i, k] * factor


def _exchange(array: Array, first: Integer, second: Integer, mask: Mask) -> None:
    a, b, where = array[first], array[second], array.emitter.where
    array[first], array[second] = where(mask, b, a), where(mask, a, b)
