"""The solvers of M − h (J ⊗ block) in compiled code, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array
from optcontrol.backends.llvm.linear.banded import BandFactors
from optcontrol.backends.llvm.linear.blocks import PADDING, scratch
from optcontrol.backends.llvm.linear.dense import UNROLL_LIMIT
from optcontrol.backends.llvm.linear.direct import CalledBack, LaneSolver, SparseLU
from optcontrol.backends.llvm.linear.iterative import IterativeFirst
from optcontrol.backends.llvm.values import Integer, Mask, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector, components
from optcontrol.backends.operations import ShiftedSolver
from optcontrol.backends.sparse.bands import band_of
from optcontrol.backends.sparse.fronts import Fronts, pivot_columns
from optcontrol.backends.sparse.systems import ShiftedPattern
from optcontrol.graph.nodes import TooLargeError

_FEW_STATES, _FEW_DIAGONALS = 32, 10  # up to either, the band in SIMD lanes is the quickest
_MOST_STORED = 2**27  # numbers in the factors of one matrix


def solver_for(
    system: ShiftedPattern,
    entries: Array,
    kind: str,
    lasting: bool,
    tolerances: Array | None = None,
) -> ShiftedSolver:
    """`kind` is the name of a `LinearSolver`, "auto", or "python" for any that is called back.

    With the states' `tolerances`, its solves need only be good enough for Newton's iteration.
    """
    emitter, size, pattern = entries.emitter, system.size, system.pattern
    if kind == "python":
        return _ByLane(system, entries, CalledBack(system))
    if kind == "dense" and system.states > _FEW_STATES:
        return _ByLane(system, entries, SparseLU(emitter, system, Fronts.dense(size, pattern)))
    if kind != "sparse":
        lower, upper, ranks = band_of(system.states, system.state_pattern)
        few = _FEW_STATES if emitter.lanes == 1 else 2 * _FEW_STATES
        if kind != "auto" or system.states <= few or lower + upper <= _FEW_DIAGONALS:
            return _Banded(system, entries, lower, upper, ranks, lasting)
    preferred = np.isin(np.arange(len(pattern[0])), system.mass_entries)
    fronts = Fronts.of(size, pattern, pivot_columns(size, pattern, preferred), _MOST_STORED)
    if fronts is None and kind == "sparse":
        raise TooLargeError("Its sparse factors would need over 1 GiB. Use linear_solver='krylov'.")
    solver: LaneSolver = SparseLU(emitter, system, fronts) if fronts else CalledBack(system)
    if kind == "auto" and tolerances:
        cost = fronts.cost_per_solve if fronts else math.inf
        solver = IterativeFirst.if_cheaper(system, solver, tolerances, cost)
    return _ByLane(system, entries, solver)


class _Solver:
    """The stages of a state are adjacent unknowns. `entries` are those of J."""

    def __init__(self, system: ShiftedPattern, entries: Array) -> None:
        self._system, self._entries, self._emitter = system, entries, entries.emitter

    def _each(self, count: int) -> Iterable[Integer]:
        return self._emitter.each(0, count, self._system.size <= UNROLL_LIMIT)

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

        found = [vector(rank) for rank in columns]
        in_order = (np.diff(ranks[1]) == 1).all()  # else reading them again and again is slow
        return (
            found if in_order or self._system.states <= _FEW_STATES else [y.copy() for y in found]
        )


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


class _ByLane(_Solver):
    """Takes the lanes one at a time."""

    def __init__(self, system: ShiftedPattern, entries: Array, solver: LaneSolver) -> None:
        super().__init__(system, entries)
        self._solver, self._count = solver, len(system.pattern[0])
        self._emitter.has_long_loops = True
        self._values = Array.allocate(self._emitter, self._count, on_stack=False)
        self._storage = Array.allocate(self._emitter, solver.length, on_stack=False)

    def _lanes(
        self, array: Array, count: int, rows: Mask | bool = True
    ) -> Iterator[tuple[Array, Array, Integer]]:
        """For each lane its storage, its part of an array (changed in place) and its number."""
        emitter = self._emitter
        if emitter.lanes == 1:
            yield self._storage, array, 0
            return
        own = scratch(emitter, count + PADDING)
        for lane in emitter.loop(0, emitter.lanes):
            with emitter.branch(emitter.lane(emitter.mask(rows).ir, lane)):
                one = emitter.with_lanes(1)
                packed, storage = Array(one, own), Array(one, self._storage.pointer)
                spread = Array(one, emitter.offset(array.pointer, lane), emitter.lanes)
                for i in one.loop(0, count):
                    packed[i] = spread[i]
                yield storage.after(lane * self._solver.length), packed, lane
                for i in one.loop(0, count):
                    spread[i] = packed[i]

    def setup(self, h: Any, rows: Any = True) -> None:
        emitter = self._emitter
        self._values.clear(self._count)
        self._assemble(self._values, np.arange(self._count), h)
        for storage, values, lane in self._lanes(self._values, self._count, rows):
            own = Scalar(values.emitter, emitter.lane(emitter.scalar(h).ir, lane))
            self._solver.factor(storage, values, own, lane)

    def solve(self, vectors: Sequence[Any]) -> list[Any]:
        size = self._system.size
        x = Array.allocate(self._emitter, size + PADDING, on_stack=False)

        def solve() -> None:
            for storage, own, lane in self._lanes(x, size):
                self._solver.solve(storage, own, lane)

        return self._solved(vectors, x, self._solver.ranks, solve)
