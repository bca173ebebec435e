"""A system whose last states are integrals, which no rate reads.

Its Jacobian is [[A, 0], [B, 0]]. Only A is factored, and the integrals follow by a product with B.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from optcontrol.backends.operations import (
    Block,
    BlockSolver,
    Scalar,
    Vector,
)
from optcontrol.graph import nodes
from optcontrol.graph.derivatives import jacobian
from optcontrol.graph.nodes import Table, segment_sums, stretch, take
from optcontrol.graph.program import Program
from optcontrol.systems.bordered import BorderedDynamics
from optcontrol.systems.dynamics import SignalTerms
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


class QuadratureDynamics(BorderedDynamics[Vector]):
    @cached_property
    def _blocks(self) -> _Blocks:
        if _Blocks not in self.equations.cache:
            self.equations.cache[_Blocks] = _Blocks.of(self.equations)
        blocks: _Blocks = self.equations.cache[_Blocks]
        return blocks

    @property
    def leading_equations(self) -> Equations:
        return self._blocks.leading

    def head(self, y: Vector) -> Vector:
        return self.leading_states(y)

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
