"""Reading tables of plain numbers at traced places: indexing, `np.interp` and splines."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.recording import current
from optcontrol.graph.from_callable.terms import Term, recorded, summed
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    from_term,
    held,
    moved,
    operand,
    plain,
)
from optcontrol.graph.nodes import ONE, Node, apply, number, where


def _real(x: Held) -> tuple[Node, tuple[int, ...]]:
    value, shape = recorded(operand(x))
    if not isinstance(value, Node):
        raise TracingError("it looks up a complex number in a table")
    return number(value), shape


def _table(values: Held) -> np.ndarray:
    table = np.asarray(plain(values))
    if table.dtype.kind not in "iuf" or not table.size:
        raise TracingError(f"it reads a table of {table.size} {table.dtype} at a traced place")
    return table


def _search(x: Node, knots: np.ndarray) -> Node:
    """The index of the last knot that is at most x, and 0 if there is none."""
    recording = current.get()
    return apply("search", x, recording.table(knots), recording.number(len(knots)))


def _read(table: np.ndarray, index: Node, shape: tuple[int, ...]) -> Held:
    """table[index], which must be in range."""
    recording = current.get()
    columns = [
        from_term(Term(apply("read", recording.table(column) + index), shape))
        for column in table.reshape(len(table), -1).T
    ]
    if table.ndim == 1:
        return columns[0]
    return moved(np.reshape, moved(np.stack, columns, -1), shape + table.shape[1:])


def _refuse_where(mask: Node) -> None:
    total = summed(Term(mask, (mask.size,)), (0,)).value
    assert isinstance(total, Node)
    current.get().fault += total


def indexed(array: Array, key: Scalar) -> Held:
    table, index = _table(array), key.node
    if index.boolean:
        raise TracingError("it indexes an array by a truth value")
    length = current.get().number(len(table))
    inside = (index >= -length) & (index < length) & apply("eq", index, apply("floor", index))
    _refuse_where(~inside)
    return _read(table, where(inside, where(index < 0, index + length, index), 0), ())


def searchsorted(a: Held, v: Held, side: str = "left") -> Held:
    knots, (x, shape) = _table(a), _real(v)
    knots = np.nextafter(knots, math.inf) if side == "left" else knots
    index = where(x < current.get().number(knots[0]), 0, _search(x, knots) + 1)
    return from_term(Term(index, shape))


def interp(
    x: Held, xp: Held, fp: Held, left: Held = None, right: Held = None, period: None = None
) -> Held:
    knots, values, (at, shape) = _table(xp), _table(fp), _real(x)
    if period is not None or knots.shape != values.shape or knots.ndim != 1 or len(knots) < 2:
        raise TracingError("it calls interp with a period, or without two lists of one length")
    if np.count_nonzero(knots[1:] >= knots[:-1]) < len(knots) - 1:
        raise TracingError("it calls interp with knots that do not rise")
    recording = current.get()
    record, xs, ys = recording.number, recording.table(knots), recording.table(values)
    index = apply("search", at, xs, record(len(knots) - 1))
    x0, x1, y0, y1 = [apply("read", start + k) for start in (xs, ys) for k in (index, index + ONE)]
    first, last, end = record(knots[0]), record(knots[-1]), record(values[-1])
    value = where(at >= last, end, y0 + (y1 - y0) / (x1 - x0) * (at - x0))
    if right is not None:
        value = where(at > last, _real(right)[0], value)
    below = record(values[0]) if left is None else _real(left)[0]
    return from_term(Term(where(at < first, below, value), shape))


class Pieces(NamedTuple):
    """A piecewise polynomial, whose first and last pieces go on for ever."""

    starts: np.ndarray
    coefficients: np.ndarray
    """Entry [k, j, …] multiplies (x − starts[k])ʲ."""

    def at(self, x: Node, shape: tuple[int, ...]) -> Held:
        index, inner = _search(x, self.starts), self.coefficients.ndim - 2
        offset = from_term(Term(x, shape)) - _read(self.starts, index, shape)
        offset = offset[(..., *[None] * inner)] if inner else offset
        highest, *lower = (_read(c, index, shape) for c in self.coefficients.swapaxes(0, 1)[::-1])
        for coefficient in lower:
            highest = highest * offset + coefficient
        return highest


def interpolant(
    function: Callable[..., np.ndarray],
    pieces: Callable[[], Pieces],
    domain: tuple[float, float] | None = None,
) -> Callable[..., Held]:
    """The stand-in for a piecewise polynomial, which raises outside its `domain` if it has one."""

    def stand_in(x: Held) -> Held:
        if not isinstance(given := operand(x), Term):
            return held(function(given))
        at, shape = _real(x)
        if domain:
            low, high = map(current.get().number, domain)
            _refuse_where((at < low) | (at > high))
        return pieces().at(at, shape)

    return stand_in
