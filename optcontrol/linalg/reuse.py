"""Keeping a costly Jacobian for Newton's iteration while it serves as well as a new one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optcontrol.backends.eager import DenseMatrix
from optcontrol.backends.operations import Block, BlockSolver, Scalar, Vector
from optcontrol.linalg.banded import Band, BandedJacobian
from optcontrol.linalg.differences import outward_steps

_SLOWEST_CONTRACTION = 0.03
_GOLDEN = (5**0.5 - 1) / 2


class KeptJacobian:
    """The Jacobian of one trajectory in float64, with its factors for the latest step.

    Newton's own corrections cannot show that it is out of date: if it is too stiff in a component,
    they are small there, and look converged. So it is tested along a direction that moves every
    component and differs each time, with two calls of the function.
    """

    def __init__(
        self, matrix: DenseMatrix, exact_at: np.ndarray | None = None, band: Band | None = None
    ) -> None:
        """At the state `exact_at`, no better one could be had. A `band` not given is looked for."""
        self._matrix, self.band = matrix, band or Band.of(matrix.entries)
        self._factorizable = BandedJacobian(matrix, self.band) if self.band else matrix
        self._solvers: dict[Block, tuple[Scalar, BlockSolver]] = {}
        self._known_at, self._known_up_to = exact_at, math.inf
        self._phases = self._stride = _GOLDEN * np.arange(1, len(matrix.entries) + 1) % 1

    def shifted(self, h: Scalar, block: Block) -> BlockSolver:
        last = self._solvers.get(block)
        if last is None or last[0] != h:
            last = self._solvers[block] = h, self._factorizable.shifted(h, block)
        return last[1]

    def serves(
        self, function: Callable[[Vector], Vector], y: np.ndarray, h: Any, gamma: float
    ) -> bool:
        """Whether Newton's iteration at y would contract quickly with I − γhJ."""
        if y is self._known_at and abs(h) <= self._known_up_to:
            return True
        ops, self._phases = self._matrix.ops, (self._phases + self._stride) % 1
        move = (0.5 + self._phases) * outward_steps(ops, y, ops.epsilon**0.5)
        defect = function(y + move) - function(y) - self._matrix.entries.dot(move)
        (error,) = self.shifted(h, ((gamma,),))([defect])
        self._known_at, self._known_up_to = y, abs(h)
        return abs(gamma * h) * ops.largest(error / move) <= _SLOWEST_CONTRACTION
