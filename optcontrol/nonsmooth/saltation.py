"""Derivatives across a time that moves with the state: that of a switch, or of a reset.

A change δg in a surface's argument delays its crossing by δτ = −δg / ġ. Where the field jumps from
f⁻ to f⁺, the state then changes by (f⁻ − f⁺) δτ. Such a term is zero, but its derivative is not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np

from optcontrol.backends.operations import Scalar, Vector
from optcontrol.graph.derivatives import derivative
from optcontrol.graph.nodes import ZERO, Node, Table, concat, segment_sums, stretch, take, where
from optcontrol.graph.program import Program
from optcontrol.nonsmooth import functions
from optcontrol.nonsmooth.functions import GraphFunction, Nodes
from optcontrol.systems.dynamics import Dynamics, GraphDynamics, SignalTerms
from optcontrol.systems.equations import TIME, Equations

Function = Callable[[Scalar, Vector, SignalTerms], Any]
"""It gives a scalar or a vector. With compiled sensitivities it is a `GraphFunction`."""
Point = tuple[Scalar, Vector, SignalTerms]


class Tangents(Protocol):
    """How derivatives are carried: as more states, or by autograd."""

    def variation(self, g: Function, at: Point, marks: Vector | None = None) -> Scalar:
        """δg, or its sum over the marked components."""

    def no_delay(self, y: Vector) -> Scalar: ...

    def speed(self, g: Function, at: Point, slope: Vector) -> Scalar:
        """ġ, for a scalar."""

    def moved(self, y: Vector, slope: Vector, delay: Scalar) -> Vector:
        """y + slope · δτ"""

    def reset(self, function: Function, at: Point, delay: Scalar) -> Vector:
        """The new state, from a function of the time t + δτ."""


def tangents_of(dynamics: Dynamics) -> Tangents | None:
    if dynamics.ops.recording:
        from optcontrol.nonsmooth.autograd import Autograd

        return Autograd(dynamics.ops)
    if isinstance(dynamics, GraphDynamics) and dynamics.equations.columns:
        return cast(Tangents, _Sensitivities(dynamics))
    return None


def _variation(equations: Equations, nodes: Nodes) -> list[Node]:
    changes = concat(x for (x,) in [[ZERO], *equations.variations(nodes)])
    return [take(changes, Table(np.arange(equations.size) // equations.own_size))]


def _marked_variation(equations: Equations, nodes: Nodes) -> list[Node]:
    pairs = zip(functions.slices(nodes, equations.states.stop), nodes, strict=True)
    marked = (segment_sums(where(mark > 0, x, 0), Table([0, x.size])) for mark, x in pairs)
    return _variation(equations, (sum(marked, ZERO),))


def _delayed_reset(equations: Equations, nodes: Nodes) -> list[Node]:
    size, by_time = equations.own_size, concat(derivative(nodes, TIME))
    changes = enumerate(map(concat, equations.variations(nodes)), 1)
    first = equations.states.stop
    return [*nodes, *(x + by_time * stretch("input", first + k * size, size) for k, x in changes)]


class _Sensitivities:
    """A δ is a vector like the state: 0 for the system's own, and one number in each tangent."""

    def __init__(self, dynamics: GraphDynamics) -> None:
        self._ops, equations = dynamics.ops, dynamics.equations
        self._repeated = Program(
            [stretch("input", 0, equations.own_size)] * (1 + len(equations.columns))
        )

    def variation(self, g: GraphFunction, at: Point, marks: Vector | None = None) -> Scalar:
        if marks is None:
            return g.vector(*at, of=_variation)
        return g.vector(*at, marks, of=_marked_variation)

    def no_delay(self, y: Vector) -> Scalar:
        return self._ops.zeros_like(y)

    def speed(self, g: GraphFunction, at: Point, slope: Vector) -> Scalar:
        return g.scalar(*at, slope, of=functions.speeds)

    def moved(self, y: Vector, slope: Vector, delay: Scalar) -> Vector:
        return y + self._ops.vector(self._repeated, slope, ()) * delay

    def reset(self, function: GraphFunction, at: Point, delay: Scalar) -> Vector:
        return function.vector(*at, delay, of=_delayed_reset)
