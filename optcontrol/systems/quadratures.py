"""A system whose last states are integrals, which no rate reads.

Its Jacobian is [[A, 0], [B, 0]]. Only A is factored, and the integrals follow by a product with B.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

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
from optcontrol.graph import nodes
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.nodes import Table, segment_sums, stretch, take
from optcontrol.graph.program import Program
from optcontrol.systems.dynamics import GraphDynamics, SignalTerms, StoredJacobian
from optcontrol.systems.equations import Equations


class _Blocks(NamedTuple):
    leading: Equations
    """Without the integrals."""
    border: Program
    """The entries of B."""
    joined: Program
    """(x, b's integrals + B z), from B's entries, x, z and b."""

    @classmethod
    def of(cls, equations: Equations) -> _Blocks:
        count, size = equations.quadratures, equations.size - equations.quadratures
        split = sum(end <= size for end in accumulate(x.size for x in equations.rates))
        leading = replace(equations, rates=equations.rates[:split], quadratures=0)
        rows, columns, entries = jacobian(equations.rates[split:], leading.states)
        border = Program(entries or [nodes.ZERO])
        x, z = (stretch("input", border.size + k * size, size) for k in (0, 1))
        integrals = stretch("input", border.size + 3 * size, count)
        if entries:
            terms = stretch("input", 0, border.size) * take(z, Table(columns))
            integrals += segment_sums(terms, Table(rows.searchsorted(np.arange(count + 1))))
        return cls(leading, border, Program([x, integrals]))


class QuadratureDynamics(GraphDynamics):
    @cached_property
    def _blocks(self) -> _Blocks:
        if _Blocks not in self.equations.cache:
            self.equations.cache[_Blocks] = _Blocks.of(self.equations)
        blocks: _Blocks = self.equations.cache[_Blocks]
        return blocks

    @cached_property
    def leading(self) -> GraphDynamics:
        return GraphDynamics(self.ops, self._blocks.leading, self.parameters, self.modes)

    def head(self, y: Vector) -> Vector:
        return self.ops.head(y, self._blocks.leading.size)

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        """So a stage's integrals, which nothing reads, are never formed."""
        return super().rate(t, self.head(y), terms)

    def border(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.ops.vector(*self.call(self._blocks.border, t, self.head(y), terms))

    def empty_border(self, y: Vector) -> Vector:
        return self.ops.vector(
            Program([nodes.broadcast(nodes.ZERO, self._blocks.border.size)]), y, ()
        )

    def solve(
        self, leading: BlockSolver, border: Vector, h: Scalar, block: Block, given: Sequence[Vector]
    ) -> list[Vector]:
        solved = leading([*map(self.head, given)])
        return [
            self.ops.vector(self._blocks.joined, b, (border, x, self.ops.combine(row, solved, h)))
            for row, x, b in zip(block, solved, given, strict=True)
        ]

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        leading = self.leading.jacobian(t, self.head(y), terms, rtol)
        return _Jacobian(self, leading, self.border(t, y, terms))

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        return _StoredJacobian(self, y)


@dataclass(frozen=True)
class _Jacobian:
    dynamics: QuadratureDynamics
    leading: Jacobian
    border: Vector

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        return partial(
            self.dynamics.solve, self.leading.shifted(h, block, mass), self.border, h, block
        )


class _StoredJacobian:
    def __init__(self, dynamics: QuadratureDynamics, y: Vector) -> None:
        self.dynamics = dynamics
        self.leading = dynamics.leading.stored_jacobian(dynamics.head(y))
        self.border = dynamics.ops.lasting(dynamics.empty_border(y))

    def form(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> None:
        self.leading.form(t, self.dynamics.head(y), terms, rtol)
        self.border.store(self.dynamics.border(t, y, terms))

    def solver(self, block: Block) -> ShiftedSolver:
        return _Solver(self, block)


class _Solver:
    def __init__(self, stored: _StoredJacobian, block: Block) -> None:
        self._stored, self._block = stored, block
        self._leading, self._h = stored.leading.solver(block), stored.dynamics.ops.lasting(ZERO)

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        self._leading.setup(h, rows)
        self._h.store(h)

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        stored, h = self._stored, self._h.load()
        return stored.dynamics.solve(
            self._leading.solve, stored.border.load(), h, self._block, vectors
        )
