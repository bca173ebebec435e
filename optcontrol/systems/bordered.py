"""Implicit steps for a system whose leading states move without regard to the others.

Its Jacobian is block triangular. Only the leading block is factored, and a subclass says how the
other states follow from the border below it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, TypeVar

from optcontrol.backends.operations import (
    ZERO,
    Block,
    BlockSolver,
    Jacobian,
    Mask,
    Mass,
    Scalar,
    ShiftedSolver,
    Vector,
)
from optcontrol.systems.dynamics import GraphDynamics, SignalTerms, StoredJacobian
from optcontrol.systems.equations import Equations

Border = TypeVar("Border")
"""Scalars and vectors from which the border's products can be had."""


class BorderedDynamics(GraphDynamics, Generic[Border]):
    @property
    @abstractmethod
    def leading_equations(self) -> Equations: ...

    @abstractmethod
    def border(self, t: Scalar, y: Vector, terms: SignalTerms) -> Border: ...

    @abstractmethod
    def empty_border(self, y: Vector) -> Border:
        """One of the right shape, to make room for."""

    @abstractmethod
    def solve(
        self, leading: BlockSolver, border: Border, h: Scalar, block: Block, given: Sequence[Vector]
    ) -> Sequence[Vector]:
        """The whole system's shifted solve, from that of the leading block."""

    @cached_property
    def leading(self) -> GraphDynamics:
        return GraphDynamics(self.ops, self.leading_equations, self.parameters, self.modes)

    def leading_states(self, y: Vector) -> Vector:
        return self.ops.head(y, self.leading_equations.size)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        leading = self.leading.jacobian(t, self.leading_states(y), terms, rtol)
        return _Jacobian(self, leading, self.border(t, y, terms))

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        return _StoredJacobian(self, y)


@dataclass(frozen=True)
class _Jacobian(Generic[Border]):
    dynamics: BorderedDynamics[Border]
    leading: Jacobian
    border: Border

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        leading = self.leading.shifted(h, block, mass and self.dynamics.leading.mass)
        return partial(self.dynamics.solve, leading, self.border, h, block)


class _StoredJacobian(Generic[Border]):
    def __init__(self, dynamics: BorderedDynamics[Border], y: Vector) -> None:
        self.dynamics = dynamics
        self.leading = dynamics.leading.stored_jacobian(dynamics.leading_states(y))
        self.border = dynamics.ops.lasting(dynamics.empty_border(y))

    def form(
        self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float, scale: Vector | None = None
    ) -> None:
        own = None if scale is None else self.dynamics.leading_states(scale)
        self.leading.form(t, self.dynamics.leading_states(y), terms, rtol, own)
        self.border.store(self.dynamics.border(t, y, terms))

    def solver(self, block: Block) -> ShiftedSolver:
        return _Solver(self, block)


class _Solver(Generic[Border]):
    def __init__(self, stored: _StoredJacobian[Border], block: Block) -> None:
        self._stored, self._block = stored, block
        self._leading, self._h = stored.leading.solver(block), stored.dynamics.ops.lasting(ZERO)

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        self._leading.setup(h, rows)
        self._h.store(h)

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        dynamics, border = self._stored.dynamics, self._stored.border.load()
        return dynamics.solve(self._leading.solve, border, self._h.load(), self._block, vectors)
