"""The linear equations for the stages of many intervals, each apart from the others."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_SMALL_GROUP = 8  # states


def coupled_states(jacobians: Any, n: int) -> np.ndarray:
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


class StageSolver:
    """The inverse of a sparse matrix with one diagonal block for each interval.

    The unknowns that are not `coupled` are eliminated group by group. That leaves a dense Schur
    complement for each interval, which is where the time goes.
    """

    def __init__(self, matrix: Any, intervals: int, coupled: np.ndarray) -> None:
        self._dense, self._sparse = np.flatnonzero(coupled), np.flatnonzero(~coupled)
        upper, lower = matrix[self._sparse], matrix[self._dense]
        self._inverse = _inverse_by_groups(upper[:, self._sparse])
        self._outward, self._inward = self._inverse @ upper[:, self._dense], lower[:, self._sparse]
        complement = (lower[:, self._dense] - self._inward @ self._outward).tocoo()
        size = len(self._dense) // intervals
        blocks = np.zeros((intervals, size, size))
        blocks[(*np.divmod(complement.row, size), complement.col % size)] = complement.data
        self._blocks = np.linalg.inv(blocks)

    def _parts(self, right: Any) -> tuple[Any, np.ndarray]:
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

    def between(self, left: Any, right: Any) -> np.ndarray:
        """left · inverse · right, for sparse matrices."""
        free, dense = self._parts(right)
        outer = left[:, self._sparse]
        return (left[:, self._dense] - outer @ self._outward) @ dense + (outer @ free).toarray()


def _inverse_by_groups(matrix: Any) -> Any:
    """Invert a matrix that a permutation would make block diagonal, with small blocks."""
    if not matrix.shape[0]:
        return matrix
    _, groups = connected_components(matrix)
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    inverse = sparse.csr_array(matrix.shape)
    for size in np.unique(sizes):
        members = order[sizes[groups[order]] == size].reshape(-1, size)
        places = tuple(x.ravel() for x in np.broadcast_arrays(members[..., None], members[:, None]))
        blocks = np.linalg.inv(matrix[places].reshape(-1, size, size))
        inverse += sparse.csr_array((blocks.ravel(), places), matrix.shape)
    return inverse
