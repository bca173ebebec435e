"""Bounds on every node of a graph, while some of its inputs move."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product

from optcontrol.graph.intervals import Interval, greater, lesser
from optcontrol.graph.nodes import STRUCTURAL, Node, apply, constant, where
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import Substitution, ordered, with_arguments

_LINEAR = STRUCTURAL | {"add", "sub", "neg"}


class Bounds:
    """`bounds(node)` is its `Interval`. `points` has a few values for each input that moves.

    The inputs stay in the box around those. On a `path` they stay in the convex hull of the points,
    as a curve does in that of its Bézier points, and then x − y is bounded as tightly as x is.
    """

    def __init__(self, points: Mapping[Node, Sequence[Node]], path: bool = False) -> None:
        self._path = path
        self._known = {x: Interval.around(values) for x, values in points.items()}
        columns = zip(*points.values(), strict=True)
        self._at = [Substitution(zip(points, values, strict=True)) for values in columns]
        self._linear = set(points)

    def __call__(self, node: Node) -> Interval:
        known = self._known
        if node not in known:
            for x in ordered([node], known.__contains__):
                if x not in known:
                    known[x] = self._bounded(x, [known[a] for a in x.args])
        return known[node]

    def fixed(self, node: Node) -> Node:
        """Take it for a constant, although it is made of the points."""
        self._known[node] = Interval(node, node)
        for values in self._at:
            values[node] = node
        return node

    def at(self, node: Node, point: int) -> Node:
        """Its value at one of the points."""
        return self._at[point](node)

    def _sampled(self, node: Node) -> Interval:
        return Interval.around(self.at(node, k) for k in range(len(self._at)))

    def _bounded(self, node: Node, args: list[Interval]) -> Interval:
        moving = [x for x, own in zip(node.args, args, strict=True) if not own.is_point]
        if not moving:
            fixed = with_arguments(node, [x.low for x in args])
            return Interval(fixed, fixed)
        if self._linear.issuperset(moving) and is_linear(node, moving):
            self._linear.add(node)
            if self._path and (node.op == "sum" or (len(moving) > 1 and node.op != "concat")):
                return self._sampled(node)
        if node.op in STRUCTURAL:
            return Interval(*(with_arguments(node, ends) for ends in zip(*args, strict=True)))
        if node.op == "read":  # a bound on the position may lie outside the data
            return self._sampled(node)
        if rule := OPERATIONS[node.op].bounds:
            return rule(*args)
        return _at_corners(node.op, args)


def is_linear(node: Node, moving: Sequence[Node]) -> bool:
    """In those of its arguments that move."""
    scales = node.op == "mul" or (node.op == "div" and node.args[1] not in moving)
    return node.op in _LINEAR or (scales and len(moving) == 1)


def _at_corners(op: str, args: list[Interval]) -> Interval:
    """Of an operation that is monotonic in each argument between its turning points."""
    turns = list(map(constant, OPERATIONS[op].turns))

    def places(x: Interval) -> Iterable[Node]:
        return x[:1] if x.is_point else [*x, *(lesser(greater(p, x.low), x.high) for p in turns)]

    values = [apply(op, *corner) for corner in product(*map(places, args))]
    if not turns:
        return Interval.around(values)
    return Interval(  # a corner outside the domain is NaN, and is left out
        reduce(lesser, (where(apply("ne", x, x), math.inf, x) for x in values)),
        reduce(greater, (where(apply("ne", x, x), -math.inf, x) for x in values)),
    )
