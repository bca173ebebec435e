"""The frontal LDLᵀ factorisation of a sparse, symmetric, indefinite matrix, with its inertia.

The columns are added to a small dense *front* in a given order, and each unknown leaves it once its
column is complete and offers a stable pivot (Irons, 1970; Duff and Reid, 1983). Where no diagonal
entry is large enough, a Jacobi rotation of two unknowns makes one, in place of a 2 × 2 pivot. It
suits long, thin structures such as a chain of stages, to which a few unknowns may be common.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Counter, Emitter, Integers
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of, register_width
from optcontrol.backends.llvm.ir import INTEGER, POINTER, Value
from optcontrol.backends.llvm.values import Index, Scalar

_THRESHOLD = 1e-3  # the least ratio of a pivot to the rest of its column
_SINGULAR = 1e-40
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Pattern(NamedTuple):
    """The lower triangle by columns, with the unknowns numbered in the order of elimination."""

    order: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    sources: np.ndarray
    """Which of the given entries each is."""
    width: int
    """The most incomplete unknowns that the front holds at once."""

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, order: np.ndarray) -> Pattern:
        """Entries may lie in either triangle, and add up. One in a negative row is left out."""
        size, kept = len(order), np.flatnonzero(rows >= 0)
        place = np.empty_like(order)
        place[order] = steps = np.arange(size)
        i, j = place[rows[kept]], place[columns[kept]]
        late, early, arrival = np.maximum(i, j), np.minimum(i, j), steps.copy()
        np.minimum.at(arrival, late, early)
        width = int((np.bincount(arrival, minlength=size).cumsum() - steps).max())
        by_column = np.argsort(early.astype(np.min_scalar_type(size)), kind="stable")
        starts = np.append(0, np.bincount(early, minlength=size).cumsum())
        return cls(order, starts, late[by_column], kept[by_column], width)


class SymmetricFactors:
    """The factors of one matrix at a time, of a given pattern."""

    def __init__(self, pattern: Pattern) -> None:
        size, lanes = len(pattern.order), register_width()
        waiting = pattern.width + 8  # complete unknowns that may wait for a pivot
        stride = lanes * (1 + (pattern.width + waiting + 1) // lanes)
        self._arrays = (
            *pattern[:4],
            *(np.empty(k, np.int64) for k in (size, size, stride, stride, 3 * size)),
            *(np.empty(k) for k in (4 * size, (stride + 2) * stride, size * stride)),
        )
        self._frame = np.array([size, stride, waiting, *map(address_of, self._arrays)], np.int64)
        self._factor, self._solve, _ = _kernels()

    def factor(self, entries: np.ndarray) -> int:
        """The number of negative eigenvalues, or −1 if the matrix is singular or not finite."""
        return self._factor(address_of(self._frame), address_of(entries))

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Overwrite a contiguous vector of floats with the inverse times it."""
        self._solve(address_of(self._frame), address_of(vector))
        return vector


@cache
def _kernels() -> tuple[Callable[[int, int], int], Callable[[int, int], int], NativeCode]:
    def write() -> tuple[Emitter, Facts]:
        emitter = Emitter(1)
        for name, body in (("factor", _Front.factor), ("solve", _Front.solve)):
            with emitter.function(name, INTEGER, [POINTER, POINTER]) as function:
                result = body(_Front(emitter, function.args[0]), Array(emitter, function.args[1]))
                emitter.builder.ret(emitter.integer(result))
        return emitter, {}

    code = NativeCode("frontal", write)
    return _KERNEL(code.address("factor")), _KERNEL(code.address("solve")), code


