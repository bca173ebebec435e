"""Newton's iteration for the stages of implicit methods."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from optcontrol.backends.operations import Block, BlockSolver, Mask, Operations, Scalar, Vector
from optcontrol.linalg.roots import differentiable_root
from optcontrol.steppers.kept import KeptJacobian
from optcontrol.steppers.tableau import Coupling
from optcontrol.systems.dynamics import Dynamics

_ITERATIONS = 8.0  # with one Jacobian
_JACOBIANS = 80.0  # on a fixed step; an adaptive one shrinks instead of taking a second
_PATIENCE = 60.0  # Jacobians after which a small correction that does not shrink is accepted
_SLOW = 0.5  # the rate of contraction at which a Jacobian is given up


class Accuracy(Protocol):
    """The tolerances of a solve, and whether its steps adapt to them."""

    rtol: Scalar
    atol: Scalar | Vector
    adaptive: bool


class Factorizable(Protocol):
    """A Jacobian J at one point."""

    def coupled(self, h: Scalar, block: Block) -> BlockSolver:
        """Prepare to solve xᵢ − h Σⱼ blockᵢⱼ J xⱼ = bᵢ."""

    def served(self, iterations: Scalar, rate: Scalar, converged: Mask) -> None:
        """Hear how Newton's iteration went with it."""


class ImplicitField(Protocol):
    """What Newton's iteration needs of a `Field`."""

    ops: Operations
    dynamics: Dynamics

    @property
    def jacobian(self) -> KeptJacobian: ...

    @property
    def context(self) -> Accuracy: ...

    def rhs(self, t: Scalar, y: Vector) -> Vector: ...

    def times_mass(self, y: Vector) -> Vector: ...

    def scale(self, y: Vector, y_new: Vector) -> Vector: ...

    def linearize(self, t: Scalar, y: Vector) -> Factorizable: ...


class _Iterate(NamedTuple):
    offsets: tuple[Vector, ...]
    scale: Vector
    """What corrections are measured against. The first one fixes it."""
    correction: Scalar = math.inf
    rate: Scalar = 0.0
    iterations: Scalar = 0.0
    converged: Mask = False
    going: Mask = True


class _Search(NamedTuple):
    offsets: tuple[Vector, ...]
    converged: Mask
    damping: Scalar = 1.0
    iterations: Scalar = 0.0


