"""From a Lagrangian of any order to its Hamiltonian, by Ostrogradsky's Legendre transform.

Where L holds derivatives of q up to q⁽ⁿ⁾, the positions are q, q̇, …, q⁽ⁿ⁻¹⁾, and their momenta
p₀, …, pₙ₋₁ are the boundary terms of the variation. With q⁽ⁿ⁾ solved from pₙ₋₁ = ∂L/∂q⁽ⁿ⁾,

    H = Σₖ pₖ q⁽ᵏ⁺¹⁾ − L.

For h(t) L the momenta are h times those of L, and the Hamiltonian is h H(p/h).
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import truediv
from typing import NamedTuple

import sympy as sp

from optcontrol.systems.calculus import gradient
from optcontrol.systems.euler_lagrange import Jet, boundary_terms, growth_rate
from optcontrol.systems.ode import name_of


class Transform(NamedTuple):
    """A Hamiltonian, with the change of variables in both directions."""

    H: sp.Expr
    positions: list[sp.Expr]
    momenta: dict[sp.Expr, sp.Expr]
    """Each position's momentum, in terms of q, …, q⁽²ⁿ⁻¹⁾."""
    velocities: dict[sp.Expr, sp.Expr]
    """For each momentum pₖ, the derivative q⁽²ⁿ⁻¹⁻ᵏ⁾ in terms of the positions and momenta."""


def ostrogradsky(L: sp.Expr, jet: Jet, kernel: sp.Expr) -> Transform:
    """The transform of kernel · L, in the jet's coordinates."""
    lagrangian, growth = jet.to_symbols(L), growth_rate(jet, kernel)
    orders = {q: max(order, 1) for q, order in jet.orders(lagrangian).items()}
    pairs = [(q, k) for k in range(max(orders.values())) for q in orders if k < orders[q]]
    p = {(q, k): sp.Symbol(f"p{k or ''}_{name_of(q)}") for q, k in pairs}
    used = lagrangian.free_symbols | kernel.free_symbols
    if taken := {x.name for x in p.values()} & {x.name for x in used}:
        raise ValueError(f"The Lagrangian already uses {min(taken)}, the name of a momentum.")

    rates = [jet.symbol(q, n) for q, n in orders.items()]
    last = [p[q, n - 1] for q, n in orders.items()]
    highest, H = _legendre_transform(lagrangian, rates, last, jet.coordinates)
    H += sp.Add(*(p[q, k] * jet.symbol(q, k + 1) for q, k in pairs if k + 1 < orders[q]))

    # The later derivatives follow from Hamilton's equations, which with p for h·p have a friction.
    velocities = dict(zip(rates, highest, strict=True))
    if len(pairs) > len(orders):
        positions = [jet.symbol(*pair) for pair in pairs]
        variables = [jet.time, *positions, *p.values()]
        flow = [1, *(jet.symbol(q, k + 1).xreplace(velocities) for q, k in pairs)]
        flow += [-x - growth * y for x, y in zip(gradient(H, positions), p.values(), strict=True)]
        for q, k in (pair for pair in pairs if pair[1]):
            slopes = gradient(velocities[jet.symbol(q, orders[q] + k - 1)], variables)
            velocities[jet.symbol(q, orders[q] + k)] = sp.Matrix(slopes).dot(flow)

    terms = dict(zip(orders, boundary_terms(L, jet.coordinates, kernel), strict=True))
    momenta = {p[q, k]: jet.to_symbols(terms[q][k]) for q, k in pairs}
    if any(k >= 2 * orders[q] for q, k in jet.variables(sp.Tuple(*momenta.values())).values()):
        levels = [
            {p[q, n - 1 - j]: jet.symbol(q, n + j) for q, n in orders.items() if j < n}
            for j in range(max(orders.values()))
        ]
        momenta = _inverted(velocities, momenta, levels)

    # Powers of h cancel while it is a symbol, so that none overflows before h does.
    h = sp.S.One if kernel == 1 else sp.Dummy(positive=True)
    scaled = {x: x / h for x in p.values()}

    def written(expression: sp.Expr) -> sp.Expr:
        return jet.to_functions(expression).xreplace({h: kernel})

    standing_in = [jet.symbol(q, 2 * orders[q] - 1 - k) for q, k in pairs]
    return Transform(
        written(sp.Add(*(h * term for term in sp.Add.make_args(H.xreplace(scaled))))),
        [q.diff(jet.time, k) for q, k in pairs],
        {x: written(h * momentum) for x, momentum in momenta.items()},
        {written(x): written(velocities[x].xreplace(scaled)) for x in standing_in},
    )


