"""When a Runge–Kutta method replaces the Jacobian that it keeps.

It does so after a step on which Newton's iteration was slow. But the corrections cannot show that
a Jacobian is far too stiff in a component: they are small there, and look converged. So each step
first tries it on a problem whose answer is known, a small displacement δ of every component. One
iteration should find δ again, and the Jacobian is replaced if it leaves a large share

    |δ − (M − γhJ)⁻¹ (Mδ − γh (f(y + δ) − f(y)))| / |δ|.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from optcontrol.backends.operations import ZERO, Block, BlockSolver, Mask, Scalar, Vector
from optcontrol.steppers.newton import ImplicitField

_SLOWEST = 0.5
_FEW, _QUICK = 2.0, 3e-3  # more iterations than this, at a slower rate, ask for a new Jacobian
_LARGEST = 1000.0  # displacement, in tolerances
_GOLDEN = (5**0.5 - 1) / 2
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
            solve = renewed.coupled(h, block)
            old = active & renewed.moving & (jacobian.serial == serial) & (not jacobian.is_frozen)
            rate = ops.when(old, lambda: _contraction(f, t, y, h, block, solve, slope), ZERO)
            return (stale := ops.invert(rate <= _SLOWEST)), stale

        going_and_stale: tuple[Mask, Mask] = True, False
        with ops.unrecorded():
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


def _contraction(
    f: ImplicitField,
    t: Scalar,
    y: Vector,
    h: Scalar,
    block: Block,
    solve: BlockSolver,
    slope: Vector | None,
) -> Scalar:
    """The displacement leads away from zero, and has a shape that changes with the time."""
    ops = f.ops
    turn = _GOLDEN * (1 + ops.measure(t) / (ops.measure(abs(h)) + 1e-300))
    turns = ops.ramp(y) * ops.like_state(turn - ops.floor(turn))
    share = ops.minimum(ops.epsilon ** (1 / 3) / f.context.rtol, _LARGEST)
    size = (0.5 + (turns - ops.floor(turns))) * (ops.like_state(share) * f.scale(y, y))
    move = ops.where(y < 0, -size, size)
    change = ops.like_state(h) * (f.rhs(t, y + move) - (f.rhs(t, y) if slope is None else slope))
    weighted = f.times_mass(move)
    found, *_ = solve([weighted - sum(row) * change for row in block])
    return ops.largest((found - move) / size)
