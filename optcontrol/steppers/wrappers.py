"""What any stepper can be given at the cost of more steps: an error estimate, an interpolant."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.steppers.base import Memory, Step, Wrapper
from optcontrol.steppers.path import fitted, parabola

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field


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
        slopes = partial(parabola, y, first.y, second.y)
        return Step(
            second.y, second.y - whole.y, memory=second.memory, success=success, end_slopes=slopes
        )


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

        def fit() -> tuple[list[Vector], Vector, Mask]:
            shorter = partial(self.inner.resume, f, t, y, memory=memory)
            return fitted(f.ops, shorter, y, dt, step, self.traits.order)

        if step.error is None:
            return step._replace(interpolant=lambda: fit()[0])
        powers, last, success = fit()
        return step._replace(
            error=lambda: abs(step.local_error()) + last,
            interpolant=lambda: powers,
            success=success & f.ops.finite(last),
        )
