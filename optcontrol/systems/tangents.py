"""Implicit steps for a system with tangents, which share the factors of its own Jacobian.

The whole Jacobian has the system's J on each block of its diagonal, and below the first block the
derivatives C of the tangents' rates by the state. So a solve is one with J for the state, a product
with C, and one with J for each tangent. C is not stored: its products are directional derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from optcontrol.backends.operations import (
    ZERO,
    Block,
    BlockSolver,
    Scalar,
    Vector,
)
from optcontrol.graph.derivatives import along
from optcontrol.graph.nodes import ONE, broadcast, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import ordered
from optcontrol.systems.bordered import BorderedDynamics
from optcontrol.systems.dynamics import SignalTerms
from optcontrol.systems.equations import Equations


class _Point(NamedTuple):
    """Where the Jacobian was formed."""

    t: Scalar
    y: Vector
    terms: tuple[Scalar, ...]
    modes: tuple[Vector, ...]


class TangentDynamics(BorderedDynamics[_Point]):
    @property
    def leading_equations(self) -> Equations:
        return self.equations.without_tangents

    @property
    def has_cheap_jacobian(self) -> bool:
        return self.leading.has_cheap_jacobian

    def inherited(self, factors: Vector) -> Vector:
        own, columns = stretch("input", 0, self.equations.own_size), self.equations.columns
        parts = (broadcast(ONE, own.size) if column is None else own for column in columns)
        return self.ops.vector(Program([own, *parts]), factors, ())

    def border(self, t: Scalar, y: Vector, terms: SignalTerms) -> _Point:
        return _Point(t, y, tuple(terms[: self.equations.signal_terms]), tuple(self.modes))

    def empty_border(self, y: Vector) -> _Point:
        return self.border(ZERO, y, [ZERO] * self.equations.signal_terms)

    def solve(
        self, leading: BlockSolver, border: _Point, h: Scalar, block: Block, given: Sequence[Vector]
    ) -> Sequence[Vector]:
        ops, there = self.ops, replace(self, modes=list(border.modes))
        solved = leading([*map(self.leading_states, given)])
        moves, coupling = (ops.combine(row, solved, h) for row in block), _coupling(self.equations)
        changes = (ops.vector(*there.call(coupling, *border[:3], z)) for z in moves)
        forced = [b + change for b, change in zip(given, changes, strict=True)]
        return ops.by_parts(leading, forced, solved)


def _coupling(equations: Equations) -> Program:
    """0 for the system's own states, and then C z. The input z follows the states."""
    if _coupling not in equations.cache:
        states, own = equations.states, equations.own_rates
        read = (x for x in ordered(equations.rates) if x.op == "input")
        moved = (x for x in read if x.start in states[: equations.own_size])
        direction = {x: stretch("input", x.start + len(states), x.size) for x in moved}
        changes = along(equations.rates[len(own) :], direction)
        equations.cache[_coupling] = Program([*(0 * x for x in own), *changes])
    program: Program = equations.cache[_coupling]
    return program
