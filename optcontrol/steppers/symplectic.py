"""Symplectic methods, for systems of positions and momenta."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers.base import Step, Stepper, StepperWithMemory
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field


@dataclass(frozen=True)
class SymplecticEuler(Stepper):
    """A kick, then a drift."""

    traits = Traits(order=1, symplectic=True, splitting=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        return f.drift(t, f.kick(t, y, dt), dt)


@dataclass(frozen=True)
class Variational(Stepper):
    """The discrete Euler–Lagrange equation of the action Σₖ dt L(tₖ, qₖ, (qₖ₊₁ − qₖ)/dt).

    This is equation 3 of Betti and Gori, "On the Role of Time in Learning". With pₖ₊₁ = ∂L/∂q̇ on
    interval k it reads pₖ₊₁ = pₖ − dt ∂H/∂q and qₖ₊₁ = qₖ + dt ∂H/∂p, both at (tₖ, qₖ, pₖ₊₁), so
    H need not be separable.
    """

    traits = Traits(order=1, symplectic=True, splitting=True, implicit=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        kicked = f.force.implicit(t, y, dt)
        return kicked + dt * f.velocity(t, kicked)


@dataclass(frozen=True)
class Verlet(StepperWithMemory):
    """Half a kick, a drift and half a kick. The last force is the next step's first."""

    traits = Traits(order=2, symplectic=True, splitting=True)

    def start(self, f: Field, t: Scalar, y: Vector) -> Vector:
        return f.force(t, y)

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Vector) -> Step:
        y = f.drift(t, f.kick(t, y, 0.5 * dt, memory), dt)
        force = f.force(t + dt, y)
        return Step(f.kick(t + dt, y, 0.5 * dt, force), memory=force)


@dataclass(frozen=True)
class Composition(Stepper):
    """Half a drift, a kick and half a drift, over each of the given fractions of dt.

    Some fractions are negative, and their ends lie outside the step. Their middles do not, so
    each takes the whole field at its middle.
    """

    fractions: tuple[float, ...]
    order: int

    @property
    def traits(self) -> Traits:
        return Traits(self.order, symplectic=True, splitting=True)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        def drift(middle: Scalar, y: Vector, fraction: float) -> Vector:
            return f.drift(middle - fraction / 2 * dt, y, fraction * dt)

        owed = 0.0  # where time does not matter, two half drifts in a row are one
        for k, fraction in enumerate(self.fractions):
            middle = t + (sum(self.fractions[:k]) + fraction / 2) * dt
            y = f.kick(middle, drift(middle, y, owed + fraction / 2), fraction * dt)
            if f.dynamics.autonomous:
                owed = fraction / 2
            else:
                y = drift(middle, y, fraction / 2)
        return drift(middle, y, owed) if owed else y


def _palindrome(*outer: float) -> tuple[float, ...]:
    return (*outer, 1 - 2 * sum(outer), *reversed(outer))


SYMPLECTIC_EULER = SymplecticEuler()
VARIATIONAL = Variational()
VERLET = Verlet()
# Yoshida, Physics Letters A 150 (1990): the triple jump, and solution A.
YOSHIDA4 = Composition(_palindrome(1 / (2 - 2 ** (1 / 3))), order=4)
YOSHIDA6 = Composition(
    _palindrome(0.78451361047755726, 0.23557321335935813, -1.1776799841788710), order=6
)
