"""A Jacobian and its factors that last from step to step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, Protocol, cast

from optcontrol.backends.operations import (
    UNIT_BLOCK,
    ZERO,
    Block,
    Lasting,
    Mask,
    Operations,
    Scalar,
    ShiftedSolver,
    Tally,
    Vector,
)
from optcontrol.systems.dynamics import Dynamics, SignalTerms, StoredJacobian


class Shared(Protocol):
    """What a kept Jacobian needs of a field's `Context`."""

    rtol: Scalar
    adaptive: bool
    y0: Vector
    terms: SignalTerms
    jacobians: Tally
    factorizations: Tally


def _or_unset(ops: Operations, rows: Mask, last: Scalar) -> Mask:
    """These rows, and those whose last value is NaN."""
    return ops.invert(abs(last) < math.inf) | rows


class Probe(NamedTuple):
    """A displacement, and the change that it made in the field where the Jacobian was formed."""

    holds: Lasting[Scalar]
    """1 while it has made nearly the same change at every step since."""
    move: Lasting[Vector]
    change: Lasting[Vector]


class KeptJacobian:
    """Each row's J = ∂f/∂y at a point of its own, until the stepper asks for another.

    It is no part of the stepper's memory, so it outlasts a rejected step. The loop discards it
    wherever the stepper starts afresh. Autograd does not follow it.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        context: Shared,
        confine: Callable[[Scalar], Scalar],
        scale: Callable[[Vector, Vector], Vector],
    ) -> None:
        self.ops: Operations = dynamics.ops
        self._dynamics, self._context, self._confine = dynamics, context, confine
        self._held, self._time, self._serial, self._due = (self.ops.lasting(ZERO) for _ in range(4))
        self._scale, self._is_rough = scale, context.adaptive and not dynamics.has_cheap_jacobian
        self.is_frozen = False
        self._factors: dict[Block, KeptFactors] = {}

    @cached_property
    def _stored(self) -> StoredJacobian:
        return self._dynamics.stored_jacobian(self._context.y0)

    @cached_property
    def _point(self) -> Lasting[tuple[Scalar, Vector, tuple[Vector, ...]]]:
        """The time and the state of each row's Jacobian, and the tolerances there if they count."""
        like = self._context.y0
        return self.ops.lasting((ZERO, like, (like,) * self._is_rough))

    @cached_property
    def probe(self) -> Probe:
        lasting, like = self.ops.lasting, self._context.y0
        return Probe(lasting(ZERO), lasting(like), lasting(like))

    @property
    def time(self) -> Scalar:
        """The t that the last `update` was given, or NaN in a row that has no Jacobian."""
        return self.ops.where(self._held.load() > 0, self._time.load(), math.nan)

    @property
    def serial(self) -> Scalar:
        """A number that changes with each row's Jacobian."""
        return self._serial.load()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile only the rows that have no Jacobian get one."""
        self.is_frozen = True
        try:
            yield
        finally:
            self.is_frozen = False

    def discard(self, rows: Mask = True) -> None:
        self._held.store(self.ops.where(rows, 0.0, self._held.load()))

    def expire(self, rows: Mask) -> None:
        """These rows get a new one at the next `update`."""
        if not self.is_frozen:
            self._due.store(self.ops.where(rows, 1.0, self._due.load()))

    def update(self, rows: Mask, t: Scalar, y: Vector) -> None:
        """Form J at (t, y) in these rows, and in any that have none. That voids their factors."""
        ops, context, stored, point = self.ops, self._context, self._stored, self._point
        rows = _or_unset(ops, not self.is_frozen and (self._due.load() > 0) | rows, self.time)

        def form() -> tuple[()]:
            with ops.unrecorded():
                scales = (self._scale(y, y),) if self._is_rough else ()
                point.store(ops.select(rows, (self._confine(t), y, scales), point.load()))
                time, state, own = point.load()
                stored.form(time, state, context.terms, cast(float, context.rtol), *own)
            formed = ops.where(rows, 1.0, 0.0)
            self._time.store(ops.where(rows, t, self._time.load()))
            self._held.store(1.0)
            self._due.store(ops.where(rows, 0.0, self._due.load()))
            self._serial.store(self.serial + formed)
            context.jacobians.add(formed)
            return ()

        ops.when(rows, form, ())

    def factors(self, block: Block = UNIT_BLOCK) -> KeptFactors:
        """Those of M − h·block ⊗ J. Each block has one set."""
        if block not in self._factors:
            solver = self._stored.solver(block)
            self._factors[block] = KeptFactors(self, solver, self._context.factorizations)
        return self._factors[block]


class KeptFactors:
    """Solves M xᵢ − h Σⱼ blockᵢⱼ J xⱼ = bᵢ, with each row's h from its last `setup`."""

    def __init__(self, jacobian: KeptJacobian, solver: ShiftedSolver, tally: Tally) -> None:
        self._jacobian, self._solver, self._tally = jacobian, solver, tally
        self._ops = jacobian.ops
        self._made_for = self._ops.lasting((ZERO, ZERO))
        """h, and the Jacobian's serial number."""

    @property
    def h(self) -> Scalar:
        """What each row was factored for, or NaN if its Jacobian is newer than its factors."""
        h, serial = self._made_for.load()
        return self._ops.where((serial == self._jacobian.serial) & (serial > 0), h, math.nan)

    def setup(self, rows: Mask, h: Scalar) -> None:
        """Factor for h in these rows, unless they have that, and in any that have no factors."""
        ops, last = self._ops, self.h
        rows = _or_unset(ops, rows & (h != last), last)

        def factor() -> tuple[()]:
            with ops.unrecorded():
                own = ops.where(rows, h, last)
                self._solver.setup(own, rows)
            self._made_for.store((own, self._jacobian.serial))
            self._tally.add(ops.where(rows, 1.0, 0.0))
            return ()

        ops.when(rows, factor, ())

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        """One vector for each row of the block. A row whose matrix is singular is not finite."""
        return self._solver.solve(vectors)
