"""Implicit steps for a system with tangents, which share the factors of its own Jacobian.

The whole Jacobian has the system's J on each block of its diagonal, and below the first block the
derivatives C of the tangents' rates by the state. So a solve is one with J for the state, a product
with C, and one with J for each tangent. C is not stored: its products are directional derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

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
from optcontrol.graph.derivatives import along
from optcontrol.graph.nodes import ONE, broadcast, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import ordered
from optcontrol.systems.dynamics import GraphDynamics, SignalTerms, StoredJacobian
from optcontrol.systems.equations import Equations


class _Blocks(NamedTuple):
    own: Equations
    coupling: Program
    """0 for those, and then C z. The input z follows the states."""

    @classmethod
    def of(cls, equations: Equations) -> _Blocks:
        size, states = equations.own_size, equations.states
        own = equations.without_tangents
        read = (x for x in ordered(equations.rates) if x.op == "input" and x.start in states[:size])
        direction = {x: stretch("input", x.start + len(states), x.size) for x in read}
        zeros = [0 * x for x in own.rates]
        coupling = along(equations.rates[len(zeros) :], direction)
        return cls(own, Program([*zeros, *coupling]))


class _Point(NamedTuple):
    """Where the Jacobian was formed."""

    t: Scalar
    y: Vector
    terms: tuple[Scalar, ...]
    modes: tuple[Vector, ...]


class TangentDynamics(GraphDynamics):
    @cached_property
    def _blocks(self) -> _Blocks:
        if _Blocks not in self.equations.cache:
            self.equations.cache[_Blocks] = _Blocks.of(self.equations)
        blocks: _Blocks = self.equations.cache[_Blocks]
        return blocks

    @cached_property
    def own(self) -> GraphDynamics:
        return GraphDynamics(self.ops, self._blocks.own, self.parameters, self.modes)

    @property
    def has_cheap_jacobian(self) -> bool:
        return self.own.has_cheap_jacobian

    def inherited(self, factors: Vector) -> Vector:
        (own,), columns = self._own_states.outputs, self.equations.columns
        parts = (broadcast(ONE, own.size) if column is None else own for column in columns)
        return self.ops.vector(Program([own, *parts]), factors, ())

    @cached_property
    def _own_states(self) -> Program:
        return Program([stretch("input", 0, self.equations.own_size)])

    def own_states(self, y: Vector) -> Vector:
        return self.ops.vector(self._own_states, y, ())

    def point(self, t: Scalar, y: Vector, terms: SignalTerms) -> _Point:
        return _Point(t, y, tuple(terms[: self.equations.signal_terms]), tuple(self.modes))

    def solve(
        self, own: BlockSolver, at: _Point, h: Scalar, block: Block, given: Sequence[Vector]
    ) -> Sequence[Vector]:
        ops, there = self.ops, replace(self, modes=list(at.modes))
        solved = own([*map(self.own_states, given)])
        moves = (ops.combine(row, solved, h) for row in block)
        changes = (ops.vector(*there.call(self._blocks.coupling, *at[:3], z)) for z in moves)
        forced = [b + change for b, change in zip(given, changes, strict=True)]
        return ops.by_parts(own, forced, solved)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        own = self.own.jacobian(t, self.own_states(y), terms, rtol)
        return _Jacobian(self, own, self.point(t, y, terms))

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        return _StoredJacobian(self, y)


@dataclass(frozen=True)
class _Jacobian:
    dynamics: TangentDynamics
    own: Jacobian
    point: _Point

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        own = self.own.shifted(h, block, mass and self.dynamics.own.mass)
        return partial(self.dynamics.solve, own, self.point, h, block)


class _StoredJacobian:
    def __init__(self, dynamics: TangentDynamics, y: Vector) -> None:
        self.dynamics, self.own = dynamics, dynamics.own.stored_jacobian(dynamics.own_states(y))
        terms = [ZERO] * dynamics.equations.signal_terms
        self.point = dynamics.ops.lasting(dynamics.point(ZERO, y, terms))

    def form(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> None:
        self.own.form(t, self.dynamics.own_states(y), terms, rtol)
        self.point.store(self.dynamics.point(t, y, terms))

    def solver(self, block: Block) -> ShiftedSolver:
        return _Solver(self, block)


class _Solver:
    def __init__(self, stored: _StoredJacobian, block: Block) -> None:
        self._stored, self._block = stored, block
        self._own, self._h = stored.own.solver(block), stored.dynamics.ops.lasting(ZERO)

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        self._own.setup(h, rows)
        self._h.store(h)

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        dynamics, point = self._stored.dynamics, self._stored.point.load()
        return dynamics.solve(self._own.solve, point, self._h.load(), self._block, vectors)
