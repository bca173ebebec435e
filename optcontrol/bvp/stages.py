"""The linear equations for the stages of many intervals, each apart from the others.

With W the slopes of the basis, the stages respond to their node through (W ⊗ I − hJ) δY = W1 ⊗ δy.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from optcontrol.bvp.polynomials import GaussBasis

_SMALL_GROUP = 8  # states


def stage_solver(
    basis: GaussBasis, lengths: np.ndarray, jacobians: sparse.coo_array, n: int
) -> DenseStages | SparseStages:
    """For intervals of these lengths, from a COO matrix of the Jacobians at their stages."""
    coupled = _coupled_states(jacobians, n)
    jacobians.data = jacobians.data * lengths[jacobians.row // (len(basis.points) * n)]
    if coupled.all():
        return DenseStages(basis, jacobians, n)
    return SparseStages(basis, jacobians, coupled)


def _coupled_states(jacobians: sparse.coo_array, n: int) -> np.ndarray:
    """A mask of states without which the others fall into small independent groups.

    In a higher-order equation written as a first-order system, these are the highest derivatives.
    """
    if n <= 2 * _SMALL_GROUP:
        return np.ones(n, bool)
    pattern = np.zeros((n, n), bool)
    pattern[jacobians.row % n, jacobians.col % n] = True
    links = pattern.sum(1)
    for most in np.unique(links)[::-1]:
        rest = links <= most
        _, groups = connected_components(sparse.csr_array(pattern[np.ix_(rest, rest)]))
        if np.bincount(groups).max() <= _SMALL_GROUP:
            return ~rest
    return np.ones(n, bool)


def _diagonal_blocks(matrix: sparse.sparray, size: int, count: int) -> np.ndarray:
    blocks = np.zeros((count, size, size))
    blocks[(*np.divmod(matrix.row, max(size, 1)), matrix.col % max(size, 1))] = matrix.data
    return blocks


class DenseStages:
    def __init__(self, basis: GaussBasis, scaled: sparse.coo_array, n: int) -> None:
        self._basis, self._identity, size = basis, np.eye(n), len(basis.points) * n
        blocks = _diagonal_blocks(scaled, size, scaled.shape[0] // size)
        self._inverse = np.linalg.inv(np.kron(basis.slopes, self._identity) - blocks)

    def solve(self, right: np.ndarray) -> np.ndarray:
        return (self._inverse @ right.reshape(len(right), -1, 1)).reshape(right.shape)

    def transfer(self) -> np.ndarray:
        """How each interval's end moves with its node, by way of the stages: (intervals, n, n)."""
        ends, pushes = (
            np.kron(x, self._identity) for x in (self._basis.at_end, self._basis.coupling)
        )
        return ends @ self._inverse @ pushes


class SparseStages:
    """The same, with the states that are not `coupled` eliminated first, group by group.

    That leaves a dense Schur complement for each interval, which is where the time goes.
    """

    def __init__(self, basis: GaussBasis, scaled: sparse.coo_array, coupled: np.ndarray) -> None:
        self._basis, self._n, stages = basis, len(coupled), len(basis.points)
        intervals = scaled.shape[0] // (stages * self._n)
        matrix = _repeated(basis.slopes, intervals, self._n) - scaled
        coupled = np.tile(coupled, intervals * stages)
        self._dense, self._sparse = np.flatnonzero(coupled), np.flatnonzero(~coupled)
        upper, lower = matrix[self._sparse], matrix[self._dense]
        self._inverse = _inverse_by_groups(upper[:, self._sparse])
        self._outward, self._inward = self._inverse @ upper[:, self._dense], lower[:, self._sparse]
        complement = (lower[:, self._dense] - self._inward @ self._outward).tocoo()
        blocks = _diagonal_blocks(complement, len(self._dense) // intervals, intervals)
        self._blocks = np.linalg.inv(blocks)

    def _parts(
        self, right: np.ndarray | sparse.sparray
    ) -> tuple[np.ndarray | sparse.sparray, np.ndarray]:
        """The sparse unknowns if the dense ones were zero, and the dense ones."""
        free = self._inverse @ right[self._sparse]
        rest = right[self._dense] - self._inward @ free
        rest = rest.toarray() if sparse.issparse(rest) else rest
        columns = rest.reshape(*self._blocks.shape[:2], right.shape[1])
        return free, (self._blocks @ columns).reshape(rest.shape)

    def solve(self, right: np.ndarray) -> np.ndarray:
        free, dense = self._parts(right.reshape(-1, 1))
        result = np.empty((right.size, 1))
        result[self._dense], result[self._sparse] = dense, free - self._outward @ dense
        return result.reshape(right.shape)

    def transfer(self) -> np.ndarray:
        ends = _repeated(self._basis.at_end[None], len(self._blocks), self._n)
        pushes = np.tile(self._basis.coupling, (len(self._blocks), 1))
        free, dense = self._parts(_repeated(pushes, 1, self._n))
        outer = ends[:, self._sparse]
        total = (ends[:, self._dense] - outer @ self._outward) @ dense + (outer @ free).toarray()
        return total.reshape(-1, self._n, self._n)


def _repeated(by_stage: np.ndarray, intervals: int, n: int) -> sparse.csr_array:
    """I ⊗ by_stage ⊗ Iₙ, written down row by row, which is far quicker than `sparse.kron`."""
    height, width = by_stage.shape
    interval, row, state, column = np.indices((intervals, height, n, width), sparse=True)
    entries, columns = np.broadcast_arrays(
        by_stage[row, column], (interval * width + column) * n + state
    )
    return sparse.csr_array(
        (entries.ravel(), columns.ravel(), np.arange(0, entries.size + 1, width))
    )


def _inverse_by_groups(matrix: sparse.sparray) -> sparse.csr_array:
    """Invert a matrix that a permutation would make block diagonal, with small blocks."""
    _, groups = connected_components(matrix)
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    inverse = sparse.csr_array(matrix.shape)
    for size in np.unique(sizes):
        members = order[sizes[groups[order]] == size].reshape(-1, size)
        places = tuple(x.ravel() for x in np.broadcast_arrays(members[..., None], members[:, None]))
        blocks = np.linalg.inv(matrix[places].reshape(-1, size, size))
        inverse += sparse.csr_array((blocks.ravel(), places), matrix.shape)
    return inverse
