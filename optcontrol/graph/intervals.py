"""Interval arithmetic whose bounds are nodes, for the rows of the table of operations.

Nothing is rounded outward: the bounds steer steps, and prove nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from optcontrol.graph.nodes import FALSE, ZERO, Node, Operand, apply, as_node, where

_NEARLY_ZERO = 1e-30  # of a divisor that may vanish. With ∞ for its inverse, 0 · ∞ would be NaN.


def lesser(a: Operand, b: Operand) -> Node:
    return as_node(a) if a is b else apply("minimum", as_node(a), as_node(b))


def greater(a: Operand, b: Operand) -> Node:
    return as_node(a) if a is b else apply("maximum", as_node(a), as_node(b))


class Interval(NamedTuple):
    """For a truth value, `low` is whether it surely holds, and `high` whether it may."""

    low: Node
    high: Node

    @classmethod
    def around(cls, values: Iterable[Node]) -> Interval:
        distinct = list(dict.fromkeys(values))
        return cls(reduce(lesser, distinct), reduce(greater, distinct))

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def width(self) -> Node:
        return ZERO if self.is_point else self.high - self.low

    @property
    def nearest(self) -> Node:
        """The least magnitude."""
        return abs(self.low) if self.is_point else greater(greater(self.low, -self.high), 0)

    @property
    def farthest(self) -> Node:
        """The greatest magnitude."""
        return abs(self.low) if self.is_point else greater(-self.low, self.high)

    @property
    def straddles_zero(self) -> Node:
        return FALSE if self.is_point else (self.low < 0) & (self.high > 0)


# Bounds on the result, from those on the arguments


def of_sum(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def of_difference(a: Interval, b: Interval) -> Interval:
    return Interval(a.low - b.high, a.high - b.low)


def of_negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def of_magnitude(x: Interval) -> Interval:
    return Interval(x.nearest, x.farthest)


def of_root(x: Interval) -> Interval:
    return Interval(*(apply("sqrt", greater(end, 0)) for end in x))


def of_product(a: Interval, b: Interval) -> Interval:
    if a is b:
        return Interval(a.nearest * a.nearest, a.farthest * a.farthest)
    for one, (low, high) in ((a, b), (b, a)):
        if one.is_point and (factor := one.low.value) is not None:
            return Interval(*(factor * x for x in ((low, high) if factor > 0 else (high, low))))
    return Interval.around(x * y for x in a for y in b)


def of_quotient(a: Interval, b: Interval) -> Interval:
    if b.is_point:
        return of_product(a, Interval(1 / b.low, 1 / b.low))
    least, through = _NEARLY_ZERO * b.farthest, b.straddles_zero
    low = where(through, -least, where(apply("eq", b.low, ZERO), least, b.low))
    high = where(through, least, where(apply("eq", b.high, ZERO), -least, b.high))
    return Interval.around(x / y for x in a for y in (low, high))


def _holds(x: Interval, point: float, period: float) -> Node:
    """Whether it holds point + k · period for some whole k."""
    first, last = (apply("floor", (end - point) * (1 / period)) for end in x)
    return first < last


def _of_wave(op: str, crest: float, x: Interval) -> Interval:
    low, high = Interval.around(apply(op, end) for end in x)
    crests, troughs = (_holds(x, crest + shift, 2 * math.pi) for shift in (0, math.pi))
    return Interval(where(troughs, -1, low), where(crests, 1, high))


of_sine, of_cosine = partial(_of_wave, "sin", math.pi / 2), partial(_of_wave, "cos", 0.0)


def of_tangent(x: Interval) -> Interval:
    return _unless(has_tangent_pole(x), of_rising("tan", x))


def of_oscillation(op: str, *arguments: Interval) -> Interval:
    """Of a special function whose waves are a few units long: a parabola's, over less than one."""
    points = [(x.low, x.low if x.is_point else 0.5 * (x.low + x.high), x.high) for x in arguments]
    first, middle, last = (apply(op, *point) for point in zip(*points, strict=True))
    near = Interval.around([first, 2 * middle - 0.5 * (first + last), last])
    return _unless(reduce(or_, (x.width > 2 for x in arguments)), near)


def of_gamma(op: str, x: Interval) -> Interval:
    """Or of its logarithm's slope. From 2 on, both rise."""
    rising = Interval(*[x.low > 2] * 2)
    return of_choice(rising, of_rising(op, x), _unless(has_gamma_pole(x), of_oscillation(op, x)))


def _unless(unbounded: Node, x: Interval) -> Interval:
    return Interval(
        where(unbounded, -1 / _NEARLY_ZERO, x.low), where(unbounded, 1 / _NEARLY_ZERO, x.high)
    )


def of_remainder(a: Interval, b: Interval) -> Interval:
    whole = Interval(*(apply("trunc", end) for end in of_quotient(a, b)))
    low, high = of_difference(a, of_product(b, whole))
    return Interval(greater(low, -b.farthest), lesser(high, b.farthest))


def of_order(op: str, a: Interval, b: Interval) -> Interval:
    return Interval(apply(op, a.high, b.low), apply(op, a.low, b.high))


def of_equality(a: Interval, b: Interval) -> Interval:
    if a is b:  # a test for NaN
        low, high = (apply("eq", end, end) for end in a)
        return Interval(low & high, low | high)
    return Interval((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def of_negation(x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


def of_inequality(a: Interval, b: Interval) -> Interval:
    return of_negation(of_equality(a, b))


def of_exclusion(a: Interval, b: Interval) -> Interval:
    return Interval((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))


def of_rising(op: str, *arguments: Interval) -> Interval:
    """Of an operation that never falls as an argument rises."""
    return Interval(*(apply(op, *ends) for ends in zip(*arguments, strict=True)))


def of_choice(mask: Interval, a: Interval, b: Interval) -> Interval:
    if mask.is_point:
        return Interval(where(mask.low, a.low, b.low), where(mask.low, a.high, b.high))
    either = lesser(a.low, b.low), greater(a.high, b.high)
    ends = zip(a, either, b, strict=True)
    return Interval(*(where(mask.low, x, where(mask.high, both, y)) for x, both, y in ends))


# Whether an operation may be infinite


def reaches_zero(x: Interval) -> Node:
    return x.nearest <= 0


def has_tangent_pole(x: Interval) -> Node:
    return _holds(x, math.pi / 2, math.pi)


def has_gamma_pole(x: Interval) -> Node:
    return (x.low <= 0) & (apply("ceil", x.low) <= x.high)


# Whether an operation may have a feature that a few samples of these arguments would miss

_E_FOLDINGS = 8.0  # a Gaussian then fills most of the interval
_SATURATED = 20.0  # tanh and erf are ±1 to rounding


def is_wide(*arguments: Interval) -> Node:
    """In its last argument."""
    return arguments[-1].width > _E_FOLDINGS


def is_wide_unsaturated(x: Interval) -> Node:
    return is_wide(x) & (x.nearest < _SATURATED)


def is_wide_for_its_size(x: Interval) -> Node:
    return x.width > _E_FOLDINGS * (1 + x.nearest)


def is_steep_tangent(x: Interval) -> Node:
    return is_wide_for_its_size(of_tangent(x))


def is_steep_power(base: Interval, exponent: Interval) -> Node:
    steep = 2 * exponent.farthest * base.width > _E_FOLDINGS * base.nearest
    if exponent.is_point:
        return steep
    return steep | (exponent.width * abs(apply("log", base.farthest)) > _E_FOLDINGS)
