"""Traced access to the numpy arrays that the caller hands to a kernel.

Each array is described by two integers in a directory: its address, and a count.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Emitter
from optcontrol.backends.llvm.ir import DOUBLE, INTEGER, POINTER
from optcontrol.backends.llvm.values import Component, Index, Mask, Number, Scalar
from optcontrol.backends.llvm.vectors import Vector, components


class Buffer:
    """One entry of the directory, as seen by the lanes whose first row is `row`."""

    def __init__(self, emitter: Emitter, directory: ir.Value, entry: int, row: Index) -> None:
        self._emitter, self._row = emitter, row
        self._data = emitter.builder.load(emitter.offset(directory, 2 * entry), POINTER)
        self._count_at = emitter.offset(directory, 2 * entry + 1)

    @property
    def count(self) -> Index:
        return Index(self._emitter, self._emitter.builder.load(self._count_at, INTEGER))

    def _index(self, scalar: Number, lane: Index | int) -> Index:
        emitter = self._emitter
        number = emitter.lane(emitter.scalar(scalar).ir, lane)
        return Index(emitter, emitter.builder.fptosi(number, INTEGER))

    def _lanes(self, mask: Mask | bool) -> Iterator[Index]:
        emitter = self._emitter
        for lane in emitter.loop(0, emitter.lanes):
            with emitter.branch(emitter.lane(emitter.mask(mask).ir, lane)):
                yield lane

    def _store(self, position: Index, value: Component | Index, lane: Index) -> None:
        emitter = self._emitter
        number = emitter.lane(emitter.scalar(value).ir, lane)
        emitter.builder.store(number, emitter.offset(self._data, position))

    def _store_vectors(self, start: Index, vectors: Sequence[Vector], lane: Index) -> None:
        for i, values in components(vectors):
            for k, value in enumerate(values):
                self._store(start + k * vectors[0].size + i, value, lane)


class Table(Buffer):
    """An array (rows, entries, columns). The count is the stride of a row: 0 if all share one."""

    columns = 1

    def read(self, index: Number) -> list[Scalar]:
        emitter, stride = self._emitter, self.count
        starts = [
            (self._row + lane) * stride + self._index(index, lane) * self.columns
            for lane in range(emitter.lanes)
        ]

        def column(c: int) -> Scalar:
            addresses = [emitter.offset(self._data, start + c) for start in starts]
            return emitter.gather(lambda lane: emitter.builder.load(addresses[lane], DOUBLE))

        return [column(c) for c in range(self.columns)]


class Grid(Buffer):
    """An array (times, rows, n), written at the index given as the scalar. The count is rows."""

    def write(
        self, mask: Mask | bool, scalars: Sequence[Number], vectors: Sequence[Vector]
    ) -> None:
        for lane in self._lanes(mask):
            place = self._index(scalars[0], lane) * self.count + self._row + lane
            self._store_vectors(place * vectors[0].size, vectors, lane)


class Log(Buffer):
    """Records (row, scalars, vectors), one after another. The count is how many there are."""

    shape = (0, 0)
    """How many scalars and vectors a record has, once a write has been traced."""

    def write(
        self, mask: Mask | bool, scalars: Sequence[Number], vectors: Sequence[Vector]
    ) -> None:
        self.shape = len(scalars), len(vectors)
        width = 1 + len(scalars) + sum(vector.size for vector in vectors)
        for lane in self._lanes(mask):
            count = self.count
            numbers: list[Number | Index] = [self._row + lane, *scalars]
            for k, value in enumerate(numbers):
                self._store(count * width + k, value, lane)
            self._store_vectors(count * width + 1 + len(scalars), vectors, lane)
            self._emitter.builder.store((count + 1).ir, self._count_at)


class PaddedLog(Log):
    """Records of several shapes, each filled up with zeros to the length of the longest."""

    def __init__(self, emitter: Emitter, directory: ir.Value, entry: int, row: Index) -> None:
        super().__init__(emitter, directory, entry, row)
        self._width_name = f"width{entry}"

    def write(
        self, mask: Mask | bool, scalars: Sequence[Number], vectors: Sequence[Vector]
    ) -> None:
        emitter, used = self._emitter, 1 + len(scalars) + sum(vector.size for vector in vectors)
        self.shape = max(self.shape[0], used - 1), 0
        # The last write leaves the constant that all of them read.
        longest = emitter.module.constant(self._width_name, INTEGER(1 + self.shape[0]))
        width = Index(emitter, emitter.builder.load(longest, INTEGER))
        for lane in self._lanes(mask):
            start, offset = self.count * width, 1 + len(scalars)
            numbers: list[Number | Index] = [self._row + lane, *scalars]
            for k, value in enumerate(numbers):
                self._store(start + k, value, lane)
            for size, run in groupby(vectors, lambda vector: vector.size):
                self._store_vectors(start + offset, alike := list(run), lane)
                offset += size * len(alike)
            for rest in emitter.loop(used, width):
                self._store(start + rest, 0.0, lane)
            emitter.builder.store((self.count + 1).ir, self._count_at)
