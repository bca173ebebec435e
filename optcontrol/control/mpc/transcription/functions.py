"""A graph with its first and second derivatives, evaluated at many points at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.terms.derivatives import jacobian_and_hessian
from optcontrol.graph.derivatives import Jacobian
from optcontrol.graph.nodes import ZERO, Node
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import Substitution


class TwiceDifferentiable:
    """Each takes a row for each of `count` inputs, and a column for each point.

    Derivatives are by the `variables`, which are indices of inputs. Those that are `eliminated`
    are differentiated by, but then computed from the others.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        variables: Sequence[int],
        count: int,
        eliminated: Mapping[Node, Node] | None = None,
    ) -> None:
        known, size, width = Substitution(eliminated or {}), len(outputs), len(variables)
        first, second = jacobian_and_hessian(outputs, variables, count)
        self.program, self.shape = Program([*map(known, outputs)]), (count, size, width)
        self.values = ThreadedFunction(self.program.outputs, count)
        self.jacobian = Matrices(first, (size, width), count, known)
        self.hessian = Matrices(second, (width, width), count + size, known)
        """Of the outputs' weighted sum. The weights are further inputs."""


class Matrices:
    """Gives a dense matrix for each point. The first axis runs over the points."""

    def __init__(
        self, matrix: Jacobian, shape: tuple[int, int], count: int, known: Substitution
    ) -> None:
        self._shape, self.rows, self.columns = shape, matrix.rows, matrix.columns
        self._places = matrix.rows * shape[1] + matrix.columns
        self.program = Program([*map(known, matrix.entries)] or [ZERO])
        self._entries = ThreadedFunction(self.program.outputs, count)

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        dense = np.zeros((columns[0].size, self._shape[0] * self._shape[1]))
        if len(self._places):
            dense[:, self._places] = self._entries(columns).reshape(-1, len(dense)).T
        return dense.reshape(*columns.shape[1:], *self._shape)
