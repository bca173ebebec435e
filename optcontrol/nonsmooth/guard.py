"""The interval guard: no step passes over a pulse, a barrier or a pole of a formula unseen."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.graph import nodes as graph
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import Node, count_true
from optcontrol.graph.rolling import rolled
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import dependents, ordered
from optcontrol.nonsmooth.features import Features, suspects
from optcontrol.nonsmooth.functions import GraphFunction, Nodes, after_hull, hull_points
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Hull, Path
from optcontrol.systems.equations import TIME, Equations

_AHEAD = 4.0
_APPROACH = (81.0, 27.0, 9.0, 3.0, 1.0)  # the distances at which a pole's growth is measured


def _may_be_steep(equations: Equations, rates: Nodes) -> list[Node]:
    return [count_true(suspects(rates, Bounds(hull_points(equations, rates), path=True)))]


def _may_soon_be_steep(equations: Equations, rates: Nodes) -> list[Node]:
    """The same over several steps like this one."""
    points = hull_points(equations, rates)
    farther = {x: [x + _AHEAD * (point - x) for point in points[x]] for x in points}
    return [count_true(suspects(rates, Bounds(farther, path=True), ratio=64.0))]


def _may_be_singular(equations: Equations, rates: Nodes) -> list[Node]:
    """Whether a function of the time may be infinite or undefined."""
    bounds, timed = Bounds(hull_points(equations, rates), path=True), dependents(rates, {TIME})
    nodes = (
        x
        for x in ordered(rates)
        if x.op in OPERATIONS and x.args and x.args[x.op == "div"] in timed
    )
    poles = (pole(*map(bounds, x.args)) for x in nodes if (pole := OPERATIONS[x.op].pole))
    return [count_true(poles)]


def _hides_more(equations: Equations, rates: Nodes) -> list[Node]:
    """Whether narrow features could change a rate by more than is allowed."""
    hidden = map(Features(hull_points(equations, rates)).hidden, rates)
    pairs = zip(hidden, after_hull(equations, rates), strict=True)
    return [count_true(x > allowed for x, allowed in pairs if x is not graph.ZERO)]


@remembered(128)
def _rolled(equations: Equations, rates: Nodes) -> Nodes:
    """Bounds take ten times the operations, so repeated ones are best bounded as vectors."""
    counts = 0, 1, equations.parameters, equations.signal_terms, equations.modes
    return rates if equations.modes else tuple(rolled(rates, list(accumulate(counts)), 300))


class Guard:
    """Fixed steps resolve the field as finely as was asked, so they are split only near poles."""

    def __init__(self, f: Field, rates: GraphFunction, t0: Scalar, t1: Scalar) -> None:
        rates = replace(rates, nodes=_rolled(rates.dynamics.equations, rates.nodes))
        self._f, self._rates, self._t0, self._t1 = f, rates, t0, t1
        self._suspect = _may_be_steep if f.context.adaptive else _may_be_singular
        self.has_poles = rates.program(_may_be_singular).outputs != (graph.ZERO,)
        """The field may have a pole in time, or be 0/0 at an end of the span."""

    def __bool__(self) -> bool:
        return self.has_poles or self._rates.program(self._suspect).outputs != (graph.ZERO,)

    def _shortest(self, t: Scalar) -> Scalar:
        ops, span = self._f.ops, abs(self._t1 - self._t0)
        size = ops.maximum(abs(t), abs(t - self._t0))
        return 2.0**-48 * size + 2.0**-60 * ops.minimum(span, 1.0)

    def review(self, path: Path, least: Scalar, clear: Scalar) -> tuple[Mask, Scalar]:
        """Where a step that is longer than `least` may have missed something.

        `clear` is a time ahead that is known to hold nothing steep, and the new one is returned.
        """
        ops, length, terms = self._f.ops, abs(path.h), self._f.context.terms
        if not self._f.context.adaptive:
            end = ops.where(ops.finite(path.y_new), path.y_new, path.y)
            ahead = ops.where(length < abs(self._t1 - path.t_new), path.t_new + path.h, self._t1)
            hull = Hull(path.t - 1e-6 * path.h, ahead, (path.y, path.y, end, end))
            return self._rejects(path, hull, least) > 0, clear

        def look() -> tuple[Scalar, Scalar]:
            steep = self._rates.holds(_may_soon_be_steep, path.hull, terms)
            near = path._replace(rows=unknown & steep)
            rejected = ops.when(near.rows, lambda: self._rejects(near, path.hull, least), ZERO)
            return rejected, ops.where(steep, 0.0, (_AHEAD - 1) * length)

        unknown = path.rows & (length > clear)
        rejected, clear = ops.when(unknown, look, (ZERO, clear - length))
        return rejected > 0, clear

    def _rejects(self, path: Path, hull: Hull, least: Scalar) -> Scalar:
        f, ops, y = self._f, self._f.ops, path.y

        def hides() -> Scalar:
            """Motion that may be noise is left out."""
            noise = path.noise()
            a, b, c = (ops.where(abs(x - y) > noise, x, y) for x in hull.points[1:])
            allowed = f.scale(y, c) / ops.like_state(abs(path.h) + ops.tiny)
            steady = hull._replace(points=(y, a, b, c))
            found = self._rates.holds(_hides_more, steady, f.context.terms, allowed)
            return ops.where(
                found & (abs(path.h) > ops.maximum(self._shortest(path.t), least)), 1.0, 0.0
            )

        suspect = path.rows & self._rates.holds(self._suspect, hull, f.context.terms)
        return ops.when(suspect, hides, ZERO)

    def at_pole(self, path: Path, rejected: Mask) -> Mask:
        """Which rows stand at a time at which the field diverges, if their steps are in trouble."""
        f, ops, span = self._f, self._f.ops, abs(self._t1 - self._t0)
        t, y, h = path.t, path.y, path.h
        size = ops.minimum(span, ops.maximum(abs(t), 1.0))
        short = abs(h) <= ops.maximum(2.0**-33 * size, 4 * self._shortest(t))
        # Rounding can stall the steps far from the pole.
        stalled = ops.where(abs(h) <= 2.0**-33 * size, 2.0**20 * abs(h), 0.0)
        near = ops.maximum(2.0**-22 * size + stalled, 2.0**12 * self._shortest(t))

        def rates(side: float) -> list[Vector]:
            times = (t + side * k * near for k in _APPROACH)
            return [self._rates.vector(s, y, f.context.terms) for s in times]

        def look() -> Scalar:
            """At an end of the span, as for Lane–Emden, the field may be bounded along the path."""
            inside = ops.minimum(abs(t - self._t0), abs(self._t1 - t)) > near
            unbounded = ops.largest(ops.like_state(h) * f(t, y) / (1 + abs(y))) > 1e-7
            growing = _diverges(rates(-1.0)) | _diverges(rates(1.0))
            return ops.where(inside | unbounded, ops.flag(growing, y), 0.0)

        def if_singular() -> Scalar:
            around = Hull(t - near, t + near, (y, y, y, y))
            return ops.when(
                self._rates.holds(_may_be_singular, around, f.context.terms), look, ZERO
            )

        with ops.unrecorded():
            return ops.when(path.rows & (short | rejected), if_singular, ZERO) > 0


def _diverges(rates: list[Vector]) -> Mask:
    """Whether rates along the approach grow as 1/δᵖ with p ≥ 1, which has no integral.

    Differences take out a smooth background. Rounding near 0/0 grows too, but not steadily.
    """
    rises = [near - far for far, near in pairwise(rates)]
    *earlier, last = (near / far for far, near in pairwise(rises))
    growing = (last > 2.95) & (abs(rises[-1]) > 0.01 * abs(rates[-1]))
    for factor in earlier:
        growing = growing & (abs(factor - last) < 0.03 * last)
    return growing
