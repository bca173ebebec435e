"""The characteristic polynomial of a multistep method (Hairer and Wanner, section V.1)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import sympy as sp
from numpy.polynomial.polynomial import polyval
from sympy.polys.matrices import DomainMatrix

from optcontrol._core.types import ArrayLike
from optcontrol.analysis.rational import recognize
from optcontrol.analysis.spectra import stability_limit
from optcontrol.analysis.tracing import z

zeta = sp.Symbol("zeta")
_ROUNDING = 1e-13  # in proportion to the largest coefficient of the same power of z
_APART = 1e-6  # rounding splits a double root by less than this


def _roots(coefficients: np.ndarray) -> np.ndarray:
    """Of many polynomials, whose coefficients rise along axis 0. At a pole they are infinite."""
    *lower, leading = coefficients
    companions = np.tile(np.eye(len(lower), k=1, dtype=complex), (*leading.shape, 1, 1))
    with np.errstate(all="ignore"):
        companions[..., -1, :] = -np.stack(lower, -1) / leading[..., None]
    finite = np.isfinite(companions).all((-1, -2))
    companions[~finite] = 0
    return np.where(finite[..., None], np.linalg.eigvals(companions), math.inf)


@dataclass(frozen=True, eq=False)
class Characteristic:
    """Φ(ζ, z) = Σ cᵢⱼ ζⁱ zʲ. On y′ = λy, the states are sums of powers of its roots ζ."""

    coefficients: np.ndarray

    @classmethod
    def of(cls, matrix: DomainMatrix) -> Characteristic:
        """The shortest recurrence of the first component, so without modes that never reach y."""
        rows = [DomainMatrix.eye(matrix.shape[0], matrix.domain).to_dense()[:1, :]]
        for _ in range(matrix.shape[0]):
            rows.append(rows[-1] * matrix)
        reduced, pivots = DomainMatrix.vstack(*rows).transpose().rref()
        degree = len(pivots)
        monic = [-row[degree] for row in reduced.to_list()[:degree]] + [matrix.domain.one]
        common = reduce(lambda a, b: a.lcm(b), (r.denom for r in monic))
        polynomials = [dict(r.numer * common.quo(r.denom)) for r in monic]
        unit = min(polynomials[-1].items())[1]
        table = np.zeros((degree + 1, 1 + max(j for p in polynomials for (j,) in p)))
        for i, polynomial in enumerate(polynomials):
            for (j,), c in polynomial.items():
                table[i, j] = float(c / unit)
        sizes = abs(table).max(0)
        table[abs(table) <= _ROUNDING * np.maximum(sizes, np.append(0, sizes[:-1]))] = 0
        powers, degrees = table.nonzero()
        return cls(table[min(powers.min(), degree - 1) :, : degrees.max() + 1])

    def expression(self) -> sp.Expr:
        terms = np.ndenumerate(self.coefficients)
        return sp.Add(*(recognize(sp.Rational(c)) * zeta**i * z**j for (i, j), c in terms))

    def dominant_root(self, points: ArrayLike) -> np.ndarray:
        roots = _roots(polyval(np.asarray(points, complex), self.coefficients.T))
        return np.take_along_axis(roots, abs(roots).argmax(-1)[..., None], -1)[..., 0]

    @cached_property
    def zero_stable(self) -> bool:
        """Dahlquist's root condition at z = 0."""
        roots = _roots(self.coefficients[:, :1])[0]
        if not (abs(roots) <= 1 + 1e-10).all():
            return False
        outer = roots[abs(roots) > 1 - _APART]
        return bool((abs(outer[:, None] - outer) < _APART).sum() == len(outer))

    @property
    def damps_at_infinity(self) -> bool:
        """Whether every root vanishes as z → ∞."""
        return not self.coefficients[:-1, -1].any()

    def reach(self, direction: complex) -> float:
        """The largest s with every root in the unit disc all the way from 0 to s·direction."""
        if not self.zero_stable:
            return 0.0

        def growth(lengths: np.ndarray) -> np.ndarray:
            return abs(self.dominant_root(lengths * direction))

        limit = stability_limit(growth, np.ones(1))
        # A root that leaves the circle as a power of s was outside before it rose above rounding.
        if 0 < limit < math.inf and growth(np.array([0.8 * limit]))[0] > 1 + 5e-14:
            return 0.0
        return limit

    @cached_property
    def angle(self) -> float:
        """In degrees: the widest sector about the negative axis that the boundary locus avoids."""
        if self.reach(-1) < math.inf:
            return 0.0
        if self.coefficients.shape[1] == 1:
            return 90.0
        phases, least = np.linspace(0, np.pi, 2002)[1:-1], 90.0
        for _ in range(4):
            locus = _roots(polyval(np.exp(1j * phases), self.coefficients))
            resolved = (abs(locus) > 1e-6) & (abs(locus) < 1e6)
            angles = np.where(resolved, abs(np.angle(-locus, deg=True)), 90).min(-1)
            k, least = int(angles.argmin()), min(least, angles.min())
            phases = np.linspace(phases[max(k - 1, 0)], phases[min(k + 1, len(phases) - 1)], 65)
        return 90.0 if least > 90 - 1e-7 else float(least)
