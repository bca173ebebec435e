"""Newton's iteration for the stages of implicit methods."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.steppers.tableau import Coupling

if TYPE_CHECKING:
    from optcontrol.integrate.field import Field, Linearization

_ITERATIONS = 8.0  # with one Jacobian
_JACOBIANS = 50.0  # on a fixed step; an adaptive one shrinks instead of taking a second
_SLOW = 0.5  # the rate of contraction at which a Jacobian is given up


class _Iterate(NamedTuple):
    offsets: tuple[Vector, ...]
    correction: Scalar = math.inf
    """The size of the last correction, on the scale that convergence is judged by."""
    count: Scalar = 0.0
    converged: Mask = False
    going: Mask = True


@dataclass(frozen=True)
class StageEquations:
    """Zᵢ = h Σⱼ aᵢⱼ f(timesⱼ, base + Zⱼ).

    An adaptive step solves them well within its tolerance. A fixed step solves them to rounding,
    so that the method keeps its invariants.
    """

    f: Field
    times: Sequence[Scalar]
    base: Vector
    h: Scalar
    coupling: Coupling

    def residual(self, offsets: Sequence[Vector]) -> list[Vector]:
        slopes = [self.f(t, self.base + z) for t, z in zip(self.times, offsets, strict=True)]
        rows = zip(self.coupling.a, offsets, strict=True)
        return [self.f.ops.combine(row, slopes, self.h, -z) for row, z in rows]

    def solve(self, linearization: Linearization, guess: Sequence[Vector]) -> Sequence[Vector]:
        ops = self.f.ops

        def find() -> list[Vector]:
            result = self._iterate(linearization, tuple(guess), True)
            if not self.f.context.adaptive:
                result = self._persist(result)
            poison = ops.like_state(ops.where(result.converged, 0.0, math.nan))
            return [z + poison for z in result.offsets]

        return ops.root(find, self.residual)

    def _scale(self, y: Vector) -> Vector:
        f, ops = self.f, self.f.ops
        if f.context.adaptive:
            return f.scale(self.base, y)
        size = ops.maximum(abs(self.base), abs(y))
        return size + ops.like_state(ops.epsilon**0.25 * ops.largest(size) + ops.tiny)

    def _targets(self) -> tuple[Scalar, Scalar]:
        """The error to aim for, and the correction below which slow progress is only rounding."""
        ops, rtol = self.f.ops, self.f.context.rtol
        if not self.f.context.adaptive:
            return 2 * ops.epsilon, math.sqrt(ops.epsilon)
        target = ops.maximum(10 * ops.epsilon / rtol, ops.minimum(0.03, ops.sqrt(rtol)))
        return target, 0.03

    def _iterate(
        self, linearization: Linearization, offsets: tuple[Vector, ...], wanted: Mask
    ) -> _Iterate:
        """Correct with one Jacobian for as long as that converges quickly."""
        ops, coupling = self.f.ops, self.coupling
        solvers = [(len(block), linearization.coupled(self.h, block)) for block in coupling.blocks]
        target, noise = self._targets()

        def correct(last: _Iterate, active: Mask) -> _Iterate:
            residual = self.residual(last.offsets)
            decoupled = [ops.combine(row, residual) for row in coupling.inverse]
            solved: list[Vector] = []
            for size, solve in solvers:
                solved += solve(decoupled[len(solved) : len(solved) + size])
            changes = [ops.combine(row, solved) for row in coupling.basis]
            offsets = tuple(z + change for z, change in zip(last.offsets, changes, strict=True))
            total = sum(map(abs, changes[1:]), abs(changes[0]))
            correction = ops.largest(total / self._scale(self.base + offsets[-1]))
            rate, count = correction / last.correction, last.count + 1
            converged = (
                (correction <= target)
                | ((count > 1) & (correction * rate <= target * (1 - rate)))
                | ((rate >= _SLOW) & (correction <= noise))
            )
            going = ops.invert(converged) & (rate < _SLOW) & (count < _ITERATIONS)
            offsets = ops.select(rate < 1, offsets, last.offsets)
            return ops.select(active, _Iterate(offsets, correction, count, converged, going), last)

        return ops.while_loop(lambda x: x.going, correct, _Iterate(offsets, going=wanted))

    def _persist(self, first: _Iterate) -> _Iterate:
        """Take new Jacobians along the way, backing off from where the field is not finite."""
        f, ops, stages = self.f, self.f.ops, len(self.times)

        def again(last: _Iterate, active: Mask) -> _Iterate:
            retreat = ops.like_state(ops.where(last.correction < math.inf, 1.0, 0.5))
            offsets = tuple(retreat * z for z in last.offsets)
            middle = ops.combine([1 / stages] * stages, offsets, base=self.base)
            result = self._iterate(f.linearize(sum(self.times) / stages, middle), offsets, active)
            return ops.select(active, result._replace(count=last.count + 1), last)

        result = ops.while_loop(
            lambda x: ops.invert(x.converged) & (x.count < _JACOBIANS),
            again,
            first._replace(count=1.0),
        )
        # Near zero, rounding inside the field can be large beside the state but not beside atol.
        y = self.base + result.offsets[-1]
        left = result.correction * ops.largest(self._scale(y) / f.scale(self.base, y))
        return result._replace(converged=result.converged | (left <= 1e-3))
