"""The eigenvalues of a steady state, among the changes that keep the conserved totals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs

from optcontrol.equilibria.conservation import Laws
from optcontrol.equilibria.matrices import Matrix, dense, row_factors
from optcontrol.equilibria.newton import Balance, Root
from optcontrol.systems.mass import MassMatrix

_MOST_WHOLE = 600  # eigenvalues that are all computed
_NEAREST = 6


@dataclass(frozen=True)
class Spectrum:
    values: np.ndarray
    """By falling real part."""
    margin: float
    """A real part within this of 0 has no certain sign."""

    @classmethod
    def of(cls, balance: Balance, root: Root) -> Spectrum:
        """The margin covers the Jacobian's rounding, and what the root's own error could do."""
        laws, field, jacobian = balance.laws, balance.field, root.jacobian
        if len(laws.others) > _MOST_WHOLE and not isinstance(jacobian, np.ndarray):
            sizes = abs(root.y) + balance.sizes
            speeds = abs(jacobian) @ sizes / (abs(laws.mass) @ sizes)
            radius = np.nan_to_num(speeds, posinf=0).max()
            margin, reach = field.accuracy * radius, radius if field.mass else _reach(jacobian)
            return cls(_sorted(_rightmost(jacobian, laws, sizes, margin or 1.0, reach)), margin)
        values = _all(jacobian, laws, field.mass)
        margin = field.accuracy * abs(values).max(initial=0)
        if len(values) and (abs(root.error) > 1e-12 * abs(root.y)).any():
            nearby = np.nan_to_num(dense(field.jacobian(root.y - 4 * root.error)))
            margin += abs(_all(nearby, laws, field.mass)[0].real - values[0].real)
        return cls(values, margin)

    @property
    def stable(self) -> bool:
        return bool((self.values.real < -self.margin).all())

    @property
    def unstable(self) -> bool:
        return bool((self.values.real > self.margin).any())


def _sorted(values: np.ndarray) -> np.ndarray:
    return np.sort_complex(values)[::-1]


def _all(jacobian: Matrix, laws: Laws, mass: MassMatrix | None) -> np.ndarray:
    """Each law and each algebraic equation takes one away."""
    rows, others = dense(jacobian[laws.others]), laws.others
    if mass is None:  # the laws give the pivots in terms of the other states
        reduced = rows[:, others] - rows[:, laws.pivots] @ dense(laws.weights)[:, others]
        return _sorted(np.linalg.eigvals(reduced))
    left = np.vstack([rows, dense(laws.weights)])
    right = np.vstack([dense(laws.mass[others]), 0 * dense(laws.weights)])
    factors = row_factors(left)[:, None]
    values = linalg.eigvals(factors * left, factors * right)
    places, columns, projector = mass.projector
    count = len(others) - round(projector[places == columns].sum())
    return _sorted(values[abs(values).argsort()[: max(count, 0)]])


def _reach(jacobian: Matrix) -> float:
    """No eigenvalue with a positive real part is larger, by Bendixson's and Gershgorin's bounds."""
    symmetric, skew = (jacobian + jacobian.T) / 2, (jacobian - jacobian.T) / 2
    diagonal, ones = jacobian.diagonal(), np.ones(jacobian.shape[0])
    growth = (abs(symmetric) @ ones + diagonal - abs(diagonal)).max()
    return float(np.hypot(growth, (abs(skew) @ ones).max())) if growth > 0 else 0.0


def _rightmost(
    jacobian: Matrix, laws: Laws, sizes: np.ndarray, least: float, reach: float
) -> np.ndarray:
    """The eigenvalues nearest to 0, and any further right that Arnoldi's method finds within reach.

    Cayley's transform (λ + σ)/(λ − σ) takes the right half-plane outside the unit circle, where
    those near σ in size stand out (Meerbergen and Roose, IMA J. Numer. Anal. 16, 1996).
    """

    def search(shift: float, offset: float, count: int, restarts: int) -> np.ndarray:
        """Those with the largest 1/(λ − σ) + offset, as far as they converge."""
        while (solve := laws.solver(jacobian, sizes, shift)) is None:
            shift *= 1.1
        mass, totals = laws.mass[laws.others], np.zeros(len(laws.pivots))
        operator = LinearOperator(
            jacobian.shape, lambda x: solve(np.append(mass @ x, totals)) + offset * x, dtype=float
        )
        start = np.random.default_rng(0).standard_normal(len(sizes))
        options = {"ncv": 30, "maxiter": restarts, "tol": 1e-9, "return_eigenvectors": False}
        try:
            inverses = eigs(operator, count, v0=start, **options) - offset
        except ArpackNoConvergence as error:
            inverses = error.eigenvalues - offset
        return np.asarray(shift + 1 / inverses[abs(inverses) > 1e-3 * offset])  # the finite ones

    found = search(least, 0.0, _NEAREST, 100)
    shift = 1.7 * abs(found).max(initial=least)
    while shift < 3 * reach:
        values = search(shift, 1 / (2 * shift), 2, 6)
        further = values.real > found.real.max(initial=-np.inf) + 1e-6 * abs(values)
        found, shift = np.append(found, values[further]), 8 * shift
    return found
