"""Methods for y′ = Ly + N(t, y) that tame a stiff L, and take N explicitly."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers import coefficients
from optcontrol.steppers.base import Step, Stepper
from optcontrol.steppers.tableau import Tableau
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field


@dataclass(frozen=True)
class ImexEuler(Stepper):
    """(I − dt L)⁻¹ (y + dt N): backward Euler for L, and forward Euler for N."""

    traits = Traits(order=1, l_stable=True, semilinear=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        return f.linear.solve(dt, f.ops.combine((1.0,), (f.nonlinear(t, y),), dt, y))


@dataclass(frozen=True)
class ExponentialEuler(Stepper):
    """The exact solution with N held at its value at the start of the step."""

    traits = Traits(order=1, l_stable=True, semilinear=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        return f.linear.flow(dt, y, f.nonlinear(t, y))


@dataclass(frozen=True)
class ImexRungeKutta(Stepper):
    """An additive pair: one tableau for N, and one for L whose diagonal is 0, γ, γ, …

    The two share their nodes and weights. So a step factors I − γ dt L once, and that also filters
    the error estimate, which would otherwise grow with the stiffness.
    """

    explicit: Tableau
    implicit: Tableau

    @cached_property
    def traits(self) -> Traits:
        return replace(self.implicit.traits, implicit=False, semilinear=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Step:
        combine, gamma, nonlinear = f.ops.combine, self.implicit.a[-1][-1], f.nonlinear
        solve = f.linear.solver(gamma * dt)
        by_linear, by_rest = [dt * f.linear(y)], [dt * nonlinear(t, y)]
        for i, c in enumerate(self.implicit.c[1:], 1):
            known = combine(self.explicit.a[i][:i], by_rest, base=y)
            known = combine(self.implicit.a[i][:i], by_linear, base=known)
            stage = solve(known)
            by_linear.append((stage - known) / gamma)
            by_rest.append(dt * nonlinear(t + c * dt, stage))
        increments = [a + b for a, b in zip(by_linear, by_rest, strict=True)]
        y_new = combine(self.implicit.b, increments, base=y)
        return Step(
            y_new,
            error=lambda: solve(combine(self.implicit.b_error or (), increments)),
            end_slopes=lambda: (solve(increments[0]), increments[-1]),
        )


_WEIGHTS = coefficients.KENCARP4_IMPLICIT[-1], coefficients.KENCARP4_EMBEDDED
KENCARP4 = ImexRungeKutta(
    Tableau.of(coefficients.KENCARP4_EXPLICIT, *_WEIGHTS),
    Tableau.of(coefficients.KENCARP4_IMPLICIT, *_WEIGHTS),
)
IMEX_EULER = ImexEuler()
EXPONENTIAL_EULER = ExponentialEuler()
