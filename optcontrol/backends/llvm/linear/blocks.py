"""Dense blocks of one trajectory: short columns in SIMD registers, and large blocks by LAPACK."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Counter, Emitter
from optcontrol.backends.llvm.ir import BYTE, DOUBLE, INT32, VOID
from optcontrol.backends.llvm.values import Index, Integer, Mask, Scalar

PADDING = 8
"""A column is read so many numbers at a time, and so these must follow the last."""


def scratch(emitter: Emitter, count: int) -> ir.Value:
    """Memory for numbers that the lanes use in turn, and so need only once."""
    return emitter.allocate(emitter.real, -(-count // emitter.lanes), on_stack=False)


class Columns:
    """Operations on a few columns at once, in the function that the emitter is now writing."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter, self._wide = emitter, emitter.with_lanes(PADDING)

    def _registers(self, length: Integer) -> Iterator[tuple[Index, Mask]]:
        """Where each register's worth starts, and which of its lanes lie within the length."""
        emitter, wide = self._emitter, self._wide
        start = Counter(emitter, 0)
        lanes = wide.bits(f"<{', '.join(f'i64 {k}' for k in range(wide.lanes))}>")
        with emitter.repeat(lambda: start.get() < length):
            index = start.get()
            left = wide.splat((length - index).ir)
            yield index, Mask(wide, emitter.builder.compare("icmp slt", lanes, left, wide.truth))
            start.set(index + wide.lanes)

    def _from(self, array: Array, start: Integer) -> Array:
        return Array(self._wide, array.after(start).pointer)

    def clear(self, y: Array, length: Integer) -> None:
        """And perhaps some of the padding."""
        for i, _ in self._registers(length):
            self._from(y, i)[0] = 0.0

    def subtract(
        self, y: Array, columns: Sequence[Array], weights: Sequence[Scalar], length: Integer
    ) -> None:
        """y −= Σ weight · column"""
        wide = self._wide
        spread = [Scalar(wide, wide.splat(weight.ir)) for weight in weights]
        for i, inside in self._registers(length):
            total = old = self._from(y, i)[0]
            for column, weight in zip(columns, spread, strict=True):
                total = total - weight * self._from(column, i)[0]
            self._from(y, i)[0] = wide.where(inside, total, old)

    def dots(self, x: Array, columns: Sequence[Array], length: Integer) -> list[Scalar]:
        wide, emitter = self._wide, self._emitter
        sums = Array.allocate(wide, len(columns))
        for c in range(len(columns)):
            sums[c] = 0.0
        for i, inside in self._registers(length):
            part = wide.where(inside, self._from(x, i)[0], 0.0)
            for c, column in enumerate(columns):
                sums[c] += part * self._from(column, i)[0]

        def total(lanes: Scalar) -> Scalar:
            name = f"llvm.vector.reduce.fadd.v{wide.lanes}f64"
            result = emitter.call_external(name, [DOUBLE(-0.0), lanes.ir], flags="reassoc")
            return Scalar(emitter, result)

        return [total(sums[c]) for c in range(len(columns))]


def fortran(emitter: Emitter, name: str, *arguments: str | float | Integer | ir.Value) -> None:
    """Call scipy's BLAS or LAPACK, as in "blas.dgemm". All but pointers go by reference."""

    def reference(x: str | float | Integer | ir.Value) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        if isinstance(x, str | float):
            value = BYTE(ord(x)) if isinstance(x, str) else emitter.scalar(x).ir
        else:
            value = emitter.builder.trunc(emitter.integer(x), INT32)
        emitter.builder.store(value, pointer := emitter.allocate(value.type))
        return pointer

    symbol = f"scipy.linalg.cython_{name}"
    emitter.call_external(symbol, [*map(reference, arguments)], VOID)
