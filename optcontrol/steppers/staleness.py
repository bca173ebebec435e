"""Whether a kept Jacobian still makes Newton's iteration contract.

The corrections cannot show that it is far too stiff in some direction: they are small there, and
look converged. So the iteration is tried on a problem whose answer is known, a small displacement
δ. With g(δ) = f(y + δ) − f(y), one iteration leaves of it

    E δ = δ − (M − hJ)⁻¹ (Mδ − h g(δ)) = (M − hJ)⁻¹ h (g(δ) − Jδ).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, cast

from optcontrol.backends.operations import Block, Lasting, Mask, Scalar, Vector
from optcontrol.steppers.newton import ImplicitField

_LITTLE, _SLOWEST = 0.25, 0.5  # shares of δ that pass at once, and after a second iteration
_LARGEST = 1000.0  # displacement, in tolerances
_GOLDEN = (5**0.5 - 1) / 2


class _Trial(NamedTuple):
    direction: Vector
    allowed: Scalar = _LITTLE
    going: Mask = True
    failed: Mask = False


@dataclass(frozen=True)
class JacobianTest:
    """At the point (t, y), where the right-hand side is `value` and the tolerance is `scale`."""

    f: ImplicitField
    t: Scalar
    y: Vector
    value: Vector
    scale: Vector
    block: Block
    """That of the factors that are tried."""

    def fails(self, rows: Mask, fresh: Mask, residual: Vector) -> Mask:
        """In which of these rows it is stale. In the `fresh` ones it has just been formed here.

        An error can hide only along Newton's `residual`, so that is the way that δ mostly goes.
        """
        f, ops = self.f, self.f.ops
        if f.jacobian.is_frozen:
            return False
        doubted = rows & ops.invert(fresh)
        if not (f.dynamics.mass or f.dynamics.has_cheap_jacobian):
            doubted = doubted & ops.invert(self._is_unchanged(rows, fresh))

        def tried() -> Mask:
            along = ops.clip(residual / self.scale, -1.0, 1.0)
            start = _Trial((0.5 + self._uneven(1)) * along + 0.5 * self._uneven(2), going=doubted)
            return ops.while_loop(lambda x: x.going, self._iterate, start).failed

        nowhere = cast(Mask, False)
        return ops.when(doubted, tried, nowhere)

    @property
    def _h(self) -> Scalar:
        return self.f.jacobian.factors(self.block).h

    @property
    def _unit(self) -> Vector:
        ops = self.f.ops
        share = ops.minimum(ops.epsilon**0.4 / self.f.context.rtol, _LARGEST)
        return ops.like_state(share) * self.scale

    def _uneven(self, number: int) -> Vector:
        """Numbers between 0 and 1, which change with the time."""
        ops = self.f.ops
        turn = number * _GOLDEN * (1 + ops.measure(self.t) / (abs(self._h) + 1e-300))
        turns = ops.ramp(self.y) * ops.like_state(turn - ops.floor(turn))
        return turns - ops.floor(turns)

    def _within_sign(self, move: Vector) -> Vector:
        """No component crosses zero, where a field may end."""
        ops, y = self.f.ops, self.y
        return ops.where(abs(move) < abs(y), move, ops.where(y < 0, -abs(move), abs(move)))

    def _change(self, move: Vector) -> Vector:
        return self.f.rhs(self.t, self.y + move) - self.value

    def _iterate(self, last: _Trial, active: Mask) -> _Trial:
        """Much of δ may be left once, though the next iteration removes it. So there are two.

        Algebraic equations get only one: what a step leaves in them, no shorter step can mend.
        """
        f, ops, unit = self.f, self.f.ops, self._unit
        (move,) = ops.evaluated(self._within_sign(last.direction * unit))
        weighted, change = f.times_mass(move), ops.like_state(self._h) * self._change(move)
        factors = f.jacobian.factors(self.block)
        found, *_ = factors.solve([weighted - sum(row) * change for row in self.block])
        left = (move - found) / unit
        size = ops.largest(left)
        failed = ops.invert(size <= last.allowed)
        mass = f.dynamics.mass_matrix
        forgives = not (mass and mass.singular)
        again = failed & (last.allowed < _SLOWEST) & (size < 1e300) & forgives
        result = _Trial(left / ops.like_state(size + ops.tiny), _SLOWEST, again, failed)
        return ops.select(active, result, last)

    def _is_unchanged(self, rows: Mask, fresh: Mask) -> Mask:
        """Whether h (g(δ) − Jδ) is small for one δ, whose g was noted when J was formed.

        That spares the solves where the stiff terms are linear, as diffusion is. It is not asked
        again of a Jacobian that has once changed too much.
        """
        ops, probe = self.f.ops, self.f.jacobian.probe

        def note(place: Lasting[Vector], new: Vector) -> Vector:
            def store() -> tuple[()]:
                place.store(ops.where(fresh, new, place.load()))
                return ()

            ops.when(fresh, store, ())
            return place.load()

        def compared() -> Scalar:
            move = note(probe.move, self._within_sign((0.5 + self._uneven(1)) * self._unit))
            change = self._change(move)
            drift = abs(self._h) * ops.largest((change - note(probe.change, change)) / move)
            return ops.where(fresh | (drift <= _LITTLE), 1.0, 0.0)

        fresh, holds = fresh & rows, probe.holds.load()
        holds = ops.when(fresh | (rows & (holds > 0)), compared, holds)
        probe.holds.store(holds)
        return holds > 0
