"""Small motions of a law about rest at a minimum of the loss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import sympy as sp
from sympy.polys.matrices import DomainMatrix

from learning_laws.arguments import exact
from learning_laws.potential import V, loss_derivatives
from learning_laws.stability.hurwitz import determinant, s
from optcontrol.calculus import Jet, derivative, gradient, may_jump

_STEEPNESS = sp.Symbol("steepness", positive=True)


class Equations(Protocol):
    """What the analysis reads of a `Law`."""

    @property
    def equations(self) -> list[sp.Expr]: ...

    @property
    def coordinates(self) -> Sequence[sp.Expr]: ...

    @property
    def time(self) -> sp.Symbol: ...

    @property
    def parameters(self) -> list[sp.Symbol]: ...

    def __hash__(self) -> int: ...


@lru_cache(maxsize=64)
def characteristic_matrix(
    law: Equations, curvature: sp.Symbol, point: frozenset[tuple[sp.Expr, sp.Expr]]
) -> sp.ImmutableMatrix:
    """A(s), such that δq = exp(st) c is a small motion if A(s) c = 0.

    The abstract loss is taken as curvature · ‖δq‖²/2. A coordinate on which the entries depend
    stays in them, unless `point` pairs it with a value. A friction that jumps at rest, as
    Coulomb's does, has its jump times an unknown `steepness` for a slope.
    """
    jet = Jet(law.coordinates)
    equations = sp.Tuple(*map(jet.to_symbols, law.equations))
    positions = [jet.symbol(q) for q in law.coordinates]
    variables = {x: (q, 0) for x, q in zip(positions, law.coordinates, strict=True)}
    variables |= jet.variables(equations)
    rest = [(x, sp.S.Zero) for x, (_, order) in variables.items() if order]
    rest += [(jet.symbol(q), value) for q, value in sorted(point, key=str)]

    matrix = sp.zeros(len(equations))
    for i, equation in enumerate(equations):
        slopes = zip(variables.values(), gradient(equation, list(variables)), strict=True)
        for (q, order), slope in slopes:
            if order and may_jump(equation, [rate := jet.symbol(q, order)]):
                small = sp.Dummy(positive=True)
                jump = equation.subs(rate, small) - equation.subs(rate, -small)
                slope += _STEEPNESS * jump.subs(small, 0)
            quadratic = {
                x: _of_a_quadratic(x, positions, curvature) for x in loss_derivatives(slope)
            }
            entry = slope.xreplace(quadratic).subs(rest)
            if entry.has(V, sp.Subs, sp.zoo, sp.nan):
                raise ValueError(f"The law {law} has no linearisation about rest in {q}.")
            matrix[i, law.coordinates.index(q)] += jet.to_functions(exact(entry)) * s**order
    return matrix.as_immutable()


def _of_a_quadratic(
    slope: sp.Derivative, positions: list[sp.Symbol], curvature: sp.Symbol
) -> sp.Expr:
    first, *others = slope.variables
    return curvature if first in positions and others == [first] else sp.S.Zero


@lru_cache(maxsize=64)
def characteristic_coefficients(matrix: sp.ImmutableMatrix, law: Equations) -> tuple[sp.Expr, ...]:
    """The (1, aₙ₋₁, …, a₀) of det A(s)."""
    coefficients = sp.Poly(sp.expand(determinant(matrix)), s).all_coeffs()
    if len(coefficients) < 2:
        raise ValueError(f"The law {law} has no small motions about rest, so it has no stability.")
    return tuple(sp.factor(c / coefficients[0]) for c in coefficients)


def minimal_polynomial(matrix: sp.Matrix) -> sp.Expr:
    """The denominator of A(s)⁻¹. Its roots repeat only if a motion grows like t · exp(st).

    Those of the determinant also repeat when several coordinates share a frequency.
    """
    adjugate = DomainMatrix.from_Matrix(matrix, composite=True).adjugate().to_Matrix()
    return sp.cancel(determinant(matrix) / sp.gcd_list(list(dict.fromkeys(adjugate))))


def companion(coefficients: Sequence[sp.Expr]) -> sp.Matrix:
    """The matrix that gives ẏ from y = (q, q̇, …, q⁽ⁿ⁻¹⁾), for (1, aₙ₋₁, …, a₀)."""
    order = len(coefficients) - 1
    return sp.eye(order)[1:, :].col_join(-sp.Matrix([coefficients[:0:-1]]))


def stepped_matrix(
    coefficients: Sequence[sp.Expr], curvature: sp.Symbol, time: sp.Symbol
) -> sp.Matrix:
    """The companion matrix in the state of `LawOptimizer`, which knows no Hessian.

    Under Hessian-driven damping β k q̇, the last of that state is q⁽ⁿ⁻¹⁾ + β k q.
    """
    matrix = companion(coefficients)
    if matrix.rows > 1 and (friction := coefficients[-2]).has(curvature):
        shift, unit = sp.zeros(matrix.rows), sp.eye(matrix.rows)
        shift[-1, 0] = sp.expand_mul(friction - friction.subs(curvature, 0))
        matrix = ((unit + shift) * matrix * (unit - shift)).applyfunc(sp.expand_mul)
        matrix[-1, 0] += derivative(shift[-1, 0], time)
    return matrix


def state_matrix(matrix: sp.Matrix) -> sp.Matrix | None:
    """The first-order form of A(d/dt) δq = 0; None if a coordinate is constrained."""
    orders = [max(sp.degree(x, s) for x in matrix.col(j)) for j in range(matrix.cols)]
    if min(orders) < 1:
        return None
    entries, states = matrix.expand(), [(j, k) for j, n in enumerate(orders) for k in range(n)]
    mass = sp.Matrix(*matrix.shape, lambda i, j: entries[i, j].coeff(s, orders[j]))
    if (divisor := sp.simplify(determinant(mass))) == 0:
        return None
    forces = sp.Matrix([[-entries[i, j].coeff(s, k) for j, k in states] for i in range(mass.rows)])
    highest = (mass.adjugate() * forces / divisor).applyfunc(sp.factor)
    units = sp.eye(len(states))
    rows = (
        units.row(i + 1) if k + 1 < orders[j] else highest.row(j) for i, (j, k) in enumerate(states)
    )
    return sp.Matrix.vstack(*rows)


def frozen(coefficient: sp.Expr, time: sp.Symbol, instant: sp.Expr) -> sp.Expr:
    """A coefficient's limit at one time; the coefficient itself if that is not real and finite.

    At infinity its oscillations go on, so that 3/t + cos t becomes cos t.
    """
    parts = coefficient.atoms(sp.sin, sp.cos, sp.Mod, sp.frac) if instant == sp.oo else ()
    waves = {x: sp.Dummy(real=True) for x in parts if x.args[0].diff(time).is_number}
    value = limit_in_time(coefficient.xreplace(waves), time, instant)
    value = value.xreplace({dummy: wave for wave, dummy in waves.items()})
    failed = value.has(sp.oo, -sp.oo, sp.zoo, sp.nan, sp.AccumBounds, sp.Limit, sp.I)
    return coefficient if failed else value


def limit_in_time(coefficient: sp.Expr, time: sp.Symbol, instant: sp.Expr) -> sp.Expr:
    """A coefficient's limit at one time, or NaN if sympy cannot find it."""
    try:
        # Sympy takes seconds over a step function, and fails on branches.
        switches = coefficient.atoms(sp.Heaviside, sp.sign, sp.Rel)
        settled = coefficient.xreplace({x: _settled(x, time, instant) for x in switches})
        return sp.limit(settled, time, instant) if settled.has(time) else settled
    except (NotImplementedError, TypeError, ValueError, sp.PoleError):
        return sp.nan


def _settled(switch: sp.Basic, time: sp.Symbol, instant: sp.Expr) -> sp.Basic:
    """A step function's or a comparison's value near a time, unless it switches there."""
    compares = isinstance(switch, sp.Rel)
    side = sp.sign(sp.limit(switch.lhs - switch.rhs if compares else switch.args[0], time, instant))
    if side not in (-1, 1):
        return switch
    return switch.func(side, 0) if compares else switch.func(side)
