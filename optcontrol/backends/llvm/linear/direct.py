"""Direct solvers that take one lane at a time: the multifrontal LU, and those in Python."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.ir import VOID
from optcontrol.backends.llvm.linear import callbacks
from optcontrol.backends.llvm.linear.blocks import PADDING, scratch
from optcontrol.backends.llvm.linear.multifrontal import Multifrontal
from optcontrol.backends.llvm.values import Integer, Scalar
from optcontrol.backends.sparse.fronts import Fronts
from optcontrol.backends.sparse.systems import ShiftedPattern

_BACKWARD_ERROR = 1e-9
_GOLDEN = (5**0.5 - 1) / 2


class LaneSolver(Protocol):
    """The arrays that it is given are one lane's, with their numbers adjacent."""

    length: int
    """Of each lane's storage."""
    ranks: tuple[np.ndarray, np.ndarray]
    """Where it wants each row of the right-hand side, and where it leaves each unknown."""

    def factor(self, storage: Array, values: Array, h: Scalar, lane: Integer) -> None: ...

    def solve(self, storage: Array, x: Array, lane: Integer) -> None:
        """In place."""


class CalledBack:
    """Hands the matrix to the solve's `LinearSolver` in Python, or to SuperLU."""

    length = 1

    def __init__(self, system: ShiftedPattern, by_superlu: bool = False) -> None:
        self._system, self._by_superlu = system, by_superlu
        self.ranks = np.arange(system.size), np.arange(system.size)

    def factor(self, storage: Array, values: Array, h: Scalar, lane: Integer) -> None:
        one, system = storage.emitter, self._system
        tables = system.column_starts(), system.pattern[0]
        arguments = [storage.pointer, one.integer(int(self._by_superlu)), one.integer(system.size)]
        arguments += [*map(one.indices, tables), values.pointer]
        arguments += [one.scalar(h * part).ir for part in (system.weight.real, system.weight.imag)]
        one.call_external(callbacks.PREFIX + "setup", arguments, VOID)

    def solve(self, storage: Array, x: Array, lane: Integer) -> None:
        one = storage.emitter
        arguments = [storage.pointer, one.integer(self._system.size), x.pointer]
        one.call_external(callbacks.PREFIX + "solve", arguments, VOID)


class SparseLU:
    """The order of the pivots is planned from the pattern alone, so the numbers may not suit it.

    Each factorisation is therefore tried on one system. If its backward error is large, SuperLU
    takes over until the next.
    """

    def __init__(self, emitter: Emitter, system: ShiftedPattern, fronts: Fronts) -> None:
        self._system, self._fronts, self._lu = system, fronts, Multifrontal(emitter, fronts)
        self._superlu = CalledBack(system, by_superlu=True)
        self.length, self.ranks = self._lu.length + 1, (fronts.row_ranks, fronts.column_ranks)
        lengths = self._lu.scratch_length, system.size + PADDING, 2 * system.size
        self._scratch, self._trial, self._bounds = (scratch(emitter, n) for n in lengths)

    def _entries(self, values: Array) -> Iterator[tuple[Integer, Integer, Scalar]]:
        """Each with the ranks of its row and its column."""
        one, pairs = values.emitter, zip(self.ranks, self._system.pattern, strict=True)
        row, column = (one.lookup(ranks[indices]) for ranks, indices in pairs)
        for k in one.loop(0, len(self._fronts.positions)):
            yield row(k), column(k), values[k]

    def factor(self, storage: Array, values: Array, h: Scalar, lane: Integer) -> None:
        one, positions = storage.emitter, self._fronts.positions
        storage.clear(self._fronts.factor_size)
        for k in one.loop(0, len(positions)):
            storage[one.lookup(positions)(k)] = values[k]
        self._lu.factor(storage, Array(one, self._scratch))
        storage[self._lu.length] = faults = self._inaccurate_rows(storage, values)
        with one.branch(faults != 0):
            self._superlu.factor(storage, values, h, lane)

    def _inaccurate_rows(self, storage: Array, values: Array) -> Scalar:
        """Solve Ax = Au for an uneven u, and count the rows with |A(x − u)| > ε |A| |u|."""
        one, size = storage.emitter, self._system.size
        x, bounds = Array(one, self._trial), Array(one, self._bounds)
        residuals, faults = bounds.after(size), Array.allocate(one, 1)

        def uneven(j: Integer) -> Scalar:
            turns = one.scalar(j) * _GOLDEN
            return 1 + turns - Scalar(one, one.intrinsic("floor", turns.ir))

        x.clear(size + PADDING)
        bounds.clear(2 * size)
        for i, j, entry in self._entries(values):
            x[i] += (term := entry * uneven(j))
            bounds[i] += abs(term)
        self._lu.solve(storage, Array(one, self._scratch), x)
        for i, j, entry in self._entries(values):
            residuals[i] += entry * (x[j] - uneven(j))
        faults[0] = 0.0
        for i in one.loop(0, size):
            faults[0] += one.where(abs(residuals[i]) <= _BACKWARD_ERROR * bounds[i], 0.0, 1.0)
        return faults[0]

    def solve(self, storage: Array, x: Array, lane: Integer) -> None:
        one, size = storage.emitter, self._system.size
        faults, natural = storage[self._lu.length], Array(one, self._trial)
        with one.branch(faults == 0):
            self._lu.solve(storage, Array(one, self._scratch), x)
        with one.branch(faults != 0):
            row, column = map(one.lookup, self.ranks)
            for i in one.loop(0, size):
                natural[i] = x[row(i)]
            self._superlu.solve(storage, natural, lane)
            for i in one.loop(0, size):
                x[column(i)] = natural[i]
