"""Full matrices and their algebra, for the exponential of a linear part."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.values import Integer, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector

UNROLL_LIMIT = 8
"""The code for a matrix up to this size is straight-line arithmetic, and has loops beyond it."""


class DenseMatrix:
    """A square matrix, stored by column."""

    def __init__(self, emitter: Emitter, size: int) -> None:
        self.emitter, self.size, self._small = emitter, size, size <= UNROLL_LIMIT
        self.entries = Array.allocate(emitter, size * size, on_stack=self._small)

    def __getitem__(self, place: tuple[Integer, Integer]) -> Scalar:
        return self.entries[place[1] * self.size + place[0]]

    def __setitem__(self, place: tuple[Integer, Integer], value: Number) -> None:
        self.entries[place[1] * self.size + place[0]] = value

    def _each(self, stop: int) -> Iterable[Integer]:
        return self.emitter.each(0, stop, self._small)

    def clear(self) -> DenseMatrix:
        for i in self._each(self.size**2):
            self.entries[i] = 0.0
        return self

    def blank(self) -> DenseMatrix:
        """A matrix of this size, not yet written."""
        return DenseMatrix(self.emitter, self.size)

    def add(self, other: DenseMatrix, factor: Number = 1.0) -> DenseMatrix:
        """Add a multiple of another matrix in place."""
        for i in self._each(self.size**2):
            self.entries[i] += factor * other.entries[i]
        return self

    def __add__(self, other: DenseMatrix) -> DenseMatrix:
        return self.blank().clear().add(self).add(other)

    def __mul__(self, factor: Number) -> DenseMatrix:
        return self.blank().clear().add(self, factor)

    def __matmul__(self, other: DenseMatrix) -> DenseMatrix:
        product = self.blank().clear()
        for j in self._each(self.size):
            for k in self._each(self.size):
                factor = other[k, j]
                with nullcontext() if self._small else self.emitter.branch(factor != 0):
                    for i in self._each(self.size):
                        product[i, j] += self[i, k] * factor
        return product

    def __call__(self, y: Vector) -> Vector:
        x, product = y.in_memory(), y.map(lambda: 0.0).in_memory()
        for j in self._each(self.size):
            factor = x[j]
            for i in self._each(self.size):
                product[i] += self[i, j] * factor
        return Vector.read(product, self.size)

    def identity(self) -> DenseMatrix:
        identity = self.blank().clear()
        for i in self._each(self.size):
            identity[i, i] = 1.0
        return identity

    def norm(self) -> Scalar:
        sums = Array.allocate(self.emitter, 2)
        sums[0] = 0.0
        for j in self._each(self.size):
            sums[1] = 0.0
            for i in self._each(self.size):
                sums[1] += abs(self[i, j])
            sums[0] = self.emitter.where(sums[1] > sums[0], sums[1], sums[0])
        return sums[0]
