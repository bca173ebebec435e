"""What any stepper can be given at the cost of more steps: an error estimate, an interpolant."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from optcontrol.backends.operations import Block, Mask, Scalar, Vector
from optcontrol.steppers.base import Memory, Step, Wrapper
from optcontrol.steppers.tableau import as_block

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field

_HIGHEST_DEGREE = 8
_Samples = tuple[tuple[Scalar, ...], tuple[Vector, ...], Mask]
"""The nodes still to come, the changes of the state at the others, and whether all succeeded."""


@dataclass(frozen=True)
class StepDoubling(Wrapper):
    """Without an estimate of its own, take two half steps and compare them with the whole one.

    The difference is not scaled down by 2ᵖ − 1, because stiffness can reduce the order p.
    """

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        whole = self.inner.resume(f, t, y, dt, memory)
        if whole.error is not None:
            return whole
        first = self.inner.resume(f, t, y, dt / 2, memory)
        second = self.inner.resume(f, t + dt / 2, first.y, dt / 2, first.memory)
        success = whole.success & first.success & second.success
        return Step(second.y, second.y - whole.y, memory=second.memory, success=success)


@dataclass(frozen=True)
class Interpolating(Wrapper):
    """Without an interpolant of its own, fit a polynomial to shorter steps from the same start.

    Its last Chebyshev coefficient joins the error estimate, so that a stiff method cannot take
    steps too long to be interpolated. A trial interpolant is used instead, with its own estimate.
    """

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        step = self.inner.resume(f, t, y, dt, memory)
        if step.interpolant is not None:
            return step
        if step.trial_interpolant is not None:
            trial, miss = step.trial_interpolant()
            return step._replace(
                error=lambda: f.ops.maximum(abs(step.local_error()), abs(miss)),
                interpolant=lambda: trial,
                success=step.success & f.ops.finite(miss),
            )
        degree = min(self.traits.order + 1, _HIGHEST_DEGREE)
        nodes, to_powers = chebyshev_fit(degree)

        def sample(carry: _Samples, _: Mask) -> _Samples:
            """A loop of the back end's, so that the step is compiled once for all the nodes."""
            (node, *later), changes, success = carry
            part = self.inner.resume(f, t, y, node * dt, memory)
            return (*later, 1.0), (*changes[1:], part.y - y), success & part.success

        start: _Samples = tuple(nodes), (y,) * (degree - 1), step.success
        _, changes, success = f.ops.while_loop(lambda carry: carry[0][0] < 1, sample, start)
        powers = [f.ops.combine(row, (*changes, step.y - y)) for row in to_powers]

        def error() -> Vector:
            return abs(step.local_error()) + abs(powers[-1]) * 2.0 ** (1 - 2 * degree)

        success = success & f.ops.finite(powers[-1])
        estimate = None if step.error is None else error
        return step._replace(error=estimate, interpolant=lambda: powers, success=success)


@cache
def chebyshev_fit(degree: int) -> tuple[list[float], Block]:
    """Nodes in (0, 1], and the map from values there to the coefficients of θ, θ², …"""
    powers = np.arange(1, degree + 1)
    nodes = (1 - np.cos(np.pi * powers / degree)) / 2
    return nodes.tolist(), as_block(np.linalg.inv(nodes[:, None] ** powers))
