"""Functions of the time and the state, written as a graph, with what the loop asks about them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import along
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import FALSE, ONE, ZERO, Node, broadcast, count_true, stretch, where
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import ordered
from optcontrol.nonsmooth.features import Features
from optcontrol.steppers.path import Hull
from optcontrol.systems.dynamics import GraphDynamics, SignalTerms
from optcontrol.systems.equations import TIME, Equations

Nodes: TypeAlias = tuple[Node, ...]
Builder: TypeAlias = Callable[[Equations, Nodes], Sequence[Node]]
"""Derives a program. Whatever more that reads follows the states among the inputs."""


@remembered(512)
def _program(build: Builder | None, equations: Equations, nodes: Nodes) -> Program:
    return Program(build(equations, nodes) if build else nodes)


@dataclass(frozen=True)
class GraphFunction:
    """Its nodes end to end, as a vector, or what a `Builder` derives from them."""

    dynamics: GraphDynamics
    nodes: Nodes

    def program(self, build: Builder | None = None) -> Program:
        return _program(build, self.dynamics.equations, self.nodes)

    def scalar(
        self, t: Scalar, y: Vector, terms: SignalTerms, *more: Scalar, of: Builder | None = None
    ) -> Scalar:
        call = self.dynamics.call(self.program(of), t, y, terms, *more)
        return self.dynamics.ops.scalars(*call)[0]

    def vector(
        self, t: Scalar, y: Vector, terms: SignalTerms, *more: Scalar, of: Builder | None = None
    ) -> Vector:
        return self.dynamics.ops.vector(*self.dynamics.call(self.program(of), t, y, terms, *more))

    __call__ = vector

    def holds(self, build: Builder, hull: Hull, terms: SignalTerms, *more: Vector) -> Mask:
        """Whether the program that reads this hull gives true."""
        if self.program(build).outputs == (ZERO,):
            return False
        ops, (start, end, (first, *others)) = self.dynamics.ops, hull
        with ops.unrecorded():
            return ops.measure(self.scalar(start, first, terms, end, *others, *more, of=build)) > 0


class GraphScalar(GraphFunction):
    __call__ = GraphFunction.scalar


def moving_inputs(equations: Equations, nodes: Nodes) -> Iterator[Node]:
    return (x for x in ordered(nodes) if x.op == "input" and x.start in equations.states)


def slices(nodes: Sequence[Node], start: int) -> list[Node]:
    """Inputs from `start` on, with the sizes of these nodes."""
    starts = accumulate((x.size for x in nodes), initial=start)
    return [stretch("input", first, x.size) for first, x in zip(starts, nodes, strict=False)]


def hull_points(equations: Equations, nodes: Nodes) -> dict[Node, Sequence[Node]]:
    """The end of the time follows the states, and then come the other three points."""
    t, end = stretch("input", TIME), stretch("input", equations.states.stop)
    points: dict[Node, Sequence[Node]] = {t: [t, *[0.5 * (t + end)] * 2, end]}
    for x in moving_inputs(equations, nodes):
        later = (stretch("input", x.start + 1 + k * equations.size, x.size) for k in (1, 2, 3))
        points[x] = [x, *later]
    return points


def after_hull(equations: Equations, nodes: Nodes) -> list[Node]:
    return slices(nodes, equations.states.stop + 1 + 3 * equations.size)


# Builders


def speeds(equations: Equations, nodes: Nodes) -> list[Node]:
    """The rates of change, given the state's."""
    size = equations.size
    rates = {x: stretch("input", x.start + size, x.size) for x in moving_inputs(equations, nodes)}
    return along(nodes, rates | {stretch("input", TIME): ONE})


def noise(equations: Equations, nodes: Nodes) -> list[Node]:
    """How much they vary within a given error of the state."""
    size = equations.size
    errors = {x: stretch("input", x.start + size, x.size) for x in moving_inputs(equations, nodes)}
    bounds = Bounds({x: [x - error, x + error] for x, error in errors.items()})
    return [broadcast(where((width := bounds(x).width) > 0, width, 0), x.size) for x in nodes]


def may_vanish(equations: Equations, nodes: Nodes) -> list[Node]:
    bounds = map(Bounds(hull_points(equations, nodes), path=True), nodes)
    return [count_true(~((low > 0) | (high < 0)) for low, high in bounds)]


def may_be_negative(equations: Equations, nodes: Nodes) -> list[Node]:
    bounds = map(Bounds(hull_points(equations, nodes), path=True), nodes)
    return [count_true(~(low >= 0) for low, _ in bounds)]


def may_hide_zeros(equations: Equations, nodes: Nodes) -> list[Node]:
    """Whether a narrow feature could take one across zero, and by more than a given margin."""
    features, found = Features(hull_points(equations, nodes), zeros=True), [FALSE]
    for x, margin in zip(nodes, after_hull(equations, nodes), strict=True):
        if (hidden := features.hidden(x)) is not ZERO:
            (first, last), (low, high) = features.ends(x), features(x)
            found.append((hidden > 0.1 * (abs(first) + abs(last)) + margin) & (low * high <= 0))
    return [count_true(found)]
