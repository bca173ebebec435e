"""Host matrices that are dense while they are small, and scipy's sparse ones beyond that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgetrf, dgetrs
from scipy.sparse.linalg import splu

Matrix: TypeAlias = "np.ndarray | sparse.csr_array"
Solve: TypeAlias = Callable[[np.ndarray], np.ndarray]
LARGEST_DENSE = 200


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stacked(parts: Sequence[Matrix]) -> Matrix:
    """One under another, in the form of the first."""
    if isinstance(parts[0], np.ndarray):
        return np.vstack([dense(part) for part in parts])
    return sparse.vstack([sparse.csr_array(part) for part in parts], format="csr")


def scaled(matrix: Matrix, factors: np.ndarray) -> Matrix:
    """With each row multiplied by its factor."""
    if isinstance(matrix, np.ndarray):
        return factors[:, None] * matrix
    return sparse.csr_array(sparse.diags_array(factors) @ matrix)


def row_factors(matrix: Matrix, columns: np.ndarray | None = None) -> np.ndarray:
    """What gives each row the 1-norm 1, with the columns so weighted. It is 1 for a zero row."""
    norms = abs(matrix) @ (np.ones(matrix.shape[1]) if columns is None else columns)
    return 1 / np.where(norms > 1e-300, norms, 1.0)


def identity_like(matrix: Matrix) -> Matrix:
    size = matrix.shape[0]
    return np.eye(size) if isinstance(matrix, np.ndarray) else sparse.eye_array(size, format="csr")


def factored(matrix: Matrix) -> Solve | None:
    """None if it is singular."""
    if isinstance(matrix, np.ndarray):
        factors, pivots, singular = dgetrf(matrix)
        return None if singular else lambda b: dgetrs(factors, pivots, b)[0]
    try:
        return splu(sparse.csc_array(matrix)).solve
    except RuntimeError:
        return None
