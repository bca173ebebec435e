"""Where a real polynomial's roots lie, decided without rounding.

See Gantmacher, The Theory of Matrices, volume 2, chapter XV.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import sympy as sp
from sympy.polys.matrices import DomainMatrix

Verdict = Literal["stable", "marginal", "unstable", "undetermined"]

s = sp.Dummy("s", dummy_index=0)  # the same in every process
"""The variable of characteristic polynomials."""


def determinant(matrix: sp.Matrix) -> sp.Expr:
    """In polynomial arithmetic, since that of expressions takes seconds over a dozen rows."""
    if matrix.rows == 1:
        return matrix[0]
    polynomials = DomainMatrix.from_Matrix(matrix, composite=True)
    return polynomials.domain.to_sympy(polynomials.det())


def hurwitz_minors(coefficients: Sequence[sp.Expr]) -> list[sp.Expr]:
    """Δ₁, …, Δₙ₋₁ and a₀ for (1, aₙ₋₁, …, a₀): all are positive just if every root has Re s < 0."""
    n = len(coefficients) - 1
    matrix = sp.Matrix(
        n, n, lambda i, j: coefficients[2 * j - i + 1] if 0 <= 2 * j - i + 1 <= n else 0
    )
    minors = [determinant(matrix[:k, :k]) for k in range(1, n)]
    return [sp.factor(minor) for minor in (*minors, coefficients[-1])]


def positivity(expression: sp.Expr, subject: sp.Expr) -> sp.Basic:
    """expression > 0 without its positive factors, and where possible as a bound on a symbol."""
    factors = sp.Mul.make_args(sp.factor(expression))
    expression = sp.Mul(*(x for x in factors if not x.is_positive))
    if subject.is_Symbol and (expression > 0) not in (sp.true, sp.false):
        slope = sp.factor(expression.diff(subject))
        if not slope.has(subject) and (slope.is_positive or slope.is_negative):
            bound = sp.factor(-expression.subs(subject, 0) / slope)
            return subject > bound if slope.is_positive else subject < bound
    return expression > 0


def rational(polynomial: sp.Expr, *others: sp.Symbol) -> sp.Poly:
    """A polynomial in s and other symbols, with any irrational coefficient taken to 50 digits."""
    variables = (s, *others)
    exact = {
        powers: c if c.is_Rational else sp.Rational(str(c.evalf(50)))
        for powers, c in sp.Poly(polynomial, *variables).terms()
    }
    return sp.Poly.from_dict(exact, *variables, domain=sp.QQ)


def classify(polynomial: sp.Poly) -> Verdict:
    """The verdict on the motions exp(st) of a polynomial with rational coefficients.

    The factor that P(s) shares with P(−s) holds every root on the imaginary axis. The motion is
    marginal if that factor has no other roots, none of them is repeated, and the rest is stable.
    """
    symmetric = polynomial.gcd(polynomial.compose(sp.Poly(-s, s)))
    others = polynomial.quo(symmetric).monic()
    if not all(minor > 0 for minor in hurwitz_minors(others.all_coeffs())):
        return "unstable"
    if symmetric.degree() == 0:
        return "stable"
    # It is even or odd, so on the axis it is a real polynomial in ω, up to a factor i.
    on_axis = {(k,): c * (-1) ** (k // 2) for (k,), c in symmetric.terms()}
    distinct = sp.Poly.from_dict(on_axis, s).count_roots()
    return "marginal" if distinct == symmetric.degree() else "unstable"


def regimes(polynomial: sp.Poly) -> list[tuple[float, Verdict]]:
    """Cut k > 0 into intervals with one verdict each, for a monic P(s, k): (upper end, verdict).

    Roots cross the imaginary axis where a Hurwitz minor vanishes. Roots that lie on it throughout
    leave it where they meet, so that the discriminant vanishes.
    """
    k = polynomial.gens[1]
    simple = sp.Poly(polynomial.sqf_part().as_expr(), s)
    critical = [
        *hurwitz_minors(sp.Poly(polynomial.as_expr(), s).all_coeffs()),
        simple.discriminant(),
    ]
    roots = {x for c in critical if c.has(k) for x in sp.real_roots(sp.Poly(c, k)) if x > 0}
    edges = sorted({0.0, *map(float, roots), math.inf})
    samples = [sp.Rational((a + b) / 2 if b < math.inf else 2 * a + 1) for a, b in pairwise(edges)]
    return [(b, classify(polynomial.eval(k, x))) for b, x in zip(edges[1:], samples, strict=True)]
