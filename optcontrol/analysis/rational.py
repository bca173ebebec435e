"""Rational functions whose coefficients come from floats: exact, but for those floats' rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import mpmath
import numpy as np
import sympy as sp
from numpy.polynomial import Polynomial

from optcontrol._core.types import ArrayLike
from optcontrol.analysis.tracing import z

if TYPE_CHECKING:
    from sympy.polys.fields import FracElement

_ROUNDING = sp.Rational(1, 10**10)  # what is smaller, in proportion, is taken for zero
_PRECISION = sp.Rational(1, 2**64)  # to which roots are refined


def recognize(x: sp.Rational) -> sp.Expr:
    """The simple fraction or quadratic surd that x is a rounding of, or else x as a float."""
    if x == 0:
        return x
    fraction = x.limit_denominator(max(1, math.isqrt(int(10**9 / abs(x)))))
    if abs(fraction - x) <= 1e-12 * abs(x):
        return fraction
    if 1e-3 < abs(x) < 1e3 and (found := mpmath.findpoly(float(x), 2, maxcoeff=300, tol=1e-13)):
        for root in sp.roots(found):
            if root.is_real and abs(root - x) <= 1e-13 * abs(x):
                return root
    return sp.Float(x, 15)


def _without_rounding(polynomial: sp.Poly) -> sp.Poly:
    """Drop each coefficient that is negligible beside the last one kept."""
    kept, last = [], 0
    for c in reversed(polynomial.all_coeffs()):
        kept.append(c if abs(c) > _ROUNDING * abs(last) else 0)
        last = kept[-1] or last
    return sp.Poly(kept[::-1], z, domain=sp.QQ)


@dataclass(frozen=True)
class RationalFunction:
    """P(z)/Q(z), in lowest terms."""

    numerator: sp.Poly
    denominator: sp.Poly

    @classmethod
    def of(cls, traced: FracElement) -> RationalFunction:
        """From an element of sympy's field, scaled so that the lowest coefficient of Q is 1."""
        p, q = (sp.Poly.from_dict(dict(x), z, domain=sp.QQ) for x in (traced.numer, traced.denom))
        return cls(*(_without_rounding(x.quo_ground(q.EC())) for x in (p, q)))

    def expression(self, variable: sp.Symbol = z) -> sp.Expr:
        p, q = (
            sp.Add(*(recognize(c) * variable**k for (k,), c in x.terms()))
            for x in (self.numerator, self.denominator)
        )
        return p / q

    def in_floats(self) -> tuple[Polynomial, Polynomial]:
        p, q = (np.array(x.all_coeffs()[::-1], float) for x in (self.numerator, self.denominator))
        return Polynomial(p), Polynomial(q)

    @cached_property
    def _factors(self) -> list[tuple[complex, int]]:
        """Zeros with their multiplicities, and poles with theirs negated."""
        return [
            (complex(root), sign * power)
            for sign, polynomial in ((1, self.numerator), (-1, self.denominator))
            for factor, power in polynomial.sqf_list()[1]
            for root in _complex_roots(factor)
        ]

    def __call__(self, points: ArrayLike) -> np.ndarray:
        """Evaluate as a product, since the powers of a method with many stages cancel badly."""
        points = np.asarray(points, complex)
        values = np.full(points.shape, complex(self.numerator.EC()))
        with np.errstate(all="ignore"):
            for root, power in self._factors:
                values *= (1 - points / root if root else points) ** power
        return values

    def limit(self, directions: np.ndarray, sizes: np.ndarray) -> float:
        """The largest h with |P/Q| ≤ 1 all the way from 0 to every h·size·direction.

        Exact work is spent on the likeliest culprit; floats then clear most of the others.
        """
        limit, worst = math.inf, int(sizes.argmax())
        while limit > 0 and len(sizes):
            found = self._reach(complex(directions[worst])) / float(sizes[worst])
            directions, sizes = np.delete(directions, worst), np.delete(sizes, worst)
            worst = 0
            if 0 < found < limit and len(sizes):
                ends = found * sizes * directions
                chunks = np.array_split(ends, 1 + len(ends) // 4096)
                open_ = ~np.concatenate([self._surely_bounded(chunk) for chunk in chunks])
                directions, sizes = directions[open_], sizes[open_]
                worst = int(abs(self(ends[open_])).argmax()) if open_.any() else 0
            limit = min(limit, found)
        return limit

    def _surely_bounded(self, ends: np.ndarray) -> np.ndarray:
        """From 0 to each end, |P|² − |Q|² is at most the largest of its Bernstein coefficients."""
        polynomials = self.in_floats()
        count = 2 * max(map(len, polynomials)) - 1
        excess, magnitude = np.zeros((2, len(ends), count))
        rows = range(8 * count + 1)
        bernstein = [[math.comb(i, k) / math.comb(rows[-1], k) for i in rows] for k in range(count)]
        with np.errstate(all="ignore"):
            for weight, polynomial in zip((1, -1 - float(_ROUNDING)), polynomials, strict=True):
                terms = polynomial.coef * np.vander(ends, len(polynomial), increasing=True)
                for k, term in enumerate(terms.T):
                    products = term[:, None] * terms.conj()
                    excess[:, k : k + len(polynomial)] += weight * products.real
                    magnitude[:, k : k + len(polynomial)] += abs(products)
            return ((excess + 1e-15 * count * magnitude) @ np.array(bernstein) <= 0).all(1)

    def _reach(self, direction: complex) -> float:
        """The largest s with |P/Q| ≤ 1 all the way from 0 to s·direction."""
        p, q = (_squared_modulus(x, direction) for x in (self.numerator, self.denominator))
        return first_excess(p, q)


def _complex_roots(polynomial: sp.Poly) -> list[complex]:
    degree = polynomial.degree()
    with mpmath.workdps(20 + degree):
        coefficients = [mpmath.mpf(c.p) / c.q for c in polynomial.all_coeffs()]
        return mpmath.polyroots(coefficients, maxsteps=200 + 50 * degree, extraprec=60 + 8 * degree)


def _squared_modulus(polynomial: sp.Poly, direction: complex) -> sp.Poly:
    """|P(s·direction)|², as a polynomial in the real s."""
    x, y = (sp.Poly([sp.Rational(c), 0], z, domain=sp.QQ) for c in (direction.real, direction.imag))
    real = imaginary = x.zero
    for c in polynomial.all_coeffs():
        real, imaginary = (real * x - imaginary * y).add_ground(c), real * y + imaginary * x
    return real**2 + imaginary**2


def first_excess(value: sp.Poly, bound: sp.Poly) -> float:
    """Where `value` first rises above `bound` > 0, going right from 0; infinite if it never does.

    Roots are isolated exactly. Touching the bound, or passing it by rounding, does not count.
    """
    excess = value - bound
    beyond = _positive_roots(excess - bound.mul_ground(_ROUNDING), None)
    if not beyond:
        return math.inf
    # The order conditions make the lowest terms cancel, and what is left of them is rounding.
    terms = excess.terms()
    while len(terms) > 1 and abs(terms[-1][1]) <= _ROUNDING * abs(value.nth(*terms[-1][0])) / 100:
        terms.pop()
    excess = sp.Poly.from_dict(dict(terms), z, domain=sp.QQ)
    return float(max(_positive_roots(excess, beyond[0] * (1 + _ROUNDING)), default=0))


def _positive_roots(polynomial: sp.Poly, end: sp.Rational | None) -> list[sp.Rational]:
    simple = polynomial.terms_gcd()[1].sqf_part()
    intervals = simple.intervals(inf=0, sup=end, sqf=True, fast=True)
    return [simple.refine_root(a, b, eps=b * _PRECISION, fast=True)[1] for a, b in intervals]