class _Front:
    """Writes the kernels. The front is stored whole, and is zero beyond its size.

    Each step of the elimination is logged: the front's size and the two slots that were rotated;
    the cosine, the sine and the pivot's reciprocal; and the column of L.
    """

    def __init__(self, emitter: Emitter, frame: Value) -> None:
        self._emitter, self._wide = emitter, emitter.with_lanes(register_width())
        table = Integers(emitter, frame)
        self._count, self._stride, self._most_waiting = table[0], table[1], table[2]
        arrays = [emitter.builder.inttoptr(table[k].ir, POINTER) for k in range(3, 15)]
        integers = [Integers(emitter, x) for x in arrays[:9]]
        self._order, self._starts, self._rows, self._sources = integers[:4]
        self._arrivals, self._slots, self._occupants, self._waiting, self._moves = integers[4:]
        self._numbers, self._matrix, self._columns = (Array(emitter, x) for x in arrays[9:])
        self._size, self._arrived, self._step, self._stored, self._negative, self._singular = (
            Counter(emitter, 0) for _ in range(6)
        )

    def _row(self, slot: Index | int) -> Array:
        """Two rows of scratch space come first."""
        return self._matrix.after((slot + 2) * self._stride)

    def _vectors(self, *rows: Array) -> Iterator[list[Array]]:
        """Loop over the front's size, with a SIMD register's worth of each row."""
        for k in self._emitter.loop(0, self._size.get(), self._wide.lanes):
            yield [Array(self._wide, row.after(k).pointer) for row in rows]

    def _splat(self, x: Scalar) -> Scalar:
        return Scalar(self._wide, self._wide.splat(x.ir))

    def factor(self, entries: Array) -> Index:
        emitter, waiting = self._emitter, Counter(self._emitter, 0)
        self._matrix.clear((self._stride + 2) * self._stride)
        for unknown in emitter.loop(0, self._count):
            self._slots[unknown] = -1
        for unknown in emitter.loop(0, self._count):
            j = self._slot(unknown)
            for k in emitter.loop(self._starts[unknown], self._starts[unknown + 1]):
                i = self._slot(self._rows[k])
                self._row(i)[j] = self._row(j)[i] = self._row(j)[i] + entries[self._sources[k]]
            self._waiting[waiting.get()] = unknown
            waiting.set(waiting.get() + 1)
            self._eliminate(waiting, last=self._count - 2 < unknown)
        failed = 0 - self._singular.get() < 0
        return Index(emitter, emitter.builder.select(failed, INTEGER(-1), self._negative.get().ir))

    def _slot(self, unknown: Index) -> Index:
        with self._emitter.branch(self._slots[unknown] < 0):
            self._slots[unknown], self._occupants[self._size.get()] = self._size.get(), unknown
            self._arrivals[self._arrived.get()] = self._order[unknown]
            self._size.add(1)
            self._arrived.add(1)
        return self._slots[unknown]

    def _eliminate(self, waiting: Counter, last: Value) -> None:
        """Try the newest complete unknown, and the others if that changed the front.

        A poor pivot is taken at the end, and by the oldest when too many wait.
        """
        emitter, builder, newest = self._emitter, self._emitter.builder, waiting.get() - 1
        untried, crowded = Counter(emitter, waiting.get()), self._most_waiting < waiting.get()
        with emitter.repeat(lambda: 0 - untried.get() < 0):
            untried.add(-1)
            k = untried.get()
            a = self._slots[self._waiting[k]]
            b, turn = self._choose_pivot(a, waiting.get())
            forced = builder.or_(last, builder.and_(crowded, k < 1))
            with emitter.branch(builder.or_(forced, (turn[4] > 0).ir)):
                self._pivot(a, b, turn)
                waiting.add(-1)
                for later in emitter.loop(k, waiting.get()):
                    self._waiting[later] = self._waiting[later + 1]
            unchanged = builder.and_(newest < waiting.get(), newest - 1 < k)
            with emitter.branch(builder.and_(unchanged, builder.not_(crowded))):
                untried.set(0)

    def _choose_pivot(self, a: Index, waiting: Index) -> tuple[Index, Array]:
        """A partner for slot a, or a itself; and the cosine, the sine, the two eigenvalues, and
        whether the first is a stable pivot. Its column is left in the first row of scratch space.
        """
        emitter, partner = self._emitter, Counter(self._emitter, a)
        turn, own, largest = Array.allocate(emitter, 5), self._row(a), Array.allocate(emitter, 1)
        turn[0], turn[1], turn[2], turn[3], largest[0] = 1.0, 0.0, own[a], own[a], 0.0
        self._test(a, a, turn)
        with emitter.branch(turn[4] == 0):
            for k in emitter.loop(0, waiting):
                slot = self._slots[self._waiting[k]]
                with emitter.branch((abs(own[slot]) > largest[0]) & (emitter.scalar(slot) != a)):
                    largest[0] = abs(own[slot])
                    partner.set(slot)
            with emitter.branch(largest[0] > 0):
                b = partner.get()
                coupling, other = own[b], self._row(b)[b]
                half = 0.5 * (own[a] - other)
                root = abs(half) + self._root(half * half + coupling * coupling)
                tangent = coupling / emitter.where(half < 0, -root, root)
                cosine = 1 / self._root(1 + tangent * tangent)
                first, second = own[a] + tangent * coupling, other - tangent * coupling
                swap = abs(first) < abs(second)
                turn[0] = emitter.where(swap, -tangent * cosine, cosine)
                turn[1] = emitter.where(swap, cosine, tangent * cosine)
                turn[2], turn[3] = (
                    emitter.where(swap, *x) for x in ((second, first), (first, second))
                )
                self._test(a, b, turn)
        return partner.get(), turn

    def _root(self, x: Scalar) -> Scalar:
        return Scalar(self._emitter, self._emitter.intrinsic("sqrt", x.ir))

    def _test(self, a: Index, b: Index, turn: Array) -> None:
        """The entries at a and b are no larger than the pivot, so they may stay in the column."""
        cosine, sine, bound = map(self._splat, (turn[0], turn[1], abs(turn[2]) / _THRESHOLD))
        excess = Array.allocate(self._wide, 1)
        excess[0] = 0.0
        for column, first, second in self._vectors(self._row(-2), self._row(a), self._row(b)):
            column[0] = value = cosine * first[0] + sine * second[0]
            excess[0] = self._wide.where(abs(value) > bound, 1.0, excess[0])
        turn[4] = 1.0
        with self._emitter.branch(self._wide.any(excess[0] > 0)):
            turn[4] = 0.0

    def _pivot(self, a: Index, b: Index, turn: Array) -> None:
        """Rotate, move the last slot into a, and subtract the pivot's outer product."""
        emitter, column, step = self._emitter, self._row(-2), self._step.get()
        column[a] = column[b] = 0.0
        with emitter.branch(emitter.scalar(a) != b):
            cosine, sine = self._splat(turn[0]), self._splat(turn[1])
            for first, second in self._vectors(self._row(a), self._row(b)):
                second[0] = cosine * second[0] - sine * first[0]
            self._row(b)[b] = turn[3]
            for i in emitter.loop(0, self._size.get()):
                self._row(i)[b] = self._row(b)[i]
        last = self._size.get() - 1
        for i in emitter.loop(0, last + 1):
            self._row(i)[a] = self._row(i)[last]
            self._row(i)[last] = 0.0
        for hole, moved in self._vectors(self._row(a), self._row(last)):
            hole[0] = moved[0]
            moved[0] = 0.0
        column[a] = column[last]
        column[last] = 0.0
        self._occupants[a] = self._occupants[last]
        self._slots[self._occupants[a]] = a
        self._size.set(last)

        regular = abs(turn[2]) > _SINGULAR
        reciprocal = emitter.where(regular, 1 / turn[2], 0.0)
        with emitter.branch(~regular):
            self._singular.add(1)
        with emitter.branch(turn[2] < 0):
            self._negative.add(1)
        for k, value in enumerate((last, a, b)):
            self._moves[3 * step + k] = value
        for k, number in enumerate((turn[0], turn[1], reciprocal)):
            self._numbers[4 * step + k] = number
        multipliers, scale = self._columns.after(self._stored.get()), self._splat(reciprocal)
        for stored, own in self._vectors(multipliers, column):
            stored[0] = scale * own[0]
            self._stored.add(self._wide.lanes)
        for i in emitter.loop(0, last):
            with emitter.branch(column[i] != 0):
                factor = self._splat(column[i])
                for row, stored in self._vectors(self._row(i), multipliers):
                    row[0] -= factor * stored[0]
        self._step.add(1)

    def solve(self, vector: Array) -> int:
        """The front's moves are replayed on a vector, and then undone."""
        emitter, work, size, numbers = self._emitter, self._row(-1), self._size, self._numbers
        work.clear(self._stride)
        for step in emitter.loop(0, self._count):
            last, a, b = (self._moves[3 * step + k] for k in range(3))
            for slot in emitter.loop(size.get(), last + 1):
                work[slot] = vector[self._arrivals[self._arrived.get()]]
                self._arrived.add(1)
            cosine, sine, first, second = numbers[4 * step], numbers[4 * step + 1], work[a], work[b]
            work[b], value = cosine * second - sine * first, cosine * first + sine * second
            work[a], numbers[4 * step + 3] = work[last], value * numbers[4 * step + 2]
            size.set(last)
            factor = self._splat(value)
            for own, stored in self._vectors(work, self._columns.after(self._stored.get())):
                own[0] -= factor * stored[0]
                self._stored.add(self._wide.lanes)
        total, lanes = Array.allocate(self._wide, 1), self._wide.lanes
        for from_end in emitter.loop(0, self._count):
            step = self._count - 1 - from_end
            last, a, b = (self._moves[3 * step + k] for k in range(3))
            self._release(vector, last)
            for _ in emitter.loop(0, last, lanes):
                self._stored.add(-lanes)
            total[0] = 0.0
            for own, stored in self._vectors(work, self._columns.after(self._stored.get())):
                total[0] += own[0] * stored[0]
            parts = (Scalar(emitter, self._wide.lane(total[0].ir, k)) for k in range(lanes))
            value = numbers[4 * step + 3] - sum(parts, 0.0)
            work[last] = work[a]
            work[a] = value
            cosine, sine, second = numbers[4 * step], numbers[4 * step + 1], work[b]
            work[b], work[a] = sine * value + cosine * second, cosine * value - sine * second
            size.set(last + 1)
        self._release(vector, 0)
        return 0

    def _release(self, vector: Array, size: Index | int) -> None:
        """Write out the unknowns that arrived when the front grew from this size."""
        with self._emitter.repeat(lambda: size - self._size.get() < 0):
            self._size.add(-1)
            self._arrived.add(-1)
            vector[self._arrivals[self._arrived.get()]] = self._row(-1)[self._size.get()]
