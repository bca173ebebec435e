"""BiCGStab (van der Vorst, SIAM J. Sci. Stat. Comput. 13, 1992) ahead of a costly factorisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.blocks import PADDING, scratch
from optcontrol.backends.llvm.linear.direct import LaneSolver
from optcontrol.backends.llvm.values import Index, Integer, Scalar, larger_magnitude
from optcontrol.backends.sparse.bands import Diagonals
from optcontrol.backends.sparse.systems import ShiftedPattern

_RESIDUAL = 0.05  # of the solution, which is enough for Newton's iteration
_PER_UNKNOWN = 2.0  # nanoseconds in an iteration, beside its two products
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 6.0, 1000.0
_CREDIT = 2.0  # solves' worth of iterations that a new matrix starts with

_Fold = Callable[[Scalar, Scalar], Scalar]


class IterativeFirst:
    """Solves I − hJ, scaled by its diagonal, and factors only once that has cost more.

    Each solve earns a `budget` of iterations. When the balance is spent, the `direct` solver takes
    over until the next matrix. It also takes the lanes whose `tolerances` are 0.

    If J is dissipative, the error is no larger than the residual. So the iteration stops once that
    is small beside the solution, with both measured in each state's tolerance. Adding the last
    residual to the solution keeps linear invariants to rounding: if cJ = 0, then c·x = c·b.
    """

    def __init__(
        self,
        system: ShiftedPattern,
        direct: LaneSolver,
        tolerances: Array,
        layout: Diagonals,
        budget: float,
    ) -> None:
        self._system, self._direct, self._layout = system, direct, layout
        self._tolerances, self._budget = tolerances, budget
        self._size, self._count = system.size, len(system.pattern[0])
        self.length = 2 + 2 * self._size + self._count + layout.length + direct.length
        self.ranks = np.arange(self._size), np.arange(self._size)
        self._margin = max(map(abs, layout.offsets)) + PADDING  # zeros, beside each vector
        self._scratch = scratch(tolerances.emitter, 5 * self._size + 6 * self._margin)

    @classmethod
    def if_cheaper(
        cls, system: ShiftedPattern, direct: LaneSolver, tolerances: Array, cost: float
    ) -> LaneSolver:
        """`cost` is that of a direct solve in nanoseconds, with its share of the factorisation."""
        layout = Diagonals.of(system.size, system.pattern)
        budget = min(cost / (2 * layout.cost + _PER_UNKNOWN * system.size), _MOST_ITERATIONS)
        worthwhile = budget >= _FEWEST_ITERATIONS
        return cls(system, direct, tolerances, layout, budget) if worthwhile else direct

    def _parts(self, storage: Array) -> list[Array]:
        """(h, balance), the reciprocals of the diagonal and of the tolerances, the matrix as it was
        given and as it is scaled, and the direct solver's storage."""
        lengths = 0, 2, self._size, self._size, self._count, self._layout.length
        return [storage.after(int(start)) for start in np.cumsum(lengths)]

    def _vector(self, space: Array, number: int) -> Array:
        return space.after(self._margin + number * (self._size + self._margin))

    def factor(self, storage: Array, values: Array, h: Scalar, lane: Integer) -> None:
        one, system, wide = storage.emitter, self._system, self._tolerances
        state, reciprocals, weights, given, scaled, _ = self._parts(storage)
        tolerances = Array(one, one.offset(wide.pointer, lane), wide.stride)
        diagonal = one.lookup(system.mass_entries)
        own = one.lookup(np.arange(self._size) // (self._size // system.states))
        for i in one.loop(0, self._size):
            reciprocals[i], weights[i] = 1 / values[diagonal(i)], 1 / tolerances[own(i)]
        place, column = one.lookup(self._layout.positions), one.lookup(system.pattern[1])
        for k in one.loop(0, self._count):
            given[k], scaled[place(k)] = values[k], values[k] * reciprocals[column(k)]
        state[0], state[1] = h, one.where(tolerances[0] > 0, _CREDIT * self._budget, 0.0)

    def solve(self, storage: Array, x: Array, lane: Integer) -> None:
        """The balance is 0 if the factors are due, and negative once they are made."""
        one = storage.emitter
        state, _, _, given, _, factors = self._parts(storage)
        with one.branch(state[1] > 0):
            arguments = [storage.pointer, x.pointer, self._scratch]
            one.subroutine(self, lambda *at: self._iterate(one, *at), arguments, inline=False)
        with one.branch(state[1] == 0):
            self._direct.factor(factors, given, state[0], lane)
            state[1] = -1.0
        with one.branch(state[1] < 0):
            row, column = map(one.lookup, self._direct.ranks)
            ranked = self._vector(Array(one, self._scratch), 0)
            for i in one.loop(0, self._size):
                ranked[row(i)] = x[i]
            self._direct.solve(factors, ranked, lane)
            for i in one.loop(0, self._size):
                x[i] = ranked[column(i)]

    def _iterate(self, one: Emitter, *pointers: ir.Value) -> None:
        """b becomes the solution, or stays as it is if the balance runs out."""
        storage, b, space = (Array(one, pointer) for pointer in pointers)
        state, reciprocals, weights, _, scaled, _ = self._parts(storage)
        x, r, p, v, t = (self._vector(space, k) for k in range(5))
        numbers = Array.allocate(one, 3)  # ρ = b·r, whether it is unsolved, and the balance

        def fold(terms: Callable[[Index], Sequence[Scalar]], *ways: _Fold) -> list[Scalar]:
            """Several reductions in one loop."""
            totals = Array.allocate(one, len(ways))
            for k in range(len(ways)):
                totals[k] = 0.0
            for i in one.loop(0, self._size):
                for k, (way, term) in enumerate(zip(ways, terms(i), strict=True)):
                    totals[k] = way(totals[k], term)
            return [totals[k] for k in range(len(ways))]

        def multiply(*vectors: Array) -> None:
            def body(*at: ir.Value) -> None:
                self._multiply(*(Array(one, pointer) for pointer in at))

            arguments = [x.pointer for x in (scaled, *vectors)]
            one.subroutine((self, "product"), body, arguments, inline=False)

        def start(i: Index) -> list[Scalar]:
            x[i], r[i], p[i] = 0.0, b[i], b[i]
            return [b[i] * b[i], abs(b[i])]

        def advance(i: Index) -> list[Scalar]:
            x[i] += alpha * p[i] + omega * r[i]
            r[i] -= omega * t[i]
            return [b[i] * r[i], abs(r[i] * weights[i]), abs(x[i] * reciprocals[i] * weights[i])]

        numbers[0], numbers[1] = fold(start, _sum, larger_magnitude)
        numbers[2] = state[1] + self._budget
        with one.repeat(lambda: (numbers[1] > 0) & (numbers[2] > 1)):
            multiply(p, v)
            alpha = numbers[0] / fold(lambda i: [b[i] * v[i]], _sum)[0]
            for i in one.loop(0, self._size):
                r[i] -= alpha * v[i]
            multiply(r, t)
            overlap, square = fold(lambda i: [t[i] * r[i], t[i] * t[i]], _sum, _sum)
            omega = overlap / (square + 1e-300)
            rho, left, size = fold(advance, _sum, larger_magnitude, larger_magnitude)
            beta = (rho / numbers[0]) * (alpha / omega)
            for i in one.loop(0, self._size):
                p[i] = r[i] + beta * (p[i] - omega * v[i])
            numbers[0], numbers[1] = rho, one.where(left <= _RESIDUAL * size, 0.0, 1.0)
            numbers[2] = one.where(size < math.inf, numbers[2] - 1, 0.0)
        state[1] = one.where(numbers[1] > 0, 0.0, numbers[2])
        with one.branch((numbers[1] == 0) & (numbers[2] > 0)):
            for i in one.loop(0, self._size):
                b[i] = x[i] * reciprocals[i] + r[i]

    def _multiply(self, entries: Array, x: Array, product: Array) -> None:
        one, size, (offsets, rest, *_) = x.emitter, self._size, self._layout
        for i in one.loop(0, size):
            terms = (entries[i + k * size] * x[i + offset] for k, offset in enumerate(offsets))
            product[i] = sum(terms)
        (row, column), others = map(one.lookup, rest), entries.after(len(offsets) * size)
        for k in one.loop(0, len(rest[0])):
            product[row(k)] += others[k] * x[column(k)]


def _sum(a: Scalar, b: Scalar) -> Scalar:
    """In any order, so that the loop runs in SIMD lanes."""
    return Scalar(a.emitter, a.emitter.builder.fadd(a.ir, b.ir, flags="contract reassoc"))
