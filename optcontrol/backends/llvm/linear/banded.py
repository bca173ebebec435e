"""The LU factorisation of a band matrix in SIMD lanes, with pivots chosen lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from copy import copy
from typing import TypeVar

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.dense import UNROLL_LIMIT
from optcontrol.backends.llvm.values import Integer, Mask, Number, Scalar

_PIVOT_THRESHOLD = 4.0  # rows are exchanged only for a pivot this much larger, so seldom
_NARROW = 9  # diagonals on one side, whose loops are unrolled

_Indices = TypeVar("_Indices", "Integer", np.ndarray)


class BandFactors:
    """Gaussian elimination in place, by column. The diagonal keeps the reciprocals of the pivots.

    The same code emits straight-line arithmetic for a small matrix and loops for a large one. A
    narrow band runs on into zeros beyond both ends, so that all its columns have one length.
    """

    def __init__(self, emitter: Emitter, size: int, lower: int, upper: int, lasting: bool) -> None:
        self._emitter, self._size, self._small = emitter, size, size <= UNROLL_LIMIT
        self._lower, self._own_upper = min(lower, size - 1), min(upper, size - 1)
        self._upper = min(lower + upper, size - 1)  # with what exchanges fill in
        self._narrow = max(lower, upper) <= _NARROW and size > max(
            UNROLL_LIMIT, 2 * (lower + upper)
        )
        self.margin = self._upper if self._narrow else 0
        """The zeros that a vector needs at each end."""
        self._stride = min(size, self._lower + self._upper)
        self.length = (size + self.margin) * (self._stride + 1) + self.margin
        self.entries = Array.allocate(emitter, self.length + size + 1, self._small, lasting)
        self.shape = size, lower, upper

    @property
    def _pivots(self) -> Array:
        return self.entries.after(self.length)

    @property
    def _exchanged(self) -> Array:
        """Holds 1 if rows were exchanged in any lane."""
        return self._pivots.after(self._size)

    def at(self, pointer: ir.Value) -> BandFactors:
        """The same, as a function that is given the address of its storage sees it."""
        seen = copy(self)
        seen.entries = Array(self._emitter, pointer)
        return seen

    def position(self, i: _Indices, j: _Indices) -> _Indices:
        """Where the entry in row i and column j lies in `entries`."""
        return j * self._stride + i + self.margin

    def __getitem__(self, place: tuple[Integer, Integer]) -> Scalar:
        return self.entries[self.position(*place)]

    def __setitem__(self, place: tuple[Integer, Integer], value: Number) -> None:
        self.entries[self.position(*place)] = value

    def _each(self, start: Integer, stop: Integer) -> Iterable[Integer]:
        return self._emitter.each(start, stop, self._small)

    def _after(self, k: Integer, count: int, often: bool = True) -> Iterable[Integer]:
        """The `count` indices after k, or as many as there are."""
        if self._narrow and often:
            return [k + (1 + offset) for offset in range(count)]
        return self._each(k + 1, self._emitter.lesser(k + 1 + count, self._size))

    def clear(self) -> None:
        if not self._small:
            self.entries.clear(self.length)
            return
        for i in range(self.length):
            self.entries[i] = 0.0

    def factor(self) -> None:
        a, emitter, pivots = self, self._emitter, self._pivots
        best = Array.allocate(emitter, 2)
        self._exchanged[0] = 0.0
        for k in self._each(0, self._size):
            best[0], best[1] = _PIVOT_THRESHOLD * abs(a[k, k]), k
            for i in self._after(k, self._lower):
                larger = abs(a[i, k]) > best[0]
                best[1] = emitter.where(larger, i, best[1])
                best[0] = emitter.where(larger, abs(a[i, k]), best[0])
            pivots[k] = best[1]

            def exchange_rows(i: Integer, chosen: Mask, k: Integer = k) -> None:
                self._exchanged[0] = 1.0
                for j in self._after(k - 1, self._upper + 1, often=False):
                    _exchange(a.entries, a.position(k, j), a.position(i, j), chosen)

            self._for_pivots(k, exchange_rows)
            a[k, k] = reciprocal = 1 / a[k, k]
            for i in self._after(k, self._lower):
                a[i, k] *= reciprocal
            for j in self._after(k, self._upper):
                factor = a[k, j]
                with nullcontext() if self._small else emitter.branch(factor != 0):
                    for i in self._after(k, self._lower):
                        a[i, j] -= a[i, k] * factor

    def _for_pivots(self, k: Integer, exchange: Callable[[Integer, Mask], None]) -> None:
        """Call back with each row that some lane chose as its k-th pivot, and with those lanes."""
        emitter, pivot = self._emitter, self._pivots[k]
        with emitter.branch(pivot != k):
            for i in self._after(k, self._lower, often=False):
                chosen = pivot == i
                with emitter.branch(chosen):
                    exchange(i, chosen)

    def solve(self, x: Array) -> None:
        if not self._narrow:
            self._substitute(x)
            return
        emitter = self._emitter
        exchanged = emitter.any(self._exchanged[0] != 0)
        with emitter.branch(emitter.builder.not_(exchanged)):
            self._sweep(x, 1, self._lower)
            self._sweep(x, -1, self._own_upper)
        with emitter.branch(exchanged):
            self._substitute(x)

    def _substitute(self, x: Array) -> None:
        for k in self._each(0, self._size):

            def exchange_entries(i: Integer, chosen: Mask, k: Integer = k) -> None:
                _exchange(x, k, i, chosen)

            self._for_pivots(k, exchange_entries)
            factor = x[k]
            for i in self._after(k, self._lower, often=False):
                x[i] -= self[i, k] * factor
        for from_end in self._each(0, self._size):
            k = self._size - 1 - from_end
            x[k] = factor = x[k] * self[k, k]
            for i in self._each(k - self._emitter.lesser(k, self._upper), k):
                x[i] -= self[i, k] * factor

    def _sweep(self, x: Array, direction: int, width: int) -> None:
        """Half of `_substitute` if no rows were exchanged, with the next unknowns in registers."""
        first = 0 if direction > 0 else self._size - 1
        window = Array.allocate(self._emitter, width + 1)
        for i in range(width):
            window[i] = x[first + direction * i]
        for step in self._emitter.loop(0, self._size):
            k = first + step * direction
            window[width] = x[k + direction * width]
            x[k] = solved = window[0] if direction > 0 else window[0] * self[k, k]
            for i in range(1, width + 1):
                window[i - 1] = window[i] - self[k + direction * i, k] * solved


def _exchange(array: Array, first: Integer, second: Integer, mask: Mask) -> None:
    a, b, where = array[first], array[second], array.emitter.where
    array[first], array[second] = where(mask, b, a), where(mask, a, b)
