"""Nodes with a shape, which broadcast and sum along axes as arrays do."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.recording import check_size, current
from optcontrol.graph.from_callable.rules import Complex, Number, applied, by_parts
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import (
    Node,
    Table,
    broadcast,
    constant,
    is_small_power,
    number,
    segment_sums,
    take,
    truth,
)

_REAL_NUMBERS = (float, int, np.float64)

Shape: TypeAlias = tuple[int, ...]
Plain: TypeAlias = np.ndarray | np.generic | complex


class Term(NamedTuple):
    """An array's elements in row-major order."""

    value: Number
    shape: Shape


def recorded(x: Term | Plain) -> Term:
    """Plain numbers become data."""
    if isinstance(x, Term):
        return x
    recording = current.get()
    if type(x) in _REAL_NUMBERS:
        return Term(recording.number(x), ())  # type: ignore[arg-type]
    x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        raise TracingError(f"it computes with values of type {x.dtype}")
    if x.dtype.kind == "c" and not x.shape:
        return Term(Complex(recording.number(x.real.item()), recording.number(x.imag.item())), ())
    if x.dtype.kind == "c":
        return Term(Complex(recording.vector(x.real), recording.vector(x.imag)), x.shape)
    node = recording.vector(x)
    return Term(truth(node) if x.dtype.kind == "b" else node, x.shape)


@cache
def fixed(power: float) -> Node:
    return constant(float(power))


def exponent(x: Term | Plain) -> Term:
    """A whole or half power is part of the graph, since it takes other instructions."""
    if isinstance(x, int | float | np.integer) and is_small_power(float(x)):
        return Term(fixed(x), ())
    return recorded(x)


def rearranged(x: Term, indices: Table, shape: Shape) -> Term:
    if isinstance(x.value, Complex) or not x.value.boolean:
        return Term(by_parts(lambda part: take(part, indices), x.value), shape)
    return Term(truth(take(number(x.value), indices)), shape)


def spread(x: Term, shape: Shape) -> Term:
    """Broadcast to a shape."""
    if x.shape == shape or math.prod(x.shape) == math.prod(shape):
        return Term(x.value, shape)
    return rearranged(x, _spreading(x.shape, shape), shape)


@remembered(64)
def _spreading(shape: Shape, to: Shape) -> Table:
    check_size(math.prod(to))
    return Table(np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), to))


_common_shape = lru_cache(maxsize=256)(np.broadcast_shapes)


@remembered(2**12)
def elementwise(name: str, *terms: Term) -> Term:
    values, shapes = zip(*terms, strict=True)
    shape = max(shapes)
    if not {shape, ()}.issuperset(shapes):
        shape = _common_shape(*shapes)
        values = tuple([spread(x, shape).value if x.shape else x.value for x in terms])
    value, size = applied(name, values), math.prod(shape)
    if isinstance(value, Complex):
        value = Complex(broadcast(value.real, size), broadcast(value.imag, size))
    elif value.size < size:
        return spread(Term(value, ()), shape)
    return Term(value, shape)


@remembered(2**10)
def summed(x: Term, axes: tuple[int, ...]) -> Term:
    """Without these axes, which are counted from 0."""
    indices, offsets, shape = _summing(x.shape, axes)
    return Term(
        by_parts(lambda part: segment_sums(take(number(part), indices), offsets), x.value), shape
    )


@remembered(64)
def _summing(shape: Shape, axes: tuple[int, ...]) -> tuple[Table, Table, Shape]:
    kept = [k for k in range(len(shape)) if k not in axes]
    size, width = math.prod(shape), math.prod(shape[k] for k in axes)
    indices = np.arange(size).reshape(shape).transpose(*kept, *axes)
    return Table(indices), Table(np.arange(0, size + 1, width)), tuple(shape[k] for k in kept)
