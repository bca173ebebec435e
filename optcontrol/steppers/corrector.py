"""The corrector of a multistep method: Newton's iteration on factors kept from earlier steps.

The predictor is already within a few tolerances, so one correction is often enough. The rate of
contraction that says so is remembered from the steps before.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from optcontrol.backends.operations import UNIT_BLOCK, Mask, Scalar, Vector
from optcontrol.linalg.roots import differentiable_root
from optcontrol.steppers.staleness import JacobianTest

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field

_TARGET = 0.3  # what is left of Newton's error, in tolerances
_ITERATIONS = 4.0
_DIVERGING = 0.9  # the rate at which an iteration is given up
# Between γ and the γ′ of the factors, as |γ − γ′| / |γ + γ′|; and where new factors cost little.
_MISMATCH, _CHEAP_MISMATCH = 0.33, 0.25
_OLDEST = 50.0  # steps, after which the remembered rate says little about a Jacobian
_SLOW = 0.4  # the rate at which new factors get a new Jacobian too
# What is left in an algebraic state counts as error in the next step, however short that is. So no
# rate below this is believed there until it has been measured again.
_ALGEBRAIC = 0.3
_FORGETTING = 0.3  # the most by which one iteration lowers the rate


class Convergence(NamedTuple):
    """What the corrector remembers from step to step."""

    rate: Scalar = 1.0
    """Of contraction."""
    factored: Scalar = 0.0
    """The γ of the factors for which that was measured."""
    serial: Scalar = 0.0
    """That of their Jacobian."""
    age: Scalar = 0.0
    """The steps since that was formed."""


class _Iterate(NamedTuple):
    offset: Vector
    rate: Scalar
    size: Scalar = math.inf
    """Of the last correction."""
    iterations: Scalar = 0.0
    converged: Mask = False
    going: Mask = True


class _Attempt(NamedTuple):
    offset: Vector
    rate: Scalar
    converged: Mask
    going: Mask
    renew: Mask
    """Whether it takes a new Jacobian."""


@dataclass(frozen=True)
class Corrector:
    """M z = γ f(t, base + z), in the rows in which γ is not 0."""

    f: Field
    t: Scalar
    base: Vector
    gamma: Scalar
    scale: Vector

    def solve(self, guess: Vector, memory: Convergence) -> tuple[Vector, Mask, Convergence]:
        """z, where it has converged, and the new memory."""
        ops, jacobian, found = self.f.ops, self.f.jacobian, []

        def find() -> list[Vector]:
            found.append(self._search(guess, memory))
            return [found[0].offset]

        (offset,) = differentiable_root(
            ops, find, lambda z: [self._residual(z[0], self._value(z[0]))]
        )
        kept = jacobian.serial == memory.serial
        age = ops.where(kept, memory.age + 1, 0.0)
        after = Convergence(found[0].rate, jacobian.factors().h, jacobian.serial, age)
        return offset, found[0].converged, after

    def _value(self, offset: Vector) -> Vector:
        return self.f.rhs(self.t, self.base + offset)

    def _residual(self, offset: Vector, value: Vector) -> Vector:
        return self.f.ops.like_state(self.gamma) * value - self.f.times_mass(offset)

    def _mismatch(self) -> Scalar:
        """The rate of contraction that the factors' γ alone would give. NaN if there are none."""
        factored = self.f.jacobian.factors().h
        return abs(self.gamma - factored) / (abs(self.gamma + factored) + 1e-300)

    def _search(self, guess: Vector, memory: Convergence) -> _Attempt:
        """If the iteration fails with an old Jacobian, try once more with a new one."""
        ops, jacobian, gamma = self.f.ops, self.f.jacobian, self.gamma
        factors, moving, mass = jacobian.factors(), gamma != 0, self.f.dynamics.mass_matrix
        most = _CHEAP_MISMATCH if self.f.dynamics.has_cheap_jacobian else _MISMATCH
        slow = (self._mismatch() > most) & (memory.rate > _SLOW)
        stale = (jacobian.serial == memory.serial) & ((memory.age >= _OLDEST) | slow)

        def attempt(last: _Attempt, active: Mask) -> _Attempt:
            serial = jacobian.serial
            jacobian.update(active & last.renew, self.t, self.base + guess)
            factors.setup(active & (self._mismatch() > most), gamma)
            same = (jacobian.serial == memory.serial) & (factors.h == memory.factored)
            rate = ops.where(same, ops.clip(self._mismatch(), memory.rate, 1.0), 1.0)
            rate = ops.maximum(rate, _ALGEBRAIC) if mass and mass.singular else rate
            end = self._iterate(_Iterate(guess, rate, going=active), jacobian.serial != serial)
            again = ops.invert(end.converged) & (jacobian.serial == serial)
            return ops.select(
                active, _Attempt(end.offset, end.rate, end.converged, again, True), last
            )

        start = _Attempt(guess, memory.rate, ops.invert(moving), moving, stale)
        return ops.while_loop(lambda x: x.going, attempt, start)

    def _iterate(self, start: _Iterate, fresh: Mask) -> _Iterate:
        ops, factors = self.f.ops, self.f.jacobian.factors()
        # Halfway between what suits the stiff components and what suits the others.
        share = ops.like_state(2 * factors.h / (factors.h + self.gamma))

        def correct(last: _Iterate, active: Mask) -> _Iterate:
            value = self._value(last.offset)
            residual = self._residual(last.offset, value)
            test = JacobianTest(
                self.f, self.t, self.base + last.offset, value, self.scale, UNIT_BLOCK
            )
            serves = ops.invert(test.fails(active & (last.iterations == 0), fresh, residual))
            (change,) = factors.solve([residual])
            size = ops.largest(change / self.scale)
            seen = size / (last.size + 1e-300)
            rate = ops.where(
                last.iterations > 0, ops.maximum(seen, _FORGETTING * last.rate), last.rate
            )
            converged = serves & (size * ops.minimum(rate, 1.0) <= _TARGET)
            going = (
                serves
                & ops.invert(converged)
                & (seen < _DIVERGING)
                & (last.iterations + 1 < _ITERATIONS)
            )
            result = _Iterate(
                last.offset + share * change, rate, size, last.iterations + 1, converged, going
            )
            return ops.select(active, result, last)

        return ops.while_loop(lambda x: x.going, correct, start)
