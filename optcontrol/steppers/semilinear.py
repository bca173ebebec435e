"""Methods for y′ = Ly + N(t, y) that tame a stiff L and evaluate N once a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers.base import Stepper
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


IMEX_EULER = ImexEuler()
EXPONENTIAL_EULER = ExponentialEuler()
