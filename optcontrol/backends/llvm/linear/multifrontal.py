"""The multifrontal LU factorisation and its solves, for one trajectory.

The two functions read the plan from tables, so their length is the same for any matrix. Rows are
exchanged only among the pivots of one front.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Counter, Emitter, Integers
from optcontrol.backends.llvm.linear.blocks import PADDING, Columns, fortran
from optcontrol.backends.llvm.values import Index, Integer
from optcontrol.backends.sparse.fronts import Front, Fronts

_PIVOT_THRESHOLD = 10.0  # a small front exchanges rows only for a pivot this much larger
_FEW = 32  # pivots, which do not repay the calls of LAPACK
_WIDTHS = 4, 2, 1  # columns that a solve takes at once


class _Panels(NamedTuple):
    """A front's factors."""

    lower: Array
    upper: Array
    k: Index
    r: Index

    def column(self, j: Integer, i: Integer = 0) -> Array:
        """Of the lower panel, from row i down."""
        return self.lower.after((self.k + self.r) * j + i)

    def row(self, i: Integer) -> Array:
        """Of U₁₂."""
        return self.upper.after(self.r * i)

    def exchange_rows(self, i: Index, other: Index) -> None:
        """Of U₁₂."""
        first, second = self.row(i), self.row(other)
        for j in self.upper.emitter.loop(0, self.r):
            first[j], second[j] = second[j], first[j]


class Multifrontal:
    """Each trajectory has `length` numbers of storage: the factors, and the rows exchanged."""

    def __init__(self, emitter: Emitter, fronts: Fronts) -> None:
        self._fronts, size = fronts, len(fronts.row_ranks)
        self._exchanges = fronts.factor_size + PADDING
        self.length = self._exchanges + size
        self.scratch_length = max(fronts.update_size, size) + PADDING
        tables = fronts.table, fronts.rows, fronts.places
        self._tables = list(map(emitter.indices, tables))

    def factor(self, storage: Array, scratch: Array) -> None:
        """In place, once the entries are in their `positions` and all else is zero."""
        self._call("factor", storage, scratch)

    def solve(self, storage: Array, scratch: Array, x: Array) -> None:
        """In place, from the rows' ranks to the columns'. x is padded."""
        self._call("solve", storage, scratch, x)

    def _call(self, name: str, storage: Array, *arrays: Array) -> None:
        emitter = storage.emitter
        exchanges, count = storage.after(self._exchanges), len(self._fronts.table)
        pointers = [x.pointer for x in (storage, exchanges, *arrays)]
        emitter.subroutine(
            ("multifrontal", name),
            lambda *given: getattr(_Writer(emitter, *given[:7]), name)(*given[7:]),
            [emitter.integer(count), *self._tables, *pointers],
            inline=False,
        )


