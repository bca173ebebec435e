"""Calling a problem's Python functions on a symbolic time and state, in the user's shapes.

The inputs of the graphs are the time of each row, the state of each row, and then each number
that is differentiated by, with a place for each row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.derivatives import Jacobian
from optcontrol.graph.from_callable import lookups, terms
from optcontrol.graph.from_callable.algebra import Sparse
from optcontrol.graph.from_callable.lifting import BY_TYPE, lift
from optcontrol.graph.from_callable.recording import check_size, current
from optcontrol.graph.from_callable.rules import Complex, as_complex
from optcontrol.graph.from_callable.terms import Term, recorded
from optcontrol.graph.from_callable.trace import followed
from optcontrol.graph.from_callable.values import Array, Held, Scalar, as_array, moved
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import ZERO, Node, Table, apply, concat, element, number, stretch, take
from optcontrol.systems.layout import Layout
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Function = Callable[..., object]


def _pieces(signal: Signal) -> lookups.Pieces:
    return lookups.Pieces(signal.times[:-1], signal.coefficients.swapaxes(0, 1))


BY_TYPE[Signal] = lambda signal: lookups.interpolant(
    signal, cache(lambda: _pieces(signal)), (signal.times[0], signal.times[-1])
)


@dataclass
class KeepsState:
    """`function(t, y, *args)`, whose trace is at fault wherever it changes y."""

    function: Callable[..., ArrayLike]
    args: tuple[object, ...]

    def __call__(self, t: float, y: np.ndarray) -> ArrayLike:
        return self.function(t, y, *self.args)


def _keeping_state(given: KeepsState) -> Function:
    function, args = lift(given.function), [*map(lift, given.args)]

    def call(t: Held, y: Array) -> Held:
        before = y.read()
        rates = function(t, y, *args)
        if y.read() != before:
            current.get().fault += number((y != Array(before)).any().node)
        return rates

    return call


BY_TYPE[KeepsState] = _keeping_state


@dataclass(frozen=True)
class Varied:
    """A parameter that is traced as inputs, from the `first` of the variables on."""

    given: object
    first: int
    by_row: bool


@remembered(16)
def _columns(rows: int, width: int, start: int, size: int) -> Table:
    return Table(
        (np.arange(0, rows * width, width)[:, None] + np.arange(start, start + size)).ravel()
    )


class Calls:
    """Each method gives nodes that go by row. Use it inside `tracing`."""

    def __init__(self, layout: Layout, width: int) -> None:
        self._layout, self._rows, self._width = layout, layout.rows, width
        check_size(self._rows * width)
        current.get().rows = self._rows

    def _time(self) -> Held:
        layout = self._layout
        if not layout.batch:
            return Scalar(stretch("input", 0), python=True)
        shape = layout.batch + (1,) * len(layout.shapes[0])
        return Array(Term(stretch("input", 0, self._rows), shape))

    def _state(self) -> Held:
        layout, rows, width = self._layout, self._rows, self._width
        whole = stretch("input", rows, rows * width)
        if layout.plain_shape is not None:
            return Array(Term(whole, layout.plain_shape))
        parts, start = [], 0
        for shape, paired in zip(layout.shapes, layout.complex, strict=True):
            size = math.prod(shape)
            halves = [
                take(whole, _columns(rows, width, start + k * size, size))
                for k in range(1 + paired)
            ]
            parts.append(
                Array(Term(Complex(*halves) if paired else halves[0], layout.batch + shape))
            )
            start += size * (1 + paired)
        return layout.join(parts)

    def _call(self, function: Function, params: Mapping[str, object]) -> Held:
        values = {name: self._value(x) for name, x in params.items()}
        return lift(function)(self._time(), self._state(), **values)

    def _value(self, parameter: object) -> Held:
        if isinstance(parameter, Varied):
            return self._variable(parameter)
        if isinstance(parameter, Feedback):
            return lift(parameter.policy)(self._time(), self._state())
        if not isinstance(parameter, Signal):
            return lift(parameter)
        t = as_array(self._time())
        shape = t.shape if parameter.values.ndim == 1 else self._layout.batch
        return _pieces(parameter).at(stretch("input", 0, self._rows), shape)

    def _variable(self, parameter: Varied) -> Held:
        given, first, by_row = parameter.given, parameter.first, parameter.by_row
        rows, shape = self._rows, np.shape(given)  # type: ignore[call-overload]
        start, owners = rows * (1 + self._width + first), rows if by_row else 1
        if not shape:
            return Scalar(stretch("input", start), python=type(given) in (int, float))
        count = math.prod(shape) // owners
        places = Table((np.arange(owners)[:, None] + rows * np.arange(count)).ravel())
        return Array(Term(take(stretch("input", start, rows * count), places), shape))

    def rates(self, function: Function, params: Mapping[str, object]) -> list[Node]:
        """A node for each part of the state, and two for a complex one."""
        layout = self._layout

        def call() -> Held:
            value = self._call(function, params)
            if not layout.is_tuple:
                return _shaped(as_array(value), layout.batch + layout.shapes[0])
            if not isinstance(value, tuple | list):
                raise TracingError("its result is not a tuple")
            parts = zip(value, layout.shapes, strict=True)
            return tuple(_shaped(as_array(part), layout.batch + inner) for part, inner in parts)

        arrays, fault = followed(call)
        nodes: list[Node] = []
        for array, paired in zip(layout.parts(arrays), layout.complex, strict=True):
            value, _ = recorded(as_array(array).read())
            nodes += as_complex(value) if paired else [_real(value)]
        return [_checked(nodes[0], fault), *nodes[1:]]

    def scalar(self, function: Function, params: Mapping[str, object] | None = None) -> Node:
        """An event function or a feedback law, which gives one number for each row."""
        array, fault = followed(lambda: as_array(self._call(function, params or {})))
        value, _ = recorded(as_array(array).read())
        node = _real(value)
        if node.size not in (1, self._rows):
            raise TracingError("its result is not one number for each row")
        node = terms.spread(Term(node, (node.size,)), (self._rows,)).value  # type: ignore[assignment]
        return node if fault is ZERO else apply("checked", node, fault)

    def jacobian(self, function: Function, params: Mapping[str, object]) -> Jacobian:
        """Its plain zeros are left out of the pattern."""
        layout, width = self._layout, self._width
        matrix, fault = followed(lambda: self._call(function, params))
        if isinstance(matrix, Sparse) and matrix.shape == (width, width) and not layout.batch:
            from scipy.sparse import identity

            rows, columns = (
                (abs(matrix.matrix) + identity(width)).tocsr().sorted_indices().nonzero()
            )
            entries = Array(np.asarray(matrix.matrix.tocsr()[rows, columns]).ravel())
            entries = entries if matrix.factor is None else matrix.factor * entries
            return Jacobian(rows, columns, [_checked(_real(recorded(entries.read()).value), fault)])
        if isinstance(matrix, Sparse):
            dense = Sparse(matrix.matrix).toarray()
            matrix = dense if matrix.factor is None else matrix.factor * dense
        matrix = as_array(matrix)
        if any(layout.complex):
            real, imag = (matrix + 0j).real, (matrix + 0j).imag
            matrix = moved(np.block, [[real, -imag], [imag, real]])
        if (layout.is_tuple and any(layout.complex)) or matrix.shape not in (
            (width, width),
            (*layout.batch, width, width),
        ):
            raise TracingError(f"the Jacobian has shape {matrix.shape}")
        by_row = moved(
            np.broadcast_to, matrix.reshape(-1, width, width), (self._rows, width, width)
        )
        rows, columns = ((by_row.cells != 0).any(0) | np.eye(width, dtype=bool)).nonzero()
        entries = by_row[:, rows, columns]
        return Jacobian(rows, columns, [_checked(_real(recorded(entries.read()).value), fault)])


def _shaped(rates: Array, shape: terms.Shape) -> Array:
    if rates.shape == shape:
        return rates
    if not rates.size == math.prod(shape) == 1:
        raise TracingError(f"its result has shape {rates.shape}, unlike the state")
    return as_array(rates.reshape(shape))


def _real(value: Node | Complex) -> Node:
    if isinstance(value, Complex):
        raise TracingError("its result is complex")
    return number(value)


@remembered(64)
def _checked(node: Node, fault: Node) -> Node:
    """The same elements, the first of which reports the fault."""
    if fault is ZERO:
        return node
    rest = [take(node, Table(np.arange(1, node.size)))] if node.size > 1 else []
    return concat([apply("checked", element(node, 0), fault), *rest])
