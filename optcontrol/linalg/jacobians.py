"""The Jacobians of one eager solve: how they are formed and stored, and who solves with them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import Jacobian, Pattern
from optcontrol.linalg.coloring import Coloring, found_pattern
from optcontrol.linalg.differences import differenced_jacobian
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.linalg.matrix_free import MatrixFreeJacobian
from optcontrol.linalg.solvers import DIRECT, LinearSolver, with_tolerance
from optcontrol.linalg.sparse import SparseJacobian, Structure

if TYPE_CHECKING:
    from scipy.sparse import sparray

SEARCHED = range(20, 10_001)
"""The sizes at which the pattern of a numpy function is looked for, at a call for each column."""

_MOST_PER_COLUMN = 100.0


class Jacobians:
    """Until `configure` is called, they are dense, or known by their products if they are large."""

    def __init__(self) -> None:
        self._choice: LinearSolver | str = "auto"
        self._coloring: Coloring | None = None
        self._given: Pattern | None = None
        self._structure: Structure | None = None
        self._searches = False
        self._trials, self._tolerated = 0, 0.0

    def configure(self, choice: LinearSolver | str, sparsity: sparray | None) -> None:
        self._choice, self._searches = choice, sparsity is None
        self._given = None if sparsity is None else sparsity.nonzero()

    @property
    def is_chosen(self) -> bool:
        """Whether the user has said how to solve."""
        return not (isinstance(self._choice, str) and self._choice == "auto")

    def of_entries(
        self, ops: EagerOperations, size: int, pattern: Pattern, entries: np.ndarray, rtol: float
    ) -> SparseJacobian:
        last = self._structure
        if not (
            last and (last.pattern is pattern or all(map(np.array_equal, last.pattern, pattern)))
        ):
            self._structure = last = Structure(size, pattern, self._choice, rtol)
        return SparseJacobian(ops, last, np.atleast_2d(entries))

    def of_sparse(self, ops: EagerOperations, matrix: sparray, rtol: float) -> SparseJacobian:
        entries = matrix.tocoo(copy=True)
        entries.sum_duplicates()
        pattern = entries.row, entries.col
        return self.of_entries(ops, matrix.shape[0], pattern, entries.data.astype(float), rtol)

    def as_chosen(self, jacobian: Jacobian, rtol: float) -> Jacobian:
        """The same, for the user's solver. While autograd follows, it stays as it is."""
        if not (self.is_chosen and isinstance(jacobian, DenseMatrix)):
            return jacobian
        if jacobian.ops.recording:
            return jacobian
        ops, size = jacobian.ops, jacobian.entries.shape[-1]
        entries = ops.to_numpy(jacobian.entries).reshape(-1, size, size)
        rows, columns = np.nonzero(entries.any(0))
        return self.of_entries(ops, size, (rows, columns), entries[:, rows, columns], rtol)

    def of_function(
        self,
        ops: EagerOperations,
        function: Callable[[Any], Any],
        y: Any,
        rtol: float,
        by_differences: bool = False,
    ) -> Jacobian:
        """By differences on numpy or if the pattern is known, and else by autograd."""
        if ops.recording and (self._given or self.is_chosen) and not function(y).requires_grad:
            with ops.unrecorded():
                return self.of_function(ops, function, y, rtol, by_differences)
        if not ops.recording and (entries := self._colored(ops, function, y)) is not None:
            assert self._coloring
            return self.of_entries(ops, y.shape[-1], self._coloring.pattern, entries, rtol)
        if by_differences or ops.xp is np:
            jacobian = differenced_jacobian(ops, function, y, rtol)
        else:
            from optcontrol.linalg.autograd import autograd_jacobian

            jacobian = autograd_jacobian(ops, function, y, rtol)
        if isinstance(jacobian, MatrixFreeJacobian) and self.is_chosen and not ops.recording:
            return jacobian.solved_by(with_tolerance(self._choice, rtol, jacobian.tolerance), y)
        return self.as_chosen(jacobian, rtol)

    def _colored(
        self, ops: EagerOperations, function: Callable[[Any], Any], y: Array
    ) -> np.ndarray | None:
        """The entries, if there is a pattern. One that was found is tested each time."""
        size = y.shape[-1]
        if self._given:
            self._coloring = self._coloring or Coloring(size, self._given)
            return self._coloring.entries(ops, function, y)
        stored = self.is_chosen and self._choice in DIRECT and size > DENSE_LIMIT
        if not (self._searches and (stored or (ops.xp is np and y.ndim == 1 and size in SEARCHED))):
            return None
        known, missed = self._coloring, 0.0
        if known:
            entries, self._trials = known.entries(ops, function, y), self._trials + 1
            missed = known.misses(ops, function, y, entries, self._trials).max()
            if not missed > max(self._tolerated, ops.epsilon**0.4):
                return entries
        most = math.inf if stored else min(size / 4, _MOST_PER_COLUMN)
        if (places := found_pattern(ops, function, y, most)) is None:
            self._searches = False
            return None
        if known:
            places = np.union1d(places, known.pattern[1] * size + known.pattern[0])
            if len(places) == len(known.pattern[0]):  # it was noise or a kink, and no new entry
                self._tolerated = min(10 * missed, 0.5)
                return entries
        self._coloring = Coloring(size, (places % size, places // size))
        return self._coloring.entries(ops, function, y)
