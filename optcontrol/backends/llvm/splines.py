"""Splines of fixed numbers in native code. The numbers are linked in when the code is loaded."""

from __future__ import annotations

import math
from functools import partial, reduce

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.ir import DOUBLE, INTEGER
from optcontrol.backends.llvm.shared_data import DATA_OPERATIONS
from optcontrol.backends.llvm.values import Index, Number, Scalar
from optcontrol.graph.nodes import Table
from optcontrol.graph.splines import Basis, Search, Spline
from optcontrol.graph.table import Tabulated

_MOST_UNROLLED = 64  # terms of a spline's sum


def tabulated(emitter: Emitter, op: Tabulated, *arguments: Number) -> Scalar:
    """Emit a call for each lane."""
    values = list(map(emitter.scalar, arguments))
    if isinstance(op, Search):
        extent = map(emitter.scalar, (0.0, float(len(op.starts))))
        return DATA_OPERATIONS["search"](emitter, _linked(emitter, op.starts), *values, *extent)
    assert isinstance(op, Spline)

    def one(lane: int) -> ir.Value:
        given = [emitter.lane(x.ir, lane) for x in values]
        return emitter.subroutine(op, partial(_spline, emitter, op), given, DOUBLE, inline=False)

    return emitter.gather(one)


def _linked(emitter: Emitter, table: Table) -> ir.Value:
    return emitter.module.constant(table.name)


def _spline(wide: Emitter, spline: Spline, *arguments: ir.Value) -> ir.Value:
    emitter, bases = wide.with_lanes(1), spline.bases
    given = [Scalar(emitter, x) for x in arguments]
    axes = list(map(partial(_weights, emitter), bases, given, given[len(bases) :]))

    def total(axis: int, place: Index | int) -> Scalar:
        if axis == len(bases):
            return emitter.shared(_linked(emitter, spline.coefficients), place)
        (first, weights), width = axes[axis], bases[axis].degree + 1
        is_short = math.prod(x.degree + 1 for x in bases[axis:]) <= _MOST_UNROLLED
        start, result = first + place * bases[axis].size, Array.allocate(emitter, 1)
        result[0] = -0.0  # adding to this one costs nothing
        for k in emitter.each(0, width, is_short):
            result[0] += weights[k] * total(axis + 1, start + k)
        return result[0]

    return total(0, 0).ir


def _weights(emitter: Emitter, basis: Basis, x: Scalar, piece: Scalar) -> tuple[Index, Array]:
    """As `Basis.at`. No piece, not even NaN, leads outside the rows."""

    def index(number: Scalar) -> Index:
        return Index(emitter, emitter.builder.fptosi(number.ir, INTEGER))

    width, last = basis.degree + 1, len(basis.starts) - 1.0
    piece = emitter.where(piece > 0, emitter.where(piece < last, piece, last), 0.0)
    row = emitter.offset(_linked(emitter, basis.rows), index(piece) * (2 + width**2))
    entry, weights = partial(emitter.shared, row), Array.allocate(emitter, width)
    offset = x - entry(0)
    for k in range(width):
        powers = enumerate(basis.factors, 2 + k * width + basis.order)
        terms = [entry(j) * float(factor) for j, factor in powers]
        weights[k] = reduce(lambda total, c: total * offset + c, terms[::-1])
    return index(entry(1)), weights
