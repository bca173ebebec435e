"""The solvers of M − h (J ⊗ block) in compiled code, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from optcontrol.backends.llvm.emitter import Array
from optcontrol.backends.llvm.linear import callbacks
from optcontrol.backends.llvm.linear.banded import BandFactors
from optcontrol.backends.llvm.linear.blocks import PADDING, Integers
from optcontrol.backends.llvm.linear.dense import UNROLL_LIMIT
from optcontrol.backends.llvm.linear.multifrontal import Multifrontal
from optcontrol.backends.llvm.values import Integer, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector, components
from optcontrol.backends.operations import ShiftedSolver
from optcontrol.backends.sparse.bands import band_of
from optcontrol.backends.sparse.fronts import Fronts, pivot_columns
from optcontrol.backends.sparse.systems import ShiftedPattern
from optcontrol.graph.nodes import TooLargeError

_FEW_STATES, _FEW_DIAGONALS = 32, 10  # up to either, the band in SIMD lanes is the quickest
_MOST_STORED = 2**27  # numbers in the factors of one matrix
_BACKWARD_ERROR = 1e-9
_GOLDEN = (5**0.5 - 1) / 2


def solver_for(system: ShiftedPattern, entries: Array, kind: str, lasting: bool) -> ShiftedSolver:
    """`kind` is the name of a `LinearSolver`, "auto", or "python" for any that is called back."""
    size, pattern = system.size, system.pattern
    if kind == "python":
        return _CalledBack(system, entries)
    if kind == "dense" and system.states > _FEW_STATES:
        return _Sparse(system, entries, Fronts.dense(size, pattern))
    if kind != "sparse":
        lower, upper, ranks = band_of(system.states, system.state_pattern)
        if kind != "auto" or system.states <= _FEW_STATES or lower + upper <= _FEW_DIAGONALS:
            return _Banded(system, entries, lower, upper, ranks, lasting)
    preferred = np.isin(np.arange(len(pattern[0])), system.mass_entries)
    fronts = Fronts.of(size, pattern, pivot_columns(size, pattern, preferred), _MOST_STORED)
    if fronts is None and kind == "sparse":
        raise TooLargeError("Its sparse factors would need over 1 GiB. Use linear_solver='krylov'.")
    return _Sparse(system, entries, fronts) if fronts else _CalledBack(system, entries)


class _Solver:
    """The stages of a state are adjacent unknowns. `entries` are those of J."""

    def __init__(self, system: ShiftedPattern, entries: Array) -> None:
        self._system, self._entries, self._emitter = system, entries, entries.emitter

    def _each(self, count: int) -> Iterable[Integer]:
        return range(count) if self._system.size <= UNROLL_LIMIT else self._emitter.loop(0, count)

    def _assemble(self, out: Array, positions: np.ndarray, h: Number) -> None:
        """Add each entry of the system at its position, to zeros."""
        emitter, system = self._emitter, self._system
        for weight, targets in system.terms:
            place, factor = emitter.lookup(positions[targets]), -weight * h
            for k in self._each(len(targets)):
                out[place(k)] = factor * self._entries[k]
        values, place = system.mass_values, emitter.lookup(positions[system.mass_entries])
        for k in self._each(len(values)):
            out[place(k)] += (
                1.0 if (values == 1).all() else emitter.shared(emitter.table(values), k)
            )

    def _solved(
        self,
        vectors: Sequence[Vector],
        x: Array,
        ranks: tuple[np.ndarray, np.ndarray],
        solve: Callable[[], None],
    ) -> list[Any]:
        """Put the vectors in x in the order of the rows, solve, and read them by the columns."""
        emitter, stages = self._emitter, len(vectors)
        rows, columns = ([emitter.lookup(r[k::stages]) for k in range(stages)] for r in ranks)
        for i, values in components(vectors):
            for rank, value in zip(rows, values, strict=True):
                x[rank(i)] = value
        solve()

        def vector(rank: Callable[[Integer], Integer]) -> Vector:
            return Vector.of(emitter, self._system.states, lambda i: x[rank(i)])

        return [vector(rank) for rank in columns]


class _Banded(_Solver):
    def __init__(
        self,
        system: ShiftedPattern,
        entries: Array,
        lower: int,
        upper: int,
        ranks: np.ndarray | None,
        lasting: bool,
    ) -> None:
        super().__init__(system, entries)
        stages = system.size // system.states
        lower, upper = (stages * (width + 1) - 1 for width in (lower, upper))
        self._factors = BandFactors(self._emitter, system.size, lower, upper, lasting)
        ranks = np.arange(system.states) if ranks is None else ranks
        self._ranks = (stages * ranks[:, None] + np.arange(stages)).ravel()

    def _run(self, name: str, work: Callable[..., None], *arrays: Array) -> None:
        """Large matrices are solved by a subroutine, and so are the many that a DAE has."""
        emitter, system = self._emitter, self._system
        plain = len(system.mass_values) == system.size and (system.mass_values == 1).all()
        if system.size <= UNROLL_LIMIT and plain:
            work(self._factors, *arrays)
            return

        def body(storage: ir.Value, *pointers: ir.Value) -> None:
            work(self._factors.at(storage), *(Array(emitter, x) for x in pointers))

        pointers = [x.pointer for x in (self._factors.entries, *arrays)]
        emitter.subroutine((self._factors.shape, name), body, pointers, inline=False)

    def setup(self, h: Any, rows: Any = True) -> None:
        factors, (i, j) = self._factors, self._system.pattern
        factors.clear()
        self._assemble(factors.entries, factors.position(self._ranks[i], self._ranks[j]), h)
        self._run("factor", BandFactors.factor)

    def solve(self, vectors: Sequence[Any]) -> list[Any]:
        size, margin = self._system.size, self._factors.margin
        x = Array.allocate(self._emitter, size + 2 * margin, size <= UNROLL_LIMIT).after(margin)
        ranks = self._ranks, self._ranks
        return self._solved(vectors, x, ranks, lambda: self._run("solve", BandFactors.solve, x))


class _CalledBack(_Solver):
    """Takes the lanes one at a time, and hands each one's matrix to Python."""

    _by_superlu = False

    def __init__(self, system: ShiftedPattern, entries: Array, length: int = 1) -> None:
        """Each lane has `length` numbers of storage."""
        super().__init__(system, entries)
        emitter, self._count = self._emitter, len(system.pattern[0])
        self._values = Array.allocate(emitter, self._count, on_stack=False)
        self._length, self._storage = length, Array.allocate(emitter, length, on_stack=False)
        self._ranks = np.arange(system.size), np.arange(system.size)

    def _lanes(
        self, array: Array, count: int, rows: Any = True
    ) -> Iterator[tuple[Array, Array, Integer]]:
        """For each lane its storage, its part of an array (changed in place) and its number."""
        emitter = self._emitter
        if emitter.lanes == 1:
            yield self._storage, array, 0
            return
        own = emitter.allocate(emitter.real, count // emitter.lanes + PADDING + 1, on_stack=False)
        for lane in emitter.loop(0, emitter.lanes):
            with emitter.branch(emitter.lane(emitter.mask(rows).ir, lane)):
                one = emitter.with_lanes(1)
                spread, packed = (
                    Array(one, emitter.offset(array.pointer, lane), emitter.lanes),
                    Array(one, own),
                )
                for i in one.loop(0, count):
                    packed[i] = spread[i]
                yield Array(one, self._storage.pointer).after(lane * self._length), packed, lane
                for i in one.loop(0, count):
                    spread[i] = packed[i]

    def setup(self, h: Any, rows: Any = True) -> None:
        emitter = self._emitter
        self._values.clear(self._count)
        self._assemble(self._values, np.arange(self._count), h)
        for storage, values, lane in self._lanes(self._values, self._count, rows):
            self._factor(
                storage, values, Scalar(values.emitter, emitter.lane(emitter.scalar(h).ir, lane))
            )

    def solve(self, vectors: Sequence[Any]) -> list[Any]:
        size = self._system.size
        x = Array.allocate(self._emitter, size + PADDING, on_stack=False)

        def solve() -> None:
            for storage, own, _ in self._lanes(x, size):
                self._solve(storage, own)

        return self._solved(vectors, x, self._ranks, solve)

    def _factor(self, storage: Array, values: Array, h: Scalar) -> None:
        one, system = storage.emitter, self._system
        tables = system.column_starts(), system.pattern[0]
        arguments = [storage.pointer, one.integer(int(self._by_superlu)), one.integer(system.size)]
        arguments += [*(Integers.constant(one, x).pointer for x in tables), values.pointer]
        arguments += [one.scalar(h * part).ir for part in (system.weight.real, system.weight.imag)]
        one.call_external(callbacks.PREFIX + "setup", arguments, ir.VoidType())

    def _solve(self, storage: Array, x: Array) -> None:
        one = storage.emitter
        arguments = [storage.pointer, one.integer(self._system.size), x.pointer]
        one.call_external(callbacks.PREFIX + "solve", arguments, ir.VoidType())


class _Sparse(_CalledBack):
    """The order of the pivots is planned from the pattern alone, so the numbers may not suit it.

    Each factorisation is therefore tried on one system. If its backward error is large, SuperLU
    takes over until the next.
    """

    _by_superlu = True

    def __init__(self, system: ShiftedPattern, entries: Array, fronts: Fronts) -> None:
        emitter = entries.emitter
        self._fronts, self._lu = fronts, Multifrontal(emitter, fronts)
        super().__init__(system, entries, self._lu.length + 1)
        self._ranks = fronts.row_ranks, fronts.column_ranks
        # The lanes take turns with these, so one lane's worth serves them all.
        self._scratch, self._trial, self._bounds = (
            emitter.allocate(emitter.real, -(-count // emitter.lanes), on_stack=False)
            for count in (self._lu.scratch_length, system.size + PADDING, 2 * system.size)
        )

    def _factor(self, storage: Array, values: Array, h: Scalar) -> None:
        one, place = storage.emitter, storage.emitter.lookup(self._fronts.positions)
        storage.clear(self._fronts.factor_size)
        for k in one.loop(0, self._count):
            storage[place(k)] = values[k]
        self._lu.factor(storage, Array(one, self._scratch))
        storage[self._lu.length] = faults = self._inaccurate_rows(storage, values)
        with one.branch(faults != 0):
            super()._factor(storage, values, h)

    def _inaccurate_rows(self, storage: Array, values: Array) -> Scalar:
        """Solve Ax = Au for an uneven u, and count the rows with |A(x − u)| > ε |A| |u|."""
        one, size = storage.emitter, self._system.size
        x, bounds = Array(one, self._trial), Array(one, self._bounds)
        residuals, faults = bounds.after(size), Array.allocate(one, 1)
        row, column = (
            one.lookup(r[x]) for r, x in zip(self._ranks, self._system.pattern, strict=True)
        )

        def uneven(j: Integer) -> Scalar:
            turns = one.scalar(j) * _GOLDEN
            return 1 + turns - Scalar(one, one.intrinsic("floor", turns.ir))

        x.clear(size + PADDING)
        bounds.clear(2 * size)
        for k in one.loop(0, self._count):
            term = values[k] * uneven(column(k))
            x[row(k)] += term
            bounds[row(k)] += abs(term)
        self._lu.solve(storage, Array(one, self._scratch), x)
        for k in one.loop(0, self._count):
            residuals[row(k)] += values[k] * (x[column(k)] - uneven(column(k)))
        faults[0] = 0.0
        for i in one.loop(0, size):
            faults[0] += one.where(abs(residuals[i]) <= _BACKWARD_ERROR * bounds[i], 0.0, 1.0)
        return faults[0]

    def _solve(self, storage: Array, x: Array) -> None:
        one, size = storage.emitter, self._system.size
        faults, natural = storage[self._lu.length], Array(one, self._trial)
        with one.branch(faults == 0):
            self._lu.solve(storage, Array(one, self._scratch), x)
        with one.branch(faults != 0):
            row, column = map(one.lookup, self._ranks)
            for i in one.loop(0, size):
                natural[i] = x[row(i)]
            super()._solve(storage, natural)
            for i in one.loop(0, size):
                x[column(i)] = natural[i]