def _inverted(
    velocities: dict[sp.Expr, sp.Expr],
    momenta: dict[sp.Expr, sp.Expr],
    levels: list[dict[sp.Symbol, sp.Symbol]],
) -> dict[sp.Expr, sp.Expr]:
    """The momenta, solved from the velocities one order at a time.

    Where coordinates of different orders share a kinetic term, a boundary term holds derivatives
    that are no initial data. Level j pairs each pₙ₋₁₋ⱼ with q⁽ⁿ⁺ʲ⁾, linear in it if j > 0.
    """
    known = {x: momenta[x] for x in levels[0]}
    for level in levels[1:]:
        residuals = [x - velocities[x].xreplace(known) for x in level.values()]
        slopes = sp.Matrix([gradient(x, list(level)) for x in residuals])
        offsets = sp.Matrix(residuals).xreplace(dict.fromkeys(level, sp.S.Zero))
        known |= zip(level, slopes.LUsolve(-offsets), strict=True)
    return {x: known[x] for x in momenta}


def _legendre_transform(
    lagrangian: sp.Expr, rates: list[sp.Symbol], p: list[sp.Symbol], coordinates: Sequence[sp.Expr]
) -> tuple[list[sp.Expr], sp.Expr]:
    """Solve p = ∂L/∂q̇ for q̇. Return that, and H = p · q̇ − L."""
    momenta = gradient(lagrangian, rates)
    mass = sp.Matrix([gradient(momentum, rates) for momentum in momenta])
    mass = mass.applyfunc(
        lambda entry: sp.trigsimp(sp.expand(entry)) if entry.has(sp.sin, sp.cos) else entry
    )
    diagonal = mass.is_diagonal()
    factors = list(mass.diagonal()) if diagonal else [mass.det(method="berkowitz")]
    if any(sp.expand(factor) == 0 for factor in factors):
        idle = [q for k, q in enumerate(coordinates) if not any(mass.row(k))] or coordinates
        raise ValueError(
            f"The Lagrangian is degenerate in {', '.join(map(str, idle))}: the momenta do not "
            "determine the velocities, so it has no Hamiltonian. It must be strictly curved in "
            "each coordinate's highest derivative: integrate a term such as q·q̈ by parts, and "
            "eliminate a coordinate that is constrained."
        )
    if not mass.has(*rates):  # L is quadratic in the velocities
        at_rest = dict.fromkeys(rates, sp.S.Zero)
        kinetic = sp.Matrix(p) - sp.Matrix(momenta).xreplace(at_rest)
        if diagonal:
            scaled, determinant = sp.Matrix([*map(truediv, kinetic, factors)]), 1
        else:
            scaled, determinant = mass.adjugate(method="berkowitz") * kinetic, factors[0]
        H = kinetic.dot(scaled) / (2 * determinant) - lagrangian.xreplace(at_rest)
        return list(scaled / determinant), H
    return _nonlinear_transform(lagrangian, momenta, rates, p)


def _nonlinear_transform(
    lagrangian: sp.Expr, momenta: list[sp.Expr], rates: list[sp.Symbol], p: list[sp.Symbol]
) -> tuple[list[sp.Expr], sp.Expr]:
    """Squaring can give sympy spurious branches, so keep those that invert p at sample points."""
    residuals = [momentum - x for momentum, x in zip(momenta, p, strict=True)]
    others = sorted(lagrangian.free_symbols - set(rates), key=sp.default_sort_key)

    def inverts(branch: dict[sp.Symbol, sp.Expr], sign: int) -> bool:
        point = {x: 1 + sp.Rational(k, 7) for k, x in enumerate(others)}
        point |= {x: sp.Rational(sign, 10 + k) for k, x in enumerate(rates)}
        point |= {x: momentum.xreplace(point) for x, momentum in zip(p, momenta, strict=True)}
        errors = [(branch.get(x, sp.oo).xreplace(point) - point[x]).evalf() for x in rates]
        return all(error.is_number and abs(complex(error)) < 1e-9 for error in errors)

    try:
        branches = sp.solve(residuals, rates, dict=True, check=False)
    except NotImplementedError:
        branches = []
    for branch in branches:
        if inverts(branch, 1) and inverts(branch, -1):
            velocities = [branch[rate] for rate in rates]
            return velocities, sp.Matrix(p).dot(velocities) - lagrangian.xreplace(branch)
    raise ValueError(
        "sympy cannot solve the momenta for the velocities in closed form. Give H directly, or "
        "integrate the Euler–Lagrange equations as an ODE."
    )
