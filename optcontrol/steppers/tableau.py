"""Butcher tableaus, and the traits that follow from their coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.polynomial import Polynomial

from optcontrol._core.types import ArrayLike
from optcontrol.backends.operations import UNIT_BLOCK, Block
from optcontrol.steppers.order_conditions import order_of, restore_digits
from optcontrol.steppers.traits import Traits

Weights: TypeAlias = Sequence[float] | np.ndarray
WeightRows: TypeAlias = Sequence[Weights] | np.ndarray

_ROUNDING = 1e-10  # how closely an identity between coefficients must hold


def as_block(matrix: ArrayLike) -> Block:
    return tuple(map(tuple, np.asarray(matrix, float).tolist()))


@dataclass(frozen=True)
class Tableau:
    """kᵢ = f(t + cᵢ dt, y + dt Σ aᵢⱼ kⱼ), then y + dt Σ bᵢ kᵢ with error dt Σ b_errorᵢ kᵢ."""

    a: Block
    b: tuple[float, ...]
    b_error: tuple[float, ...] | None = None

    @classmethod
    def of(
        cls, a: WeightRows, b: Weights, b_error: Weights | None = None, rounded: bool = False
    ) -> Tableau:
        """Check the coefficients. Rows of `a` may leave out their trailing zeros.

        If they may be `rounded`, their lost digits are restored from the order conditions.
        """
        weights = np.array(b, float)
        stages = weights.size
        rows = [list(row) for row in (a.tolist() if hasattr(a, "tolist") else a)]
        if len(rows) != stages or any(len(row) > stages for row in rows):
            raise ValueError(
                f"b has {stages} weights, so a needs {stages} rows of at most {stages} entries; "
                f"its rows have lengths {[len(row) for row in rows]}."
            )
        matrix = np.array([row + [0] * (stages - len(row)) for row in rows], float)
        second = [] if b_error is None else [np.array(b_error, float).ravel()]
        if second and second[0].size != stages:
            raise ValueError(f"b_error needs {stages} weights, as b has, not {second[0].size}.")
        table = np.vstack([matrix, weights.ravel(), *second])
        if rounded and np.isfinite(table).all():
            table = restore_digits(table, error_is_difference=abs(table[-1].sum()) < 0.5)
        matrix, weights = table[:stages], table[stages]
        if not np.isfinite(matrix).all() or not abs(weights.sum() - 1) <= _ROUNDING:
            raise ValueError(f"a must be finite and b must sum to 1; b sums to {weights.sum()}.")
        error = None if b_error is None else _error_weights(weights, table[-1])
        return cls(as_block(matrix), tuple(weights.tolist()), error)

    def __hash__(self) -> int:
        return hash(self.b)

    @cached_property
    def c(self) -> tuple[float, ...]:
        return tuple(1.0 if abs(c - 1) < 1e-14 else c for c in map(sum, self.a))

    @cached_property
    def explicit(self) -> bool:
        return not np.triu(self.a).any()

    @cached_property
    def traits(self) -> Traits:
        a, b = np.array(self.a), np.array(self.b)
        order = order_of(a, b)
        numerator, denominator = (Polynomial(np.poly(m).real).trim(_ROUNDING) for m in (a - b, a))
        a_stable = is_a_stable(numerator, denominator)
        return Traits(
            order=order,
            a_stable=a_stable,
            l_stable=a_stable and numerator.degree() < denominator.degree(),
            symplectic=bool(abs(b[:, None] * a + a.T * b - np.outer(b, b)).max() < _ROUNDING),
            implicit=not self.explicit,
            error_order=min(order, order_of(a, b - self.b_error)) if self.b_error else None,
            dae=bool(np.allclose(a[-1], b, 0, _ROUNDING) and np.linalg.cond(a) < 1e6),
        )


def _error_weights(b: np.ndarray, given: np.ndarray) -> tuple[float, ...]:
    error = b - given if abs(given.sum() - 1) <= _ROUNDING else given
    if not abs(error.sum()) <= _ROUNDING or not error.any():
        raise ValueError(
            "b_error must be the weights of a second method (which sum to 1), or their "
            f"difference from b (which sums to 0); it sums to {given.sum()}."
        )
    return tuple(error.tolist())


def is_a_stable(numerator: Polynomial, denominator: Polynomial) -> bool:
    """Whether the rational function is at most 1 in magnitude on the whole left half-plane.

    It must have no pole there, and |Q(iy)|² − |P(iy)|², a polynomial in y², must not be negative.
    """
    if numerator.degree() > denominator.degree():
        return False
    if any(z.real <= 0 and abs(numerator(z)) > 1e-7 for z in denominator.roots().tolist()):
        return False

    def on_axis(p: Polynomial) -> Polynomial:
        even = (p * p(Polynomial([0, -1]))).coef[::2].astype(float)
        return Polynomial(even * (-1) ** np.arange(len(even)))

    q, p = on_axis(denominator), on_axis(numerator)
    roots = (p.deriv() * q - p * q.deriv()).trim(1e-30).roots().tolist()
    turning = [x.real for x in roots if x.real > 0]
    return all(p(x) <= q(x) * (1 + _ROUNDING) for x in [*turning, *np.logspace(-3, 12, 16)])


@dataclass(frozen=True)
class Coupling:
    """The matrix of stages that depend on each other, as basis · blocks · inverse.

    Newton's system then falls apart into a small one for each real eigenvalue, and one of twice
    the size for each complex pair.
    """

    a: Block
    basis: Block
    blocks: Sequence[Block]
    inverse: Block

    @classmethod
    def of(cls, a: Block) -> Coupling:
        columns: list[np.ndarray] = []
        blocks = []
        values, vectors = np.linalg.eig(np.array(a))
        for value, vector in zip(values, vectors.T, strict=True):
            if value.imag == 0:
                columns.append(vector.real)
                blocks.append(as_block([[value.real]]))
            elif value.imag > 0:
                columns += [vector.real, vector.imag]
                blocks.append(as_block([[value.real, value.imag], [-value.imag, value.real]]))
        basis = np.array(columns).T
        if np.linalg.cond(basis) > 1e6:  # too few eigenvectors: solve for all stages at once
            basis, blocks = np.eye(len(a)), [a]
        return cls(a, as_block(basis), blocks, as_block(np.linalg.inv(basis)))


ONE_STAGE = Coupling.of(UNIT_BLOCK)
