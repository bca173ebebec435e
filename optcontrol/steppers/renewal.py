"""When a Runge–Kutta method replaces the Jacobian that it keeps.

It does so after a step on which Newton's iteration was slow, and before one if it fails its test.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from optcontrol.backends.operations import Block, BlockSolver, Mask, Scalar, Vector
from optcontrol.steppers.newton import ImplicitField
from optcontrol.steppers.staleness import JacobianTest

_FEW, _QUICK = 2.0, 3e-3  # more iterations than this, at a slower rate, ask for a new Jacobian
_SPLIT = 2.0**22


@dataclass(frozen=True)
class Renewed:
    """The kept Jacobian, after it has been tested or replaced for a step from (t, y)."""

    f: ImplicitField
    moving: Mask
    """The rows that are not idle."""
    _ready: dict[tuple[int, Block], Scalar] = field(default_factory=dict)

    @classmethod
    def at(
        cls, f: ImplicitField, t: Scalar, y: Vector, h: Scalar, block: Block, slope: Vector | None
    ) -> Renewed:
        """`block` is one that the step solves with, and `slope` is f(t, y) if that is known."""
        ops, jacobian, renewed = f.ops, f.jacobian, cls(f, h != 0)

        def attempt(carry: tuple[Mask, Mask], active: Mask) -> tuple[Mask, Mask]:
            serial = jacobian.serial
            jacobian.update(active & carry[1], t, y)
            renewed._ready.clear()
            renewed.coupled(h, block)
            fresh, rows = jacobian.serial != serial, active & renewed.moving
            return (stale := test.fails(rows, fresh, ops.like_state(h) * test.value)), stale

        going_and_stale: tuple[Mask, Mask] = True, False
        with ops.unrecorded():
            value = f.rhs(t, y) if slope is None else slope
            test = JacobianTest(f, t, y, value, f.scale(y, y), block)
            ops.while_loop(lambda carry: carry[0], attempt, going_and_stale)
        return renewed

    def coupled(self, h: Scalar, block: Block) -> BlockSolver:
        """Steps that differ only by the rounding of the time share their factors."""
        factors = self.f.jacobian.factors(block)
        if (id(h), block) not in self._ready:
            self._ready[id(h), block], length = h, self.f.ops.measure(h)
            factors.setup(self.moving, (length + _SPLIT * length) - _SPLIT * length)
        return factors.solve

    def served(self, iterations: Scalar, rate: Scalar, converged: Mask) -> None:
        slow = (iterations > _FEW) & (rate > _QUICK)
        self.f.jacobian.expire(self.moving & (slow | self.f.ops.invert(converged)))
