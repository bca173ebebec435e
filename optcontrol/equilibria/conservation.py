"""Linear conservation laws: the rows c with c·f(y) = 0 for every y, so that c·My cannot change.

Such a c annuls the field and its Jacobian everywhere. So the laws are the common left null space of
those at a few scattered points, however the terms of the field are written. The parameters keep
their values, since a law may hold volumes, or depend on a rate's being zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np
from scipy import linalg, sparse

from optcontrol.equilibria.field import AutonomousField
from optcontrol.equilibria.matrices import (
    LARGEST_DENSE,
    Matrix,
    Solve,
    factored,
    identity_like,
    row_factors,
    scaled,
    stacked,
)

_NULL = 1e-13  # a singular value, of a matrix whose rows and columns have been scaled to 1
_DECADES = 0.3, 0.3, 1.0, 1.0, 3.0, 3.0  # how far each point is scattered about the guess
_MOST_NUMBERS = 2**25  # in a basis of the laws
_LAST = 1e-9  # the scale of a law's row, so that LU takes it last and its length causes no fill


@dataclass(frozen=True)
class Laws:
    combinations: Matrix
    """(laws, n). Each takes the rate of its own pivot once, and those of the others not at all."""
    pivots: np.ndarray
    mass: Matrix

    @classmethod
    def of(cls, field: AutonomousField, points: Sequence[np.ndarray], sizes: np.ndarray) -> Laws:
        """From these points, and others that are scattered about the first."""
        rng, size = np.random.default_rng(0), len(sizes)
        centre = np.where(points[0] < 0, -sizes, sizes)
        scattered = [centre * 10 ** rng.uniform(-x, x, size) for x in _DECADES]
        parts = [_finite_rows(field.directions(y)) for y in (*points, *scattered)]
        directions = stacked([scaled(part, row_factors(part)) for part in parts])
        factors = row_factors(directions.T)
        directions = scaled(directions.T, factors).T
        basis = _null_space(scaled(directions, row_factors(directions)), rng)
        mass = field.mass_like(parts[0][:size])
        if not basis.shape[1]:
            return cls(np.zeros((0, size)), np.zeros(0, int), mass)
        # A pivot's own equation is dropped. That of a fast state loses the least to cancellation.
        speeds = 1 / row_factors(_finite_rows(field.jacobian(scattered[0])), sizes)
        preference = (speeds / speeds.max()).clip(1e-12) ** 0.125
        pivots = linalg.qr(basis.T * preference, mode="r", pivoting=True)[1][: basis.shape[1]]
        pivots = np.sort(pivots)
        weights = np.linalg.solve(basis[pivots].T, basis.T)
        weights[abs(weights) < 1e-11 * abs(weights).max(1, keepdims=True)] = 0.0
        weights *= factors / factors[pivots, None]
        whole = weights.round()
        weights = np.where(abs(weights - whole) < 1e-11 * abs(whole), whole, weights)
        is_dense = isinstance(directions, np.ndarray)
        return cls(weights if is_dense else sparse.csr_array(weights), pivots, mass)

    @cached_property
    def weights(self) -> Matrix:
        """Those of the states in each total."""
        return self.combinations @ self.mass

    @cached_property
    def others(self) -> np.ndarray:
        """The equations that are not pivots, and are independent."""
        return np.delete(np.arange(self.weights.shape[1]), self.pivots)

    def solver(self, jacobian: Matrix, sizes: np.ndarray, shift: float = 0.0) -> Solve | None:
        """Solves (J − σM) x = b in the rows of the others, followed by a row for each law."""
        shifted = jacobian - shift * self.mass if shift else jacobian
        matrix = stacked([shifted[self.others], self.weights])
        factors = row_factors(matrix, sizes)
        if not isinstance(matrix, np.ndarray):
            factors[len(self.others) :] *= _LAST
        solve = factored(scaled(matrix, factors))
        return solve and (lambda b: solve(factors * b))


def _finite_rows(matrix: Matrix) -> Matrix:
    """With zeros in place of each row that is not finite."""
    finite = np.isfinite(abs(matrix) @ np.ones(matrix.shape[1]))
    if isinstance(matrix, np.ndarray):
        return np.where(finite[:, None], matrix, 0.0)
    matrix = sparse.csr_array(matrix)
    matrix.data[~np.repeat(finite, np.diff(matrix.indptr))] = 0.0
    return matrix


def _null_space(rows: Matrix, rng: np.random.Generator) -> np.ndarray:
    """An orthonormal basis, as columns."""
    size = rows.shape[1]
    basis = np.eye(size) if size <= LARGEST_DENSE else _candidates(rows, rng)
    if not basis.shape[1]:
        return basis
    _, singular, axes = np.linalg.svd(np.linalg.qr(rows @ basis, "r"))
    return basis @ axes[singular < _NULL * max(1.0, singular[0])].T


def _candidates(rows: Matrix, rng: np.random.Generator) -> np.ndarray:
    """A space that holds the null space, from inverse iteration on a random sum of the blocks.

    The rows are n + 1 for each point: the columns of a Jacobian, and a value of the field.
    """
    size = int(rows.shape[1])
    blocks = range(0, rows.shape[0], size + 1)
    square = reduce(add, (scaled(rows[k : k + size], 1 + rng.random(size)) for k in blocks))
    solve, width = factored(square - 1e-14 * identity_like(square)), 2
    assert solve is not None
    while True:
        basis = rng.standard_normal((size, width))
        for _ in range(3):
            basis = np.linalg.qr(solve(basis))[0]
        if width == size or np.linalg.norm(square @ basis[:, -1]) > 1e3 * _NULL:
            return basis
        width = min(4 * width, size)
        if width * size > _MOST_NUMBERS:
            raise ValueError(
                f"The system has more than {width // 4} conservation laws among its {size} states. "
                "Eliminate the states that others determine."
            )
