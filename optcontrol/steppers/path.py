"""The path of a step: its interpolant, and points whose convex hull holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from optcontrol.backends.operations import Block, Mask, Operations, Scalar, Vector
from optcontrol.linalg.zeros import PROBE, RESOLUTION
from optcontrol.steppers.base import Step
from optcontrol.steppers.tableau import as_block

_HIGHEST_DEGREE = 8
_Samples = tuple[tuple[Scalar, ...], tuple[Vector, ...], Mask]
"""The nodes still to come, the changes of the state at the others, and whether all succeeded."""


class Hull(NamedTuple):
    """Between two times, the state stays within the convex hull of four points.

    The outer two are its ends, and the inner two belong to the middle of the time.
    """

    start: Scalar
    end: Scalar
    points: tuple[Vector, Vector, Vector, Vector]


class Path(NamedTuple):
    """A step from (t, y) in the given rows. It ends at (t_new, y_new), after `last` of h."""

    ops: Operations
    rows: Mask
    t: Scalar
    y: Vector
    h: Scalar
    t_new: Scalar
    y_new: Vector
    step: Step
    shorter: Callable[[Scalar], Step]
    """Takes a shorter step from the same start."""
    scale: Callable[[Vector, Vector], Vector]
    """The error that the tolerances allow between two states."""
    polynomial: Sequence[Vector] = ()
    last: Scalar = 1.0
    hull: Any = None
    """A `Hull`, after `with_hull`."""

    def with_polynomial(self) -> Path:
        """Compute the interpolant, if the stepper has one."""
        if self.polynomial or self.step.interpolant is None:
            return self
        return self._replace(polynomial=self.step.interpolant())

    def with_any_polynomial(self, order: int) -> tuple[Path, Mask]:
        """With the stepper's interpolant or a fitted one, and where that misses the tolerance."""
        ops, step = self.ops, self.step
        if step.interpolant is not None:
            return self.with_polynomial(), False
        if step.trial_interpolant is not None:
            polynomial, error = step.trial_interpolant()
        else:
            polynomial, error, _ = fitted(ops, self.shorter, self.y, self.h, step, order)
        poor = ops.invert(ops.largest(error / self.scale(self.y, step.y)) <= 1)
        return self._replace(polynomial=polynomial), poor

    def interpolator(self) -> Callable[[Scalar, Mask], Vector]:
        """`at` for the given rows, which takes a trial interpolant where it meets the tolerance."""
        if self.step.interpolant is not None or self.step.trial_interpolant is None:
            interpolated = self.with_polynomial()
            return lambda fraction, rows: interpolated.at(fraction)
        trial, poor = self.with_any_polynomial(0)
        return lambda fraction, rows: self.ops.when(
            rows & poor, lambda: self.at(fraction), trial.at(fraction)
        )

    def at(self, fraction: Scalar) -> Vector:
        """The state at t + fraction · h, at the method's accuracy."""
        ops = self.ops
        if not self.polynomial:
            return self.shorter(ops.like_state(fraction * self.h)).y
        powers = [ops.like_state(fraction)]
        for _ in self.polynomial[1:]:
            powers.append(powers[-1] * powers[0])
        return ops.combine(powers, self.polynomial, base=self.y)

    def point(self, share: Scalar) -> tuple[Scalar, Vector]:
        """After this share of the way. The end is exact, so the next step sees the same there."""
        ops, fraction, at_end = self.ops, share * self.last, share >= 1
        t = ops.where(at_end, self.t_new, self.t + fraction * self.h)
        return t, ops.where(at_end, self.y_new, self.at(fraction))

    def noise(self) -> Vector:
        """A change in the state that is within atol, or within the error of the step."""
        ops, y = self.ops, self.y
        least = self.scale(0 * y, 0 * y) + 8 * ops.epsilon * abs(y)
        if self.step.error is None:
            return least
        return ops.minimum(least + 10 * abs(self.step.local_error()), self.scale(y, y))

    def resolution(self) -> Scalar:
        """The least share of the way that is worth telling apart, since the time is rounded."""
        return self.ops.clip(2.0**-51 * abs(self.t) / (abs(self.h) + 1e-300), RESOLUTION, 2.0**-24)

    def with_hull(self) -> Path:
        """Of the whole step. A cubic's Bézier points would go only 2/3 as far from the ends."""
        ops, step, y = self.ops, self.step, self.y
        if step.end_slopes is not None:
            first, last = step.end_slopes()
        elif step.interpolant is not None:
            powers = step.interpolant()
            first, last = powers[0], ops.combine([k + 1.0 for k in range(len(powers))], powers)
        else:
            first, last = parabola(y, self.shorter(ops.like_state(self.h / 2)).y, step.y)
        points = y, y + 0.5 * first, step.y - 0.5 * last, step.y
        return self._replace(hull=Hull(self.t, self.t + self.h, points))

    def window(self, start: Scalar, end: Scalar) -> Hull:
        """That of the parabola through three points between two shares of the way."""
        (t_a, a), (_, inner), (t_b, b) = map(
            self.point, (start, start + PROBE * (end - start), end)
        )
        control = a + ((inner - a) - PROBE**2 * (b - a)) * (0.5 / (PROBE * (1 - PROBE)))
        return Hull(t_a, t_b, (a, control, control, b))


def parabola(start: Vector, middle: Vector, end: Vector) -> tuple[Vector, Vector]:
    """The `end_slopes` of the one through these states."""
    bend = 2 * ((middle - start) + (middle - end))
    return (end - start) + bend, (end - start) - bend


def fitted(
    ops: Operations, shorter: Callable[[Scalar], Step], y: Vector, h: Scalar, step: Step, order: int
) -> tuple[list[Vector], Vector, Mask]:
    """A polynomial through shorter steps, its last Chebyshev coefficient, and their success."""
    degree = min(order + 1, _HIGHEST_DEGREE)
    nodes, to_powers = chebyshev_fit(degree)

    def sample(carry: _Samples, _: Mask) -> _Samples:
        """A loop of the back end's, so that the step is compiled once for all the nodes."""
        (node, *later), changes, success = carry
        part = shorter(ops.like_state(node * h))
        return (*later, 1.0), (*changes[1:], part.y - y), success & part.success

    start: _Samples = tuple(nodes), (y,) * (degree - 1), step.success
    _, changes, success = ops.while_loop(lambda carry: carry[0][0] < 1, sample, start)
    powers = [ops.combine(row, (*changes, step.y - y)) for row in to_powers]
    return powers, abs(powers[-1]) * 2.0 ** (1 - 2 * degree), success


@cache
def chebyshev_fit(degree: int) -> tuple[list[float], Block]:
    """Nodes in (0, 1], and the map from values there to the coefficients of θ, θ², …"""
    powers = np.arange(1, degree + 1)
    nodes = (1 - np.cos(np.pi * powers / degree)) / 2
    return nodes.tolist(), as_block(np.linalg.inv(nodes[:, None] ** powers))