@dataclass(frozen=True)
class StageEquations:
    """M Zᵢ = h Σⱼ aᵢⱼ f(timesⱼ, base + Zⱼ).

    An adaptive step solves them well within its tolerance. A fixed step solves them to rounding,
    so that the method keeps its invariants.
    """

    f: ImplicitField
    times: Sequence[Scalar]
    base: Vector
    h: Scalar
    coupling: Coupling

    def residual(self, offsets: Sequence[Vector]) -> list[Vector]:
        slopes = [self.f.rhs(t, self.base + z) for t, z in zip(self.times, offsets, strict=True)]
        rows = zip(self.coupling.a, offsets, strict=True)
        return [self.f.ops.combine(row, slopes, self.h, -self.f.times_mass(z)) for row, z in rows]

    def solve(self, linearization: Factorizable, guess: Sequence[Vector]) -> Sequence[Vector]:
        ops = self.f.ops

        def find() -> list[Vector]:
            first = self._iterate(linearization, tuple(guess))
            linearization.served(first.iterations, first.rate, first.converged)
            result: _Iterate | _Search = first
            if not self.f.context.adaptive:
                start = ops.select(result.converged, result.offsets, tuple(guess))
                result = self._persist(_Search(start, result.converged))
            poison = ops.like_state(ops.where(result.converged, 0.0, math.nan))
            return [z + poison for z in result.offsets]

        return differentiable_root(ops, find, self.residual)

    def _scale(self, y: Vector) -> Vector:
        f, ops = self.f, self.f.ops
        if f.context.adaptive:
            return f.scale(self.base, y)
        size = ops.maximum(abs(self.base), abs(y))
        negligible = ops.like_state(ops.epsilon**0.25 * ops.largest(size) + ops.tiny)
        return size + ops.minimum(negligible, f.context.atol / f.context.rtol)

    def _targets(self) -> tuple[Scalar, Scalar]:
        """The error to aim for, and the correction below which slow progress is only rounding."""
        ops, rtol = self.f.ops, self.f.context.rtol
        if not self.f.context.adaptive:
            return 2 * ops.epsilon, math.sqrt(ops.epsilon)
        target = ops.maximum(10 * ops.epsilon / rtol, ops.minimum(0.03, ops.sqrt(rtol)))
        return target, 0.03

    def _iterate(
        self,
        linearization: Factorizable,
        offsets: tuple[Vector, ...],
        wanted: Mask = True,
        damping: Scalar | None = None,
    ) -> _Iterate:
        """Correct with one Jacobian while that converges quickly. The first step may be damped."""
        ops, coupling = self.f.ops, self.coupling
        solvers = [(len(block), linearization.coupled(self.h, block)) for block in coupling.blocks]
        target, noise = self._targets()

        def correct(last: _Iterate, active: Mask) -> _Iterate:
            residual, first = self.residual(last.offsets), last.iterations == 0
            decoupled = [ops.combine(row, residual) for row in coupling.inverse]
            solved: list[Vector] = []
            for size, solve in solvers:
                solved += solve(decoupled[len(solved) : len(solved) + size])
            changes = [ops.combine(row, solved) for row in coupling.basis]
            moves = changes
            if damping is not None:
                share = ops.like_state(ops.where(first, damping, 1.0))
                moves = [share * dz for dz in changes]
            offsets = tuple(z + dz for z, dz in zip(last.offsets, moves, strict=True))
            scale = ops.when(first, lambda: self._scale(self.base + offsets[-1]), last.scale)
            correction = ops.largest(sum(map(abs, changes[1:]), abs(changes[0])) / scale)
            rate, count = correction / last.correction, last.iterations + 1
            converged = (
                (correction <= target)
                | ((count > 1) & (correction * rate <= target * (1 - rate)))
                | ((rate >= _SLOW) & (correction <= noise))
            )
            going = ops.invert(converged) & (rate < _SLOW) & (count < _ITERATIONS)
            offsets = ops.select(converged | (rate < _SLOW), offsets, last.offsets)
            result = _Iterate(offsets, scale, correction, rate, count, converged, going)
            return ops.select(active, result, last)

        return ops.while_loop(
            lambda x: x.going, correct, _Iterate(offsets, self.base, going=wanted)
        )

    def _persist(self, start: _Search) -> _Search:
        """Take new Jacobians, halving any Newton step after which the correction is no smaller.

        That is Deuflhard's natural monotonicity test.
        """
        f, ops, stages = self.f, self.f.ops, len(self.times)

        def again(last: _Search, active: Mask) -> _Search:
            middle = ops.combine([1 / stages] * stages, last.offsets, base=self.base)
            linearization = f.linearize(sum(self.times) / stages, middle)
            end = self._iterate(linearization, last.offsets, active, last.damping)
            closer = end.converged | (end.rate < 1) | ((end.iterations > 2) & (end.rate < math.inf))
            # Rounding inside the field can keep the corrections from ever reaching the target.
            tolerated = ops.largest(end.scale / f.scale(self.base, middle)) * end.correction <= 1e-3
            stalled = (last.iterations >= _PATIENCE) & (tolerated | (end.correction <= 1e-4))
            result = _Search(
                ops.select(closer, end.offsets, last.offsets),
                end.converged | (stalled & ops.invert(end.rate < _SLOW)),
                ops.where(closer, ops.minimum(2 * last.damping, 1.0), 0.5 * last.damping),
                last.iterations + 1,
            )
            return ops.select(active, result, last)

        return ops.while_loop(
            lambda x: ops.invert(x.converged) & (x.iterations < _JACOBIANS), again, start
        )