class _Writer:
    def __init__(self, emitter: Emitter, count: ir.Value, *pointers: ir.Value) -> None:
        self._emitter, self._count, self._columns = emitter, Index(emitter, count), Columns(emitter)
        table, rows, places, factors, exchanges, scratch = pointers
        self._table, self._rows, self._places, self._exchanges = (
            Integers(emitter, x, ir.INT32) for x in (table, rows, places, exchanges)
        )
        self._factors, self._scratch = Array(emitter, factors), Array(emitter, scratch)

    def _front(self, number: Index) -> Front[Index]:
        width = len(Front._fields)
        return Front(*(self._table[number * width + k] for k in range(width)))

    def _panels(self, front: Front[Index]) -> _Panels:
        lower, k, r = self._factors.after(front.panels), front.pivots, front.others
        return _Panels(lower, lower.after(k * (k + r)), k, r)

    def _exchanged(self, front: Front[Index]) -> Iterator[tuple[Index, Index]]:
        """The pairs of rows that were exchanged, in order. The table counts from 1."""
        for p in self._emitter.loop(0, front.pivots):
            other = self._exchanges[front.first + p] - 1
            with self._emitter.branch(p < other):
                yield p, other

    def factor(self) -> None:
        emitter = self._emitter
        for number in emitter.loop(0, self._count):
            front = self._front(number)
            a, update = self._panels(front), self._scratch.after(front.update)
            update.clear(a.r * a.r)
            next_child = Counter(emitter, front.child)
            with emitter.repeat(lambda: -1 - next_child.get() < 0):  # noqa: B023
                child = self._front(next_child.get())
                self._add_update(child, a, update)
                next_child.set(child.sibling)
            with emitter.branch(a.k < _FEW + 1):
                self._eliminate(front, a)
            with emitter.branch(_FEW - a.k < 0):
                self._eliminate_by_lapack(front, a)
            with emitter.branch(0 - a.r < 0):
                panels = a.column(0, a.k).pointer, a.k + a.r, a.upper.pointer, a.r
                sizes = a.r, a.r, a.k
                fortran(
                    emitter, "blas.dgemm", *"NT", *sizes, -1.0, *panels, 1.0, update.pointer, a.r
                )

    def _add_update(self, child: Front[Index], a: _Panels, update: Array) -> None:
        loop, places = self._emitter.loop, self._places.after(child.rows)
        own, r = self._scratch.after(child.update), child.others
        for j in loop(0, child.shared):
            source, target = own.after(j * r), a.column(places[j])
            for i in loop(0, r):
                target[places[i]] += source[i]
        for j in loop(child.shared, r):
            source, column = own.after(j * r), places[j] - a.k
            for i in loop(0, child.shared):
                a.row(places[i])[column] += source[i]
            target = update.after(column * a.r)
            for i in loop(child.shared, r):
                target[places[i] - a.k] += source[i]

    def _pivot(self, a: _Panels, p: Index) -> Index:
        """Bring a good pivot to row p, and return the row that it came from."""
        emitter, column = self._emitter, a.column(p)
        best, size = Counter(emitter, p), Array.allocate(emitter, 1)
        size[0] = _PIVOT_THRESHOLD * abs(column[p])
        for i in emitter.loop(p + 1, a.k):
            with emitter.branch(abs(column[i]) > size[0]):
                size[0] = abs(column[i])
                best.set(i)
        with emitter.branch(p < (other := best.get())):
            for j in emitter.loop(0, a.k):
                a.column(j)[p], a.column(j)[other] = a.column(j)[other], a.column(j)[p]
            a.exchange_rows(p, other)
        return other

    def _eliminate(self, front: Front[Index], a: _Panels) -> None:
        """The diagonal keeps the reciprocals of the pivots."""
        loop, subtract = self._emitter.loop, self._columns.subtract
        for p in loop(0, a.k):
            self._exchanges[front.first + p] = self._pivot(a, p) + 1
            column, below = a.column(p), a.k + a.r - p - 1
            column[p] = reciprocal = 1 / column[p]
            for i in loop(p + 1, a.k + a.r):
                column[i] *= reciprocal
            for q in loop(p + 1, a.k):
                subtract(a.column(q, p + 1), [a.column(p, p + 1)], [a.column(q)[p]], below)
                subtract(a.row(q), [a.row(p)], [column[q]], a.r)

    def _eliminate_by_lapack(self, front: Front[Index], a: _Panels) -> None:
        emitter, square = self._emitter, (a.lower.pointer, a.k + a.r)
        exchanges = self._exchanges.after(front.first).pointer
        fortran(emitter, "lapack.dgetrf", a.k, a.k, *square, exchanges, 0)
        with emitter.branch(0 - a.r < 0):
            for p, other in self._exchanged(front):
                a.exchange_rows(p, other)
            below = a.column(0, a.k).pointer, a.k + a.r
            fortran(emitter, "blas.dtrsm", *"RUNN", a.r, a.k, 1.0, *square, *below)
            fortran(emitter, "blas.dtrsm", *"RLTU", a.r, a.k, 1.0, *square, a.upper.pointer, a.r)
        for p in emitter.loop(0, a.k):
            a.column(p)[p] = 1 / a.column(p)[p]

    def solve(self, pointer: ir.Value) -> None:
        x = Array(self._emitter, pointer)
        for number in self._emitter.loop(0, self._count):
            self._forward(self._front(number), x)
        for number in self._emitter.loop(0, self._count):
            self._backward(self._front(self._count - 1 - number), x)

    def _groups(self, count: Index) -> Iterator[tuple[Index, int]]:
        """The start and the width of each group of columns."""
        done = Counter(self._emitter, 0)
        for width in _WIDTHS:
            with self._emitter.repeat(lambda: done.get() + (width - 1) < count):  # noqa: B023
                yield (start := done.get()), width
                done.set(start + width)

    def _forward(self, front: Front[Index], x: Array) -> None:
        emitter, columns, change = self._emitter, self._columns, self._scratch
        a, own, rows = self._panels(front), x.after(front.first), self._rows.after(front.rows)
        for p, other in self._exchanged(front):
            own[p], own[other] = own[other], own[p]
        columns.clear(change, a.r)
        for p, width in self._groups(a.k):
            group, end = range(width), p + width
            values = [own[p + i] for i in group]
            for i in group:
                for j in range(i):
                    values[i] -= a.column(p + j)[p + i] * values[j]
                own[p + i] = values[i]
            columns.subtract(
                own.after(end), [a.column(p + j, end) for j in group], values, a.k - end
            )
            columns.subtract(change, [a.column(p + j, a.k) for j in group], values, a.r)
        for row in emitter.loop(0, a.r):
            x[rows[row]] += change[row]

    def _backward(self, front: Front[Index], x: Array) -> None:
        columns, known = self._columns, self._scratch
        a, own, rows = self._panels(front), x.after(front.first), self._rows.after(front.rows)
        for row in self._emitter.loop(0, a.r):
            known[row] = x[rows[row]]
        for from_end, width in self._groups(a.k):
            group, p = range(width), a.k - from_end - width
            sums = columns.dots(known, [a.row(p + i) for i in group], a.r)
            values = [own[p + i] - sums[i] for i in group]
            for i in reversed(group):
                for j in range(i + 1, width):
                    values[i] -= a.column(p + j)[p + i] * values[j]
                own[p + i] = values[i] = values[i] * a.column(p + i)[p + i]
            columns.subtract(own, [a.column(p + j) for j in group], values, p)
