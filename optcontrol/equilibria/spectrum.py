"""The eigenvalues of a steady state, among the changes that keep the conserved totals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs

from optcontrol.equilibria.conservation import Laws
from optcontrol.equilibria.matrices import Matrix, dense
from optcontrol.equilibria.newton import Balance, Root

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
        laws, accuracy = balance.laws, balance.field.accuracy
        if len(laws.others) > _MOST_WHOLE and not isinstance(root.jacobian, np.ndarray):
            sizes = abs(root.y) + balance.sizes
            radius = (abs(root.jacobian) @ sizes / sizes).max()
            values = _rightmost(root.jacobian, laws, sizes, accuracy * radius or 1.0)
            return cls(_sorted(values), accuracy * radius)
        values = _all(root.jacobian, laws)
        margin = accuracy * abs(values).max(initial=0)
        if len(values) and (abs(root.error) > 1e-12 * abs(root.y)).any():
            nearby = _all(
                np.nan_to_num(dense(balance.field.jacobian(root.y + 4 * root.error))), laws
            )
            margin += abs(nearby[0].real - values[0].real)
        return cls(values, margin)

    @property
    def stable(self) -> bool:
        return bool((self.values.real < -self.margin).all())

    @property
    def unstable(self) -> bool:
        return bool((self.values.real > self.margin).any())


def _sorted(values: np.ndarray) -> np.ndarray:
    return np.sort_complex(values)[::-1]


def _all(jacobian: Matrix, laws: Laws) -> np.ndarray:
    """The laws give the pivots in terms of the other states."""
    rows = jacobian[laws.others]
    reduced = dense(rows[:, laws.others]) - dense(
        rows[:, laws.pivots] @ laws.weights[:, laws.others]
    )
    return _sorted(np.linalg.eigvals(reduced))


def _rightmost(jacobian: Matrix, laws: Laws, sizes: np.ndarray, least: float) -> np.ndarray:
    """The eigenvalues nearest to 0, and any in the right half-plane that Arnoldi's method finds.

    Cayley's transform (λ + σ)/(λ − σ) takes that half-plane outside the unit circle, where those
    near σ in size stand out (Meerbergen and Roose, IMA J. Numer. Anal. 16, 1996). Bendixson's
    bounds on the real and imaginary parts say which sizes there can be.
    """
    inverse = _largest(jacobian, laws, sizes, least, 0.0, _NEAREST, 100)
    found = [least + 1 / inverse]
    symmetric, skew = (jacobian + jacobian.T) / 2, (jacobian - jacobian.T) / 2
    diagonal, ones = jacobian.diagonal(), np.ones(len(sizes))
    growth = (abs(symmetric) @ ones + diagonal - abs(diagonal)).max()
    reach = np.hypot(growth, (abs(skew) @ ones).max()) if growth > least else 0.0
    shift = 1.7 * abs(found[0]).max(initial=least)
    while shift < 3 * reach:
        images = _largest(jacobian, laws, sizes, shift, 1 / (2 * shift), 2, 6)
        values = shift + 1 / (images - 1 / (2 * shift))
        found.append(
            values[
                values.real > np.concatenate(found).real.max(initial=-np.inf) + 1e-6 * abs(values)
            ]
        )
        shift *= 8
    return np.concatenate(found)


def _largest(
    jacobian: Matrix,
    laws: Laws,
    sizes: np.ndarray,
    shift: float,
    offset: float,
    count: int,
    restarts: int,
) -> np.ndarray:
    """The largest eigenvalues of (J − σI)⁻¹ + offset, as far as they converge."""
    solve, size = laws.solver(jacobian, sizes, shift), len(laws.others)
    if solve is None:
        return _largest(jacobian, laws, sizes, 1.1 * shift, offset, count, restarts)
    totals = np.zeros(len(laws.pivots))
    operator = LinearOperator(
        (size, size), lambda x: solve(np.append(x, totals))[laws.others] + offset * x, dtype=float
    )
    start = np.random.default_rng(0).standard_normal(size)
    try:
        options = {"ncv": 30, "maxiter": restarts, "tol": 1e-9, "return_eigenvectors": False}
        return np.asarray(eigs(operator, count, v0=start, **options))
    except ArpackNoConvergence as error:
        return np.asarray(error.eigenvalues)
